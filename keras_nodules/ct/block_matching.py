"""Block matching between two images by normalised cross-correlation."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

_SPATIAL_AXES = (1, 2, 3)


def compute_correlations(
    fixed: np.ndarray, moving: np.ndarray, centres: np.ndarray, block_size: int, max_shift: int
) -> np.ndarray:
    """Correlates blocks of `fixed` with `moving` at every integer shift.

    Args:
        fixed: The 3D image that the blocks are taken from.
        moving: An image of the same shape.
        centres: (n, 3) indices of the block centres.
        block_size: The odd side length of a block, in voxels.
        max_shift: The largest shift along each axis, in voxels.

    Returns:
        (n, m, m, m) correlations, where m = 2 * max_shift + 1 and zero shift is at the centre.
    """
    width, shift_count = block_size + 2 * max_shift, 2 * max_shift + 1
    blocks = _extract_blocks(fixed, centres, block_size)
    blocks -= blocks.mean(_SPATIAL_AXES, keepdims=True)
    shape = (fft.next_fast_len(width, real=True),) * 3
    spectra = (
        fft.rfftn(_extract_blocks(moving, centres, width), shape, _SPATIAL_AXES)
        * fft.rfftn(blocks, shape, _SPATIAL_AXES).conj()
    )
    products = fft.irfftn(spectra, shape, _SPATIAL_AXES)[:, :shift_count, :shift_count, :shift_count]
    mean, mean_square = (ndimage.uniform_filter(values, block_size, mode="nearest") for values in (moving, moving**2))
    variance_products = _extract_blocks(np.maximum(mean_square - mean**2, 0), centres, shift_count) * blocks.var(
        _SPATIAL_AXES, keepdims=True
    )
    return products / (block_size**3 * np.sqrt(variance_products + 1))  # The 1 keeps a constant block near 0.


def find_peaks(
    scores: np.ndarray, expected_shifts: np.ndarray | None = None, penalty_weight: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Finds the best shift of each block, with subvoxel precision.

    Args:
        scores: The result of `compute_correlations`.
        expected_shifts: Optional (n, 3) shifts to regularise towards.
        penalty_weight: The penalty per squared voxel of distance from `expected_shifts`.

    Returns:
        The (n, 3) shifts (z, y, x), and the (n,) correlations at the peaks.
    """
    block_count, shift_count = scores.shape[:2]
    penalized = scores
    if expected_shifts is not None:
        z, y, x = (
            (penalty_weight * (np.arange(shift_count) - shift_count // 2 - expected_shifts[..., None]) ** 2)
            .astype(np.float32)
            .swapaxes(0, 1)
        )
        penalized = scores - (z[:, :, None, None] + y[:, None, :, None]) - x[:, None, None, :]
    peak_indices = np.column_stack(
        np.unravel_index(penalized.reshape(block_count, -1).argmax(axis=1), scores.shape[1:])
    )

    def get_scores(indices: np.ndarray) -> np.ndarray:
        return scores[np.arange(block_count), *np.clip(indices, 0, shift_count - 1).T]

    peak_scores = get_scores(peak_indices)
    before, after = (
        np.column_stack([get_scores(peak_indices + sign * step) for step in np.eye(3, dtype=int)]) for sign in (-1, 1)
    )
    vertex = (after - before) / np.maximum(2 * (2 * peak_scores[:, None] - before - after), 1e-6)
    return peak_indices - shift_count // 2 + np.clip(vertex, -0.5, 0.5), peak_scores


def _extract_blocks(image: np.ndarray, centres: np.ndarray, block_size: int) -> np.ndarray:
    return sliding_window_view(np.pad(image, block_size // 2, mode="edge"), (block_size,) * 3)[*centres.T]
