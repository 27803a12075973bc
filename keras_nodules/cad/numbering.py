"""The slice numbers that a reader's own viewer displays."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from keras_nodules import ct
from keras_nodules.ct.source import Layout


@dataclasses.dataclass(frozen=True)
class SliceNumbering:
    """The labels of a scan's original slices.

    Attributes:
        layout: The geometry of the original slices.
        labels: A label for each original slice, such as `image 12`.
        description: A sentence that defines the labels.
    """

    layout: Layout
    labels: list[str]
    description: str

    @classmethod
    def from_scan(cls, scan: ct.Scan) -> SliceNumbering:
        """Numbers the original slices of a scan.

        Args:
            scan: The scan.

        Returns:
            The DICOM frame or instance numbers if they are unique, and otherwise slice indices.
        """
        layout = scan.layout
        slice_count, instances = layout.shape[0], scan.source.list_instances() if scan.source else []
        if not instances:
            labels = [f"slice {index}" for index in range(slice_count)]
            return cls(layout, labels, "Slice numbers are the file's index, from 0.")
        frame_labels = [f"frame {instance.frame}" if instance.frame else "" for instance in instances]
        image_labels = [
            instance.number and f"image {instance.number} {frame_label}".strip()
            for instance, frame_label in zip(instances, frame_labels, strict=True)
        ]
        for labels, description in [
            (frame_labels, "Frame numbers are those of the DICOM file."),
            (image_labels, "Image numbers are the DICOM InstanceNumber of the nearest original slice."),
        ]:
            if all(labels) and len(set(labels)) == slice_count:
                return cls(layout, labels, description)
        step = layout.steps[0]
        axis = np.abs(step).argmax()
        start = (("right", "left"), ("front", "back"), ("feet", "head"))[axis][int(step[axis] < 0)]
        description = f"The DICOM files have no usable InstanceNumber, so slices are counted from the {start}, from 1."
        return cls(layout, [f"slice {index + 1}" for index in range(slice_count)], description)

    @property
    def axis(self) -> int:
        """The axis of the scan's array that is normal to the original slices: 0 if they are axial."""
        return 2 - int(np.abs(np.cross(*self.layout.steps[1:])).argmax())

    def get_labels(self, positions_mm: ArrayLike) -> list[str]:
        """Looks up slice labels.

        Args:
            positions_mm: LPS positions, of shape (n, 3).

        Returns:
            The label of the nearest original slice to each position.
        """
        return [self.labels[index] for index in self.layout.locate(positions_mm)[0]]

    def get_numbers(self, positions_mm: ArrayLike) -> list[int]:
        """Looks up slice numbers.

        Args:
            positions_mm: LPS positions, of shape (n, 3).

        Returns:
            The first number in each position's label.
        """
        return [int(label.split()[1]) for label in self.get_labels(positions_mm)]
