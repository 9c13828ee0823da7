"""Geometry of many sources' positions."""

import numpy as np
from scipy.spatial import KDTree

_NEIGHBOURS = 16  # that are searched for a better source: a choice, above the repeats of one source in any survey


def unit_vectors(ra_deg: np.ndarray, dec_deg: np.ndarray) -> np.ndarray:
    """Converts sky positions to unit vectors, whose distances are nearly their separations in radians.

    Args:
        ra_deg, dec_deg: (position).

    Returns:
        (position, 3).
    """
    ra, dec = np.radians([ra_deg, dec_deg])
    return np.stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)], -1)


def mean_direction_deg(vectors: np.ndarray) -> tuple[float, float]:
    """Returns the right ascension and declination of the mean of unit vectors (position, 3)."""
    x, y, z = vectors.mean(0)
    return float(np.degrees(np.arctan2(y, x)) % 360), float(np.degrees(np.arctan2(z, np.hypot(x, y))))


def has_no_better_neighbour(points: np.ndarray, radius: float) -> np.ndarray:
    """(point): whether none of the earlier `points` (point, axis), which come best first, lies within `radius`."""
    distance, nearest = KDTree(points).query(points, _NEIGHBOURS, distance_upper_bound=radius)
    return ~((nearest < np.arange(len(points))[:, None]) & np.isfinite(distance)).any(1)
