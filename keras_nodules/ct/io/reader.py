"""Reads any supported source as a `Scan`, or as a mask on a scan's grid."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import SimpleITK as sitk

from keras_nodules.ct.io import itk_images, validation
from keras_nodules.ct.io.discovery import find
from keras_nodules.ct.resampling import compute_covering_grid, resample
from keras_nodules.ct.scan import AIR, Grid, Scan
from keras_nodules.ct.source import InvalidImageError, Layout, Source, Stack, convert_image_errors, format_scan_name
from keras_nodules.errors import InputError, UsageError
from keras_nodules.storage import PathLike

_Vector = Sequence[float] | np.ndarray

_IN_MEMORY_NAME = "the SimpleITK image"
_ARRAY_NAME = "the array"
_MASK_FOREGROUND = 1000  # large enough that rounding to int16 does not move a mask's edge


def read(
    source: PathLike | Source | sitk.Image | np.ndarray | Scan,
    *,
    spacing_mm: float = 1.0,
    array_spacing_mm: _Vector | None = None,
    array_origin_mm: _Vector | None = None,
) -> Scan:
    """Reads one scan and resamples it to 1 mm along the LPS axes.

    Args:
        source: A DICOM directory, a zip archive, an image file, a source from `find`, a SimpleITK image, or an array
            of HU whose axes (z, y, x) run towards the patient's head, back and left. A `Scan` that already has the
            spacing is returned unchanged.
        spacing_mm: Another spacing of the result, for custom models. The lung mask and the zoo's models need 1 mm.
        array_spacing_mm: The voxel size of an array, in the order of its axes (z, y, x). Required for an array.
        array_origin_mm: The LPS position (x, y, z) of an array's first voxel. Defaults to (0, 0, 0).

    Returns:
        The resampled scan.

    Raises:
        InputError: `source` is not exactly one complete CT scan in Hounsfield units.
        UsageError: `spacing_mm` is not from 0.1 to 5, or the array parameters are missing, invalid or without an array.

    Example:
        >>> scan = ct.read("path/to/dicom")
        >>> scan.voxels.dtype, scan.grid.spacing
        (dtype('int16'), 1.0)
    """
    if isinstance(source, np.ndarray):
        array_stack = _create_array_stack(source, array_spacing_mm, array_origin_mm)
    elif array_spacing_mm is not None or array_origin_mm is not None:
        raise UsageError(f"array_spacing_mm and array_origin_mm need a NumPy array; received {type(source).__name__}")
    if not 0.1 <= spacing_mm <= validation.MAX_SPACING_MM:
        raise UsageError(f"spacing_mm must be from 0.1 to {validation.MAX_SPACING_MM:g}; received {spacing_mm}")
    if isinstance(source, Scan):
        return source if source.grid.spacing == spacing_mm else _resample_scan(source, spacing_mm)
    if isinstance(source, np.ndarray):
        with convert_image_errors(_ARRAY_NAME):
            validation.check_layout(array_stack.layout)
            return _read_stack(array_stack, None, spacing_mm)
    with open_stack(source) as (stack, resolved_source):
        validation.check_default_geometry(stack.layout)
        return _read_stack(stack, resolved_source, spacing_mm)


def read_mask(path: PathLike | sitk.Image, like: Scan, *, labels: tuple[int, ...] | None = None) -> np.ndarray:
    """Reads a label image as a binary mask on the grid of a scan.

    Args:
        path: The label image.
        like: The scan whose grid and shape the mask gets.
        labels: The foreground labels. Defaults to every nonzero value.

    Returns:
        Booleans with the shape of `like.voxels`.

    Raises:
        InputError: The image is unreadable, has negative values, or lies outside `like`.
    """
    with open_stack(path) as (stack, _):
        low, high = stack.layout.get_bounds()
        first, last = like.get_bounds()
        if (low > last).any() or (high < first).any():
            raise InvalidImageError("the mask lies outside its scan", like.name)

        def read_foreground(k: int) -> np.ndarray:
            plane = validation.to_finite_float32(stack.read_slice(k))
            if plane.min() < 0:
                raise InvalidImageError("it has negative values, so it is not a mask")
            return (plane != 0 if labels is None else np.isin(plane, labels)) * np.float32(_MASK_FOREGROUND)

        return (
            resample(Stack(stack.layout, read_foreground), like.grid, like.voxels.shape, outside=0)
            >= _MASK_FOREGROUND / 2
        )


def _create_array_stack(array: np.ndarray, spacing_mm: _Vector | None, origin_mm: _Vector | None) -> Stack:
    if array.ndim != 3:
        raise UsageError(f"source must have the three axes (z, y, x); received an array of shape {array.shape}")
    spacing = np.asarray(spacing_mm, float)
    if spacing.shape != (3,) or not (spacing > 0).all():
        raise UsageError(f"an array needs array_spacing_mm=(z, y, x), three sizes above 0; received {spacing_mm}")
    origin = np.zeros(3) if origin_mm is None else np.asarray(origin_mm, float)
    if origin.shape != (3,):
        raise UsageError(f"array_origin_mm must be one position (x, y, z); received {origin_mm}")
    return Stack(Layout(array.shape, origin, np.diag(spacing)[:, ::-1], np.arange(len(array))), array.__getitem__)


def _read_stack(stack: Stack, source: Source | None, spacing_mm: float) -> Scan:
    validation.check_plausible_geometry(stack.layout)
    validator = validation.SliceValidator(stack)
    voxels, grid = _resample_stack(validator.create_stack(), spacing_mm)
    validator.check_values()
    scan_id, path = (source.id, source.path) if source else ("", "")
    return Scan(voxels, grid, scan_id, path, stack.layout.slice_mm, source, stack.layout)


def _resample_stack(stack: Stack, spacing_mm: float) -> tuple[np.ndarray, Grid]:
    grid, shape = compute_covering_grid(stack.layout, spacing_mm)
    if math.prod(shape) > validation.MAX_RESAMPLED_VOXELS:
        raise InvalidImageError(
            f"at {spacing_mm:g} mm it is past the limit of {validation.MAX_RESAMPLED_VOXELS:,} voxels"
        )
    return resample(stack, grid, shape, outside=AIR), grid


def _resample_scan(scan: Scan, spacing_mm: float) -> Scan:
    stack = Stack(Scan(scan.voxels, scan.grid).layout, lambda k: scan.voxels[k].astype(np.float32))
    with convert_image_errors(scan.name):
        voxels, grid = _resample_stack(stack, spacing_mm)
    return dataclasses.replace(scan, voxels=voxels, grid=grid, stored=scan.layout)


@contextlib.contextmanager
def open_stack(source: PathLike | Source | sitk.Image) -> Iterator[tuple[Stack, Source | None]]:
    """Opens the stored slices of one scan, without resampling them.

    Args:
        source: A path that holds exactly one scan, a source from `find`, or a SimpleITK image.

    Yields:
        The slices, and their `Source` (None for a SimpleITK image).

    Raises:
        InputError: The scan cannot be opened, or the block raised `InvalidImageError`.
    """
    if isinstance(source, sitk.Image):
        with convert_image_errors(_IN_MEMORY_NAME):
            yield itk_images.create_stack(source), None
        return
    if not isinstance(source, Source):
        source = _find_single_source(source)
    with convert_image_errors(format_scan_name(source.path, source.id)), source.open() as stack:
        yield stack, source


def _find_single_source(path: PathLike) -> Source:
    sources, skipped = find(path)
    if len(sources) > 1:
        scan_ids = ", ".join(source.id for source in sources[:10]) + (", ..." if len(sources) > 10 else "")
        raise InputError(path, f"it holds {len(sources)} scans, not one", f"{scan_ids}; ct.find lists them")
    # The failed entry may be the intended scan, and `read` can report it only by raising.
    for entry in skipped:
        if entry.failed:
            raise entry.error
    return sources[0]
