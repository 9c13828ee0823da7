"""RM synthesis by RM-Tools, with a weight for every voxel."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from RMutils.util_RM import make_phi_axes

from ...faraday.band import Band
from .transform import Transform, fastest_transform, highest

# Chunks are fastest if they stay in cache, yet hold enough pixels to repay a pass over the matrix or the NUFFT's plan.
_CACHED_VALUES, _LEAST_CHUNK = 2**18, 48
_VALUE_BYTES = 200  # the peak memory for each channel and depth of a pixel, with its RMSF and RM-Tools' copies
NEGLIGIBLE_WEIGHT = 0.01  # of the median; such a channel adds nothing to the resolution


@dataclass(frozen=True)
class Weighted:
    """(channel, pixel) spectra, with inverse variances scaled to sum to 1 in each pixel."""

    values: np.ndarray  # Q + iU, 0 where flagged
    inverse_variance: np.ndarray

    @classmethod
    def of(cls, q: np.ndarray, u: np.ndarray, sigma: np.ndarray) -> "Weighted":
        """Builds them from Q, U and their rms, each (channel, pixel) in one unit, with NaN for flags."""
        flagged = ~(np.isfinite(q) & np.isfinite(u) & np.isfinite(sigma))
        values, weight = np.empty(q.shape, np.result_type(q, np.complex64)), np.square(1 / sigma)
        values.real, values.imag = q, u
        values[flagged] = weight[flagged] = 0
        return cls(values, weight / weight.sum(0))


class Synthesis:
    """Dirty spectra and RMSFs on RM-Tools' depth axes. With `every_depth`, none of their values is interpolated."""

    def __init__(self, band: Band, phi_max_radm2: float, phi_step_radm2: float, every_depth: bool = False) -> None:
        self.band = band
        self.depths_radm2, self.doubled_depths_radm2 = make_phi_axes(phi_max_radm2, phi_step_radm2)
        transform = Transform if every_depth else fastest_transform
        self._dirty, self._rmsf = transform(band, self.depths_radm2), transform(band, self.doubled_depths_radm2)

    @staticmethod
    @lru_cache(maxsize=1)
    def shared(band: Band, phi_max_radm2: float, phi_step_radm2: float, every_depth: bool) -> "Synthesis":
        """Returns a cached instance, so that both of RM-Tools' stages use the same one."""
        return Synthesis(band, phi_max_radm2, phi_step_radm2, every_depth)

    def chunk(self, most_bytes: int, peaks_only: bool) -> int:
        """Returns how many pixels fit in `most_bytes`, for `dirty_peak` alone or for whole spectra."""
        values = len(self.band) + (self._dirty.samples if peaks_only else len(self.depths_radm2))
        return max(2, min(max(_LEAST_CHUNK, _CACHED_VALUES // values), most_bytes // (_VALUE_BYTES * values)))

    def dirty(self, spectra: Weighted) -> np.ndarray:
        """Computes the complex dirty spectra (pixel, depth), in the flux unit per RMSF."""
        return self._dirty(spectra.values * spectra.inverse_variance)

    def rmsf(self, spectra: Weighted) -> np.ndarray:
        """Computes each pixel's complex RMSF (pixel, depth), on the doubled axis."""
        return self._rmsf(spectra.inverse_variance.astype(np.complex64))

    def counted_channels(self, spectra: Weighted) -> np.ndarray:
        """Returns a mask (channel, pixel) of the channels whose weight is not negligible."""
        return spectra.inverse_variance > NEGLIGIBLE_WEIGHT * np.median(self.band.inverse_variance)

    def fwhm_radm2(self, spectra: Weighted) -> np.ndarray:
        """Returns the RMSF's width (pixel) by RM-Tools' formula, but without each pixel's flagged channels."""
        lambda_sq = np.broadcast_to(self.band.lambda_sq_m2[:, None], spectra.inverse_variance.shape)
        counted = self.counted_channels(spectra)
        span = lambda_sq.max(0, where=counted, initial=0) - lambda_sq.min(0, where=counted, initial=np.inf)
        return 3.8 / np.maximum(span, np.abs(np.diff(self.band.lambda_sq_m2)).min())

    def _peak_maps(self, cell: np.ndarray, height: np.ndarray) -> dict[str, np.ndarray]:
        return {"FDF_maxPI": height, "FDF_peakRM": self.depths_radm2[cell]}

    def peak(self, dirty: np.ndarray) -> dict[str, np.ndarray]:
        """Finds the height `FDF_maxPI` and the depth `FDF_peakRM` of the peaks of (pixel, depth) spectra."""
        return self._peak_maps(*highest(dirty))

    def dirty_peak(self, spectra: Weighted) -> dict[str, np.ndarray]:
        """Finds the peaks of the dirty spectra as `peak` does, without computing every depth."""
        return self._peak_maps(*self._dirty.peak(spectra.values * spectra.inverse_variance))
