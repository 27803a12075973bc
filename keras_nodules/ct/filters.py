"""The 3DDCNN paper's preprocessing. The models do not need it: they take unfiltered HU."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk

from keras_nodules.ct.scan import Scan
from keras_nodules.errors import UsageError


def bilateral(scan: Scan, *, sigma_mm: float = 1.0, sigma_hu: float = 100.0) -> Scan:
    """Applies an edge-preserving 3D bilateral filter.

    Args:
        scan: The scan.
        sigma_mm: The spatial standard deviation.
        sigma_hu: The range standard deviation. Edges with a much higher contrast are preserved.

    Returns:
        A filtered copy of `scan`.
    """
    smooth = sitk.Bilateral(_to_itk_image(scan), sigma_mm, sigma_hu)
    return dataclasses.replace(scan, voxels=np.rint(sitk.GetArrayViewFromImage(smooth)).astype(np.int16))


def dots(scan: Scan, diameters_mm: Sequence[float] = (4, 8, 16)) -> np.ndarray:
    """Applies multiscale Hessian dot enhancement.

    Args:
        scan: The scan.
        diameters_mm: The sphere diameters to enhance.

    Returns:
        float32 with the shape of `scan.voxels`: near 1 in bright spheres, and near 0 in tubes and sheets.

    Raises:
        UsageError: `diameters_mm` is empty, or has a value that is not positive.
    """
    if not diameters_mm or min(diameters_mm) <= 0:
        raise UsageError(f"diameters_mm must be one or more sizes above 0; received {diameters_mm}")
    image, response = _to_itk_image(scan), np.zeros(scan.voxels.shape, np.float32)
    for diameter in diameters_mm:
        # The scale of a sphere's maximum response. Multiplying by sigma**2 normalises the Hessian across scales.
        sigma = diameter / 2 / 3**0.5
        smooth = sitk.SmoothingRecursiveGaussian(image, sigma) * sigma**2
        measure = sitk.ObjectnessMeasure(smooth, beta=0.5, gamma=100, scaleObjectnessMeasure=False, objectDimension=0)
        np.maximum(response, sitk.GetArrayViewFromImage(measure), out=response)
    return response


def median_projections(patches: np.ndarray) -> np.ndarray:
    """Computes the median intensity projection of each patch along each axis.

    Args:
        patches: Cubic patches of shape (n, s, s, s, 1).

    Returns:
        (n, s, s, 3) images whose channels are the axial, coronal and sagittal medians.

    Raises:
        UsageError: `patches` has another shape.
    """
    if patches.ndim != 5 or len(set(patches.shape[1:4])) > 1:
        raise UsageError(f"patches must be cubes of shape (n, s, s, s, 1); received {patches.shape}")
    return np.concatenate([np.median(patches, axis) for axis in (1, 2, 3)], axis=-1)


def _to_itk_image(scan: Scan) -> sitk.Image:
    image = sitk.GetImageFromArray(scan.voxels.astype(np.float32))
    image.SetSpacing([scan.grid.spacing] * 3)
    return image
