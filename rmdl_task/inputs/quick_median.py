"""The median of one short array, for loops over thousands of spectra."""

import numpy as np


def quick_median(values: np.ndarray) -> float:
    """Returns the median of a 1-d array of finite values.

    np.median spends far longer on its checks than on the sort.
    """
    ordered = np.sort(values)
    return float(ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2
