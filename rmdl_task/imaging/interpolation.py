"""Linear interpolation that goes round blank values."""

import numpy as np


def bracket(position: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The two samples (2, ...) around each position on an axis of this length, and their weights (2, ...)."""
    position = position.clip(0, length - 1)
    low = position.astype(int)
    rest = (position - low).astype(np.float32)
    return np.stack([low, np.minimum(low + 1, length - 1)]), np.stack([1 - rest, rest])


def corners(x: np.ndarray, y: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, columns and bilinear weights, each (corner, position), of the pixels around these positions.

    Corners that have no weight at any position are left out, so the image's own pixels need only one.
    """
    (xs, x_weights), (ys, y_weights) = bracket(x, shape[1]), bracket(y, shape[0])
    weights = (y_weights[:, None] * x_weights).reshape(4, -1)
    used = np.flatnonzero(weights.any(1) | (np.arange(4) == 0))
    return ys[used // 2], xs[used % 2], weights[used]


def mean_of_valid(values: np.ndarray, weights: np.ndarray, axis: int) -> np.ndarray:
    """The weighted mean of the finite values along an axis, or NaN where they have under half of the weight."""
    valid = np.isfinite(values)
    total = (weights * valid).sum(axis)
    return (weights * np.where(valid, values, 0)).sum(axis) / np.where(total >= 0.5, total, np.float32(np.nan))
