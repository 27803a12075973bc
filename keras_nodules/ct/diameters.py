"""Long-axis and short-axis diameters of a segmented lesion, as radiologists measure them."""

from collections.abc import Iterable

import numpy as np
from scipy.spatial import distance


def measure_axes(contours: Iterable[np.ndarray]) -> tuple[float, float]:
    """Measures the long and the short axis on the contour with the longest chord.

    Args:
        contours: One (n, 2) array of boundary points per slice.

    Returns:
        The length of the longest chord, and that contour's width perpendicular to it, in the points' unit.
    """
    chord, points = max(
        ((_find_longest_chord(points), points) for points in contours), key=lambda pair: pair[0] @ pair[0]
    )
    length = float(np.hypot(*chord))
    return length, float(np.ptp(points @ [-chord[1], chord[0]]) / length) if length else 0.0


def extract_contour(plane: np.ndarray) -> np.ndarray:
    """Extracts the zero crossings between neighbouring pixels.

    Args:
        plane: A 2D array that is positive inside the lesion.

    Returns:
        (n, 2) fractional indices, in no particular order.
    """
    crossings = []
    for axis, (first, second) in enumerate([(plane[:-1], plane[1:]), (plane[:, :-1], plane[:, 1:])]):
        edges = (first > 0) != (second > 0)
        points = np.argwhere(edges).astype(float)
        points[:, axis] += first[edges] / (first[edges] - second[edges])
        crossings.append(points)
    return np.concatenate(crossings)


def _find_longest_chord(points: np.ndarray) -> np.ndarray:
    start, end = divmod(distance.cdist(points, points, "sqeuclidean").argmax(), len(points))
    return points[end] - points[start]
