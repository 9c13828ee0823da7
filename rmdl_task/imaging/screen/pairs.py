"""Pairs of points in bins of separation, and the error of a mean over them."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from scipy.spatial import KDTree

_BINS_PER_DECADE = 6
_LEAST_PAIRS = 20  # a bin with fewer joins the next
# Of the pairs within one separation, this many for each point are averaged, within these limits. More would add little,
# since they share their points.
_PAIRS_PER_POINT, _PAIRS_AT_ONCE = 20, (50_000, 200_000)
_COUNTED_POINTS = 1000  # from which the number of all pairs is estimated
_PATCH_SEPARATIONS, _LEAST_PATCHES_A_SIDE = 2.0, 3


def diameter(points: np.ndarray) -> float:
    """Returns twice the largest distance of any of the points (point, axis) from their mean."""
    return 2 * float(np.linalg.norm(points - points.mean(0), axis=1).max())


def pairs_by_separation(points: np.ndarray, least: float, most: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the pairs in each bin of separation, from the closest: their points (2, pair), and their distances.

    The bins are evenly spaced in the logarithm, from `least` to `most`, and start at whole powers of ten. Where there
    are too many pairs, the points are dealt at random into groups and paired only within those. Time and memory then
    grow in proportion to their number, and yet every point counts.

    Args:
        points: (point, axis): Cartesian positions.
        least, most: The range of separations, in the same unit.
    """
    steps = np.arange(np.ceil(_BINS_PER_DECADE * np.log10(least)), _BINS_PER_DECADE * np.log10(max(least, most)))
    edges, order = np.r_[least, 10 ** (steps[1:] / _BINS_PER_DECADE)], np.random.default_rng(0).permutation(len(points))
    subset = KDTree(points[order[:_COUNTED_POINTS]])
    pairs_within = (subset.count_neighbors(subset, edges) - subset.n) / 2 * (len(points) / subset.n) ** 2
    groups = np.ceil(pairs_within / np.clip(_PAIRS_PER_POINT * len(points), *_PAIRS_AT_ONCE)).clip(1).astype(int)
    current_groups, open_bin_start = 0, 0.0
    for (low, high), count in zip(pairwise(edges), groups[1:], strict=True):
        if count != current_groups:
            # A further axis keeps the groups out of each other's reach.
            current_groups, tree = count, KDTree(np.c_[points, 2 * most * (order % count)], balanced_tree=False)
            pairs = tree.query_pairs(edges[groups == count].max(), output_type="ndarray").T
            distance = np.sqrt(sum((axis[pairs[0]] - axis[pairs[1]]) ** 2 for axis in points.T))
        open_bin_start = open_bin_start or low  # a bin with too few pairs stays open
        inside = (distance > open_bin_start) & (distance <= high)
        if inside.sum() >= _LEAST_PAIRS:
            open_bin_start = 0.0
            yield pairs[:, inside], distance[inside]


def variance_of_mean(values: np.ndarray, pairs: np.ndarray, points: np.ndarray, separation: float) -> float:
    """Estimates the variance of the mean of `values` (pair), from how much it differs from one patch to the next.

    Pairs that have a point in the same patch are not taken as independent. So the variance holds the noise, and as much
    of a random screen's own variance as the field can show.
    """
    side = min(_PATCH_SEPARATIONS * separation, np.ptp(points, axis=0).max() / _LEAST_PATCHES_A_SIDE * 1.001)
    cells = ((points - points.min(0)) // side).astype(np.int64)
    patch = np.unique(np.ravel_multi_index(cells.T, cells.max(0) + 1), return_inverse=True)[1]
    (low, high), excess = np.sort(patch[pairs], 0), values - values.mean()
    apart = low != high
    by_patch = np.bincount(np.r_[low, high[apart]], np.r_[excess, excess[apart]])
    by_patch_pair = np.bincount(np.unique(low * len(points) + high, return_inverse=True)[1][apart], excess[apart])
    # Those in two patches have been counted twice. With few patches, that correction can overshoot.
    total = max(np.square(by_patch).sum() - np.square(by_patch_pair).sum(), np.square(by_patch).sum() / 2)
    return float(total / len(values) ** 2 / (1 - 1 / max(2, int(np.count_nonzero(by_patch)))))
