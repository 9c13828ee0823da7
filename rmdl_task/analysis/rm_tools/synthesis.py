"""RM synthesis by RM-Tools, with a weight for every voxel."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from RMutils.util_RM import do_rmsynth_planes, make_phi_axes

from ...faraday.band import Band

_MATRIX_CHANNELS, _MATRIX_CELLS = 512, 2**22
NEGLIGIBLE_WEIGHT = 0.01  # of the median; such a channel adds nothing to the resolution


class _Transform:
    """RM-Tools' weighted sum over channels, at given depths."""

    def __init__(self, band: Band, depths_radm2: np.ndarray) -> None:
        self.band, self.depths_radm2 = band, depths_radm2
        # The transform is linear, so RM-Tools' answer for each unit spectrum turns it into a matrix product.
        # For few channels that is some 20 times faster than its NUFFT on every pixel.
        small = len(band) <= _MATRIX_CHANNELS and len(band) * len(depths_radm2) <= _MATRIX_CELLS
        self.matrix = self._by_rm_tools(np.eye(len(band), dtype=complex)) if small else None

    def _by_rm_tools(self, weighted: np.ndarray) -> np.ndarray:
        band = self.band
        # Its depth axis must be symmetric about 0, and lambda0^2 must be given, or each tile would get its own.
        result = do_rmsynth_planes(
            weighted.real,
            weighted.imag,
            band.lambda_sq_m2,
            self.depths_radm2,
            np.ones(len(band)),
            band.lambda0_sq_m2,
            64,
            1e-7,
        )
        # It takes the mean where we need the sum, and drops the pixel axis if there is one pixel.
        return (len(band) * result.FDFcube.reshape(len(self.depths_radm2), -1).T).astype(np.complex64, order="C")

    def __call__(self, weighted: np.ndarray) -> np.ndarray:
        """(channel, pixel) to (pixel, depth)."""
        return self._by_rm_tools(weighted.astype(complex)) if self.matrix is None else weighted.T @ self.matrix


@dataclass(frozen=True)
class Weighted:
    """(channel, pixel) spectra, with inverse variances scaled to sum to 1 in each pixel."""

    values: np.ndarray  # Q + iU, 0 where flagged
    inverse_variance: np.ndarray

    def take(self, pixels: np.ndarray | slice) -> "Weighted":
        return Weighted(self.values[:, pixels], self.inverse_variance[:, pixels])

    @classmethod
    def of(cls, q: np.ndarray, u: np.ndarray, sigma: np.ndarray) -> "Weighted":
        valid = np.isfinite(q) & np.isfinite(u) & np.isfinite(sigma)
        weight = np.where(valid, sigma**-2, 0)
        return cls(np.where(valid, q, 0) + 1j * np.where(valid, u, 0), weight / weight.sum(0))


class Synthesis:
    def __init__(self, band: Band, phi_max_radm2: float, phi_step_radm2: float) -> None:
        self.band = band
        self.depths_radm2, self.doubled_depths_radm2 = make_phi_axes(phi_max_radm2, phi_step_radm2)
        self._dirty, self._rmsf = _Transform(band, self.depths_radm2), _Transform(band, self.doubled_depths_radm2)
        # A matrix product is fastest in chunks that stay in cache, while each call of RM-Tools costs 0.1 s.
        self.chunk = max(16, (2**21 if self._rmsf.matrix is None else 2**18) // len(self.depths_radm2))

    @staticmethod
    @lru_cache(maxsize=1)
    def shared(band: Band, phi_max_radm2: float, phi_step_radm2: float) -> "Synthesis":
        """The one that both of RM-Tools' stages use."""
        return Synthesis(band, phi_max_radm2, phi_step_radm2)

    def dirty(self, spectra: Weighted) -> np.ndarray:
        return self._dirty(spectra.values * spectra.inverse_variance)

    def rmsf(self, spectra: Weighted) -> np.ndarray:
        return self._rmsf(spectra.inverse_variance.astype(np.complex64))

    def counted_channels(self, spectra: Weighted) -> np.ndarray:
        return spectra.inverse_variance > NEGLIGIBLE_WEIGHT * np.median(self.band.inverse_variance)

    def fwhm_radm2(self, spectra: Weighted) -> np.ndarray:
        """RM-Tools' formula, but over each pixel's own channels; its own ignores flags."""
        lambda_sq = np.broadcast_to(self.band.lambda_sq_m2[:, None], spectra.inverse_variance.shape)
        counted = self.counted_channels(spectra)
        span = lambda_sq.max(0, where=counted, initial=0) - lambda_sq.min(0, where=counted, initial=np.inf)
        return 3.8 / np.maximum(span, np.abs(np.diff(self.band.lambda_sq_m2)).min())

    def peak(self, dirty: np.ndarray) -> dict[str, np.ndarray]:
        size = np.abs(dirty)
        cell = size.argmax(1)
        return {"FDF_maxPI": size[np.arange(len(size)), cell], "FDF_peakRM": self.depths_radm2[cell]}
