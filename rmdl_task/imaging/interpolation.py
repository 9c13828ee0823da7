"""Linear interpolation that goes round blank values."""

import numpy as np


def bracket(position: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Finds the two samples around each position on an axis.

    Args:
        position: (...), in samples from 0. Those beyond an end are moved to it.
        length: The number of samples.

    Returns:
        Their indices (2, ...), and their linear weights (2, ...).
    """
    position = position.clip(0, length - 1)
    low = position.astype(int)
    rest = (position - low).astype(np.float32)
    return np.stack([low, np.minimum(low + 1, length - 1)]), np.stack([1 - rest, rest])


def corners(x: np.ndarray, y: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Finds the pixels around some positions, for bilinear interpolation.

    Corners that have no weight at any position are left out, so the image's own pixels need only one.

    Args:
        x, y: (position), in pixels from 0.
        shape: The image's (y, x).

    Returns:
        The rows, the columns and the weights, each (corner, position).
    """
    (xs, x_weights), (ys, y_weights) = bracket(x, shape[1]), bracket(y, shape[0])
    weights = (y_weights[:, None] * x_weights).reshape(4, -1)
    used = np.flatnonzero(weights.any(1) | (np.arange(4) == 0))
    return ys[used // 2], xs[used % 2], weights[used]


def mean_of_valid(values: np.ndarray, weights: np.ndarray, axis: int) -> np.ndarray:
    """Computes the weighted mean of the finite values along an axis; NaN where they have under half of the weight.

    Args:
        values: Any shape, with NaN for blanks.
        weights: They broadcast against the values, and sum to 1 along the axis.
        axis: The axis to average over.
    """
    valid = np.isfinite(values)
    total = (weights * valid).sum(axis)
    return (weights * np.where(valid, values, 0)).sum(axis) / np.where(total >= 0.5, total, np.float32(np.nan))
