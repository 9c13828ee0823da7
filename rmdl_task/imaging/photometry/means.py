"""The plain mean over a region of a positive value that QU-fitting has given each pixel."""

import numpy as np

from ..blocks import Block
from ..noise.pixel_correlation import PixelCorrelation

_BIAS_FACTOR = 2.0  # fitted to the means of p0 and sigma_RM in benchmarks/screens.py


def shared_error(values: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Estimates the part of the error of each posterior's median that no averaging removes.

    Priors move such a median by about its variance over its value, and one that is only a limit by that value or its
    whole error.

    Args:
        values, errors: The medians of a positive parameter and their 1-sigma errors, in one shape and unit.

    Returns:
        The systematic error of each, in that unit.
    """
    return np.minimum(np.maximum(values, errors), _BIAS_FACTOR * errors**2 / np.maximum(values, 1e-30))


class RegionMean:
    """Sums a map block by block, with errors that are correlated as the noise is."""

    def __init__(self, correlation: PixelCorrelation) -> None:
        self.correlation, self.pixels, self._sums, self._variance = correlation, 0, np.zeros(2), 0.0

    def add(self, values: np.ndarray, errors: np.ndarray, inside: np.ndarray, inner: Block) -> None:
        """Adds the region's pixels in the inner part of a block.

        Args:
            values, errors: (y, x): a map and its 1-sigma errors, with NaN for blanks.
            inside: (y, x): a mask of the region.
            inner: The part of the block to add.
        """
        inside = inside & np.isfinite(values + errors)
        self._variance += self.correlation.variance_of_sum(np.where(inside, errors, 0), inner)
        values, errors = (part[inner][inside[inner]].astype(float) for part in (values, errors))
        self.pixels += len(values)
        self._sums += values.sum(), shared_error(values, errors).sum()

    def columns(self, name: str) -> dict[str, float]:
        """Returns the mean under `name`, and its error under that with `_err`; nothing if no pixel had a value."""
        if not self.pixels:
            return {}
        total, shared = self._sums
        return {name: total / self.pixels, f"{name}_err": np.hypot(max(self._variance, 0) ** 0.5, shared) / self.pixels}
