"""Writes the findings' segmentation masks as a NIfTI label map."""

import errno
import os
from pathlib import Path

import SimpleITK as sitk

from keras_nodules.report.subject import Subject

_NIFTI_HEADER_BYTES = 352


def write_label_map(subject: Subject, path: Path) -> None:
    """Writes a NIfTI image in which each voxel holds its finding's number, or 0.

    A scan without findings gets an empty map. Nothing is written if there are findings but none has a mask.

    Args:
        subject: The scan and its findings.
        path: The output file, with the suffix `.nii.gz`.
    """
    if not len(subject.findings) or any(finding.mask for finding in subject.findings):
        write_nifti(subject.findings.to_label_map(subject.scan), path)


def write_nifti(image: sitk.Image, path: Path) -> None:
    """Writes a compressed NIfTI file, and verifies that it is complete.

    Args:
        image: The image to write.
        path: The output file, with the suffix `.nii.gz`.

    Raises:
        OSError: The gzip trailer lacks the uncompressed size. ITK itself raises no error on a full disk.
    """
    sitk.WriteImage(image, path, compressionLevel=1)
    expected_bytes = _NIFTI_HEADER_BYTES + image.GetNumberOfPixels() * image.GetSizeOfPixelComponent()
    if not path.read_bytes().endswith((expected_bytes % 2**32).to_bytes(4, "little")):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
