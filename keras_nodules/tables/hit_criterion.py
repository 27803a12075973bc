"""LUNA16's hit criterion: a position hits a finding if it lies strictly inside the finding's radius."""

import numpy as np
from numpy.typing import ArrayLike


def match_hits(positions: ArrayLike, findings: ArrayLike) -> np.ndarray:
    """Matches each position to the nearest finding that it hits.

    Args:
        positions: (n, 3) x, y, z in mm.
        findings: (m, 4) x, y, z and diameter in mm.

    Returns:
        (n,) indices into `findings`, with -1 where a position hits none.
    """
    distances = compute_hit_distances(positions, findings)
    if not distances.size:
        return np.full(len(distances), -1)
    return np.where(np.isfinite(distances).any(axis=1), distances.argmin(axis=1), -1)


def compute_hit_distances(positions: ArrayLike, findings: ArrayLike) -> np.ndarray:
    """Computes the squared distance from each position to each finding that it hits.

    Args:
        positions: (n, 3) x, y, z in mm.
        findings: (m, 4) x, y, z and diameter in mm.

    Returns:
        (n, m) squared distances, with infinity where there is no hit.
    """
    points, spheres = np.asarray(positions, float).reshape(-1, 1, 3), np.asarray(findings, float).reshape(-1, 4)
    squared_distances = sum((points[..., axis] - spheres[:, axis]) ** 2 for axis in range(3))
    return np.where(squared_distances < (spheres[:, 3] / 2) ** 2, squared_distances, np.inf)
