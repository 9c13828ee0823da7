"""Filtering whole images, several channels at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ...parset.cores import worker_count
from ...parset.options import Settings
from ...parset.values import size_bytes
from ..quick_median import quick_median

_SAMPLE_SIDE = 256  # pixels; from so many, the change in the noise is measured to 1%


def for_each_channel(work: Callable[[int], float], count: int, settings: Settings, bytes_each: float) -> np.ndarray:
    """Calls `work` with the index of each of `count` channels, and returns the results (channel).

    There are as many threads as `workers` allows, and as fit in `memory_limit` with `bytes_each`. Threads are enough,
    since reading and Fourier transforms release Python's lock.
    """
    threads = int(np.clip(size_bytes(settings.memory_limit) // bytes_each, 1, worker_count(settings)))
    with ThreadPoolExecutor(threads) as pool:
        return np.array(list(pool.map(work, range(count))), np.float32)


class NoiseChange:
    """Measures the factor by which a filter changes an image's noise, as that of the median modulus of its pixels."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self._steps = [1 + length // _SAMPLE_SIDE for length in shape]
        self._samples = [np.empty((2, 0), np.float32)]

    def add(self, before: np.ndarray, after: np.ndarray, first_row: int = 0) -> None:
        """Samples a strip (y, x) of the image. The pixels that are taken do not depend on where the strips begin."""
        taken = np.s_[-first_row % self._steps[0] :: self._steps[0], :: self._steps[1]]
        self._samples.append(np.abs([before[taken].ravel(), after[taken].ravel()]))

    @property
    def factor(self) -> float:
        """The noise after the filter over that before it, or 1 for a blank image."""
        before, after = np.hstack(self._samples)
        valid = np.isfinite(before + after) & (before > 0)
        return quick_median(after[valid]) / quick_median(before[valid]) if valid.any() else 1.0
