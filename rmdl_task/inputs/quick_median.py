"""The median of one short array, for loops over thousands of spectra."""

import numpy as np


def quick_median(values: np.ndarray) -> float:
    """Of finite values. np.median spends several times as long on its checks as on the sort."""
    ordered = np.sort(values)
    return float(ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2
