"""The variance of Gaussian noise from a median, which sources and interference hardly move."""

import math
from typing import TypeVar

import numpy as np
from torch import Tensor

from ..vectorised import lower_median

Array = TypeVar("Array", np.ndarray, Tensor)
# The medians of chi^2 with 1 and with 2 degrees of freedom: of x^2 and of |Q + iU|^2, for unit noise.
_MEDIAN_CHI2 = {1: 0.454936423119572, 2: 2 * math.log(2)}


def median_variance(power: Array, axis: int = -1, dof: int = 2, min_count: float | np.ndarray = 1) -> Array:
    """Estimates the variance of Gaussian noise of zero mean, from the median of its power along `axis`.

    Args:
        power: |Q + iU|^2, or the squares of real values; NaN for those that do not count. Of an even number, an array
            gives the mean of the middle two, and a tensor the lower.
        axis: The one that holds the samples.
        dof: 2 for complex values, and 1 for real ones.
        min_count: With fewer samples than this, the result is NaN. It broadcasts against the result.

    Returns:
        The variance of Q or of U, or of the real values, in the unit of `power` and shaped like it without `axis`.
    """
    if isinstance(power, Tensor):
        variance = lower_median(power, axis) / _MEDIAN_CHI2[dof]
        if np.max(min_count) > 1:
            variance[(~power.isnan()).sum(axis) < power.new_tensor(min_count)] = math.nan
        return variance
    # One sort is much faster than numpy's nanmedian. NaNs sort last.
    ordered = np.sort(np.moveaxis(power, axis, -1))
    if not ordered.shape[-1]:
        return np.full(ordered.shape[:-1], np.nan, ordered.dtype)
    count = np.isfinite(ordered).sum(-1, keepdims=True)
    low, high = (np.take_along_axis(ordered, np.maximum(at, 0), -1)[..., 0] for at in ((count - 1) // 2, count // 2))
    return np.where(count[..., 0] >= min_count, (low + high) / 2 / _MEDIAN_CHI2[dof], np.nan)
