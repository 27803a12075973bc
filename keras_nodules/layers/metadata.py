"""Identity layers that declare a network's metadata to the zoo, and are saved with the network.

Each layer's `declare_metadata` returns fields of `zoo.introspection.NetworkMetadata`.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor

from keras_nodules import zoo
from keras_nodules.errors import UsageError


class _MetadataLayer(keras.layers.Identity):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})


@keras.saving.register_keras_serializable("keras_nodules")
class Features(_MetadataLayer):
    """Declares the backbone's output: what `zoo.load(..., include_top=False)` returns, and `--freeze` stops at.

    Args:
        pooled: Whether the declared features are each channel's spatial mean. The layer's own output is unchanged.

    Example:
        >>> probability = keras.layers.Dense(1, "sigmoid")(Features()(x))
    """

    def __init__(self, pooled: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pooled = pooled

    def declare_metadata(self) -> dict[str, Any]:
        """Returns the `features` field of `NetworkMetadata`."""
        return {"features": keras.ops.mean(self.output, (1, 2, 3)) if self.pooled else self.output}


@keras.saving.register_keras_serializable("keras_nodules")
class SegmentationMap(_MetadataLayer):
    """Declares a network's output as the probabilities of `LESION_CLASSES` for each voxel of its 3 mm input.

    Example:
        >>> output = SegmentationMap()(keras.layers.Conv3D(4, 1, activation="softmax")(x))
    """

    def declare_metadata(self) -> dict[str, KerasTensor]:
        """Returns the `segmentation` field of `NetworkMetadata`."""
        return {"segmentation": self.output}


@keras.saving.register_keras_serializable("keras_nodules")
class Opinion(_MetadataLayer):
    """Declares the features that boosted trees take from their classifier network."""

    def declare_metadata(self) -> dict[str, KerasTensor]:
        """Returns the `classifier_features` field of `NetworkMetadata`."""
        return {"classifier_features": self.output}


@keras.saving.register_keras_serializable("keras_nodules")
class Traits(_MetadataLayer):
    """Declares predicted LIDC characteristics, of shape (n, 4), in the order of `tables.LIDC_CHARACTERISTICS`."""

    def declare_metadata(self) -> dict[str, dict[str, KerasTensor]]:
        """Returns the `outputs` field of `NetworkMetadata`."""
        return {"outputs": {"traits": self.output}}


@keras.saving.register_keras_serializable("keras_nodules")
class Measures(_MetadataLayer):
    """Declares the outputs that a network takes from an embedded measurement model.

    Args:
        names: The measurement model's name for each input tensor, in order.
    """

    def __init__(self, names: Sequence[str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.names = tuple(names)

    def declare_metadata(self) -> dict[str, dict[str, KerasTensor]]:
        """Returns the `measurements` field of `NetworkMetadata`."""
        return {"measurements": dict(zip(self.names, keras.tree.flatten(self.output), strict=True))}


@keras.saving.register_keras_serializable("keras_nodules")
class DetectionMap(_MetadataLayer):
    """Declares a network's output as a map that `Peaks` decodes, which makes the network a detector.

    The arguments are the fields of `zoo.Tiling`, in voxels.

    Args:
        cell: Side of a map cell.
        stride: Alignment of a tile's origin and size. A multiple of `cell`.
        halo: Maximum distance from which a voxel affects a detection. A multiple of `stride`.
        margin: Border that the map omits at each face.
        anchors: Anchor sizes, if a cell has several.

    Raises:
        UsageError: If `cell`, `stride` and `halo` do not divide, or the map does not have five channels per anchor.

    Example:
        >>> output = DetectionMap(cell=4, stride=4, halo=16)(keras.layers.Conv3D(5, 1)(x))
    """

    def __init__(
        self, cell: int, stride: int, halo: int, margin: int = 0, anchors: Sequence[float] = (), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if stride % cell or halo % stride:
            raise UsageError(
                f"cell must divide stride, and stride must divide halo; received {cell=}, {stride=}, {halo=}"
            )
        self.tiling = zoo.Tiling(cell, stride, halo, margin, tuple(anchors))

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        if input_shape[-1] != (channels := 5 * max(len(self.tiling.anchors), 1)):
            raise UsageError(f"the map must have {channels} channels, five per anchor; received {input_shape[-1]}")

    def declare_metadata(self) -> dict[str, zoo.Tiling]:
        """Returns the `tiling` field of `NetworkMetadata`."""
        return {"tiling": self.tiling}
