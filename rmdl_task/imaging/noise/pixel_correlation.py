"""The correlation of the noise between neighbouring pixels.

It is as wide as the beam after natural weighting, wider after smoothing, and narrower after uniform weighting, so it
is measured. Patches first lose the Faraday depths that hold emission, so that it does not count.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import scipy  # it imports `signal`, which takes a third of a second, only when that is used
import torch
from scipy import fft

from ...faraday.band import FWHM_PER_SIGMA, Band
from ...faraday.response import Response
from ..blocks import Block
from .emission import EmissionRemover, significant_contrast

# So many depths are removed even if none stands out. They span faint emission whose RM changes across a patch.
_LEAST_REMOVED = 6
_CHOOSING_PIXELS = 500  # the pixels of a patch from which those depths are chosen: about two a beam
_FEW_CHANNELS, _BRIGHT_SHARE = 24, 0.85  # the second is of the power, which noise never gives so few depths
_BRIGHT = 4.0  # times the median power of the residuals, which noise in 3 channels or more passes in under 0.2%
_LEAST_VALID_SHARE = 0.25
_PATCH_BEAMS, _REACH_BEAMS = 16, 2.5  # a correlation 1.4 times as wide as the beam is down to 0.0002 at that reach
_LEAST_BEAM_PIXELS, _BEAM_ROUNDS = 2.0, 4


@dataclass(frozen=True, eq=False)
class PixelCorrelation:
    """The correlation coefficient of the noise between two pixels, by their offset."""

    by_lag: np.ndarray  # (y, x), with 1 at lag 0 in the middle

    @classmethod
    def gaussian(cls, covariance_pixels2: np.ndarray, reach: int) -> "PixelCorrelation":
        """Builds a Gaussian correlation from its covariance (2, 2) in x and y, out to `reach` pixels."""
        lags = np.stack(np.meshgrid(*[np.arange(-reach, reach + 1)] * 2), -1)
        return cls(np.exp(-0.5 * np.einsum("...i,ij,...j", lags, np.linalg.inv(covariance_pixels2), lags)))

    @property
    def area_pixels(self) -> float:
        """The number of pixels that count as one independent sample in a mean over many."""
        return max(1.0, float(self.by_lag.sum()))

    @property
    def fwhm_pixels(self) -> float:
        """The FWHM of a circular Gaussian with the same integral of the square, which far lags do not disturb."""
        return float(np.sqrt(np.square(self.by_lag).sum() * 8 * np.log(2) / np.pi))

    def variance_after(self, kernel_covariance_pixels2: np.ndarray) -> float:
        """Returns the share of the variance that a Gaussian kernel of unit sum and this covariance (2, 2) leaves."""
        size = 2 * len(self.by_lag) + int(12 * np.sqrt(max(kernel_covariance_pixels2.diagonal().max(), 0)))
        k = np.stack(np.meshgrid(*[2 * np.pi * fft.fftfreq(size)] * 2), -1)
        spectrum = np.abs(fft.fft2(self.by_lag, (size, size)))
        return float((spectrum * np.exp(-np.einsum("...i,ij,...j", k, kernel_covariance_pixels2, k))).mean())

    def variance_of_sum(self, errors: np.ndarray, inner: Block) -> float:
        """Returns what the `inner` pixels add to the variance of the sum of a map with these `errors` (y, x)."""
        return float((errors * scipy.signal.fftconvolve(errors, self.by_lag, "same"))[inner].sum())


def _residual(values: np.ndarray, channels: np.ndarray, remover: EmissionRemover) -> np.ndarray:
    """Whitens values (channel, pixel) of these `channels`, and projects out the depths that hold emission."""
    rms = np.sqrt(np.median(np.abs(values) ** 2, 1)).clip(1e-30)
    values, contrast = values / rms[:, None], significant_contrast(np.array(_PATCH_BEAMS**2), len(remover.depths))
    subset = values[:, :: 1 + values.shape[1] // _CHOOSING_PIXELS]
    basis = remover.basis(subset, channels, rms, float(contrast), min(_LEAST_REMOVED, len(values) // 2))[0]
    subset = subset / np.linalg.norm(subset, axis=0).clip(1e-30)
    if len(values) <= _FEW_CHANNELS and np.square(np.abs(basis.conj().T @ subset)).sum(0).mean() > _BRIGHT_SHARE:
        # So few depths span bright emission only roughly. One step of power iteration turns them towards its shapes.
        basis = np.linalg.qr(subset @ (subset.conj().T @ basis))[0]
    basis = basis.astype(values.dtype)
    return values - basis @ (basis.conj().T @ values)


def _of_patch(patch: np.ndarray, remover: EmissionRemover, reach: int) -> np.ndarray | None:
    """The correlation by lag (y, x) in one patch (channel, y, x), or None if too much of it is blank."""
    finite = np.isfinite(patch)
    channels = finite.mean((1, 2)) > 0.9 * finite.mean((1, 2)).max()
    valid = finite[channels].all(0)
    if channels.sum() < 2 or valid.mean() < _LEAST_VALID_SHARE:
        return None
    residual = np.zeros(patch[channels].shape, np.complex64)
    residual[:, valid] = _residual(patch[channels][:, valid], channels, remover)
    power = (np.abs(residual) ** 2).sum(0)
    valid &= power < _BRIGHT * np.median(power[valid])
    size, lags = [fft.next_fast_len(length + reach) for length in valid.shape], np.arange(-reach, reach + 1)

    def pair_sums(planes: np.ndarray) -> np.ndarray:
        return fft.ifft2((np.abs(fft.fft2(planes, size)) ** 2).sum(0)).real[np.ix_(lags, lags)]

    pairs = pair_sums(valid[None].astype(float))
    # Far lags, which a small patch holds few times, are drawn towards 0.
    by_lag = pair_sums(residual * valid) / np.maximum(pairs, max(1, pairs.max() / 3))
    return by_lag / by_lag[reach, reach] if by_lag[reach, reach] > 0 else None


def measure_pixel_correlation(
    patches: Iterable[np.ndarray], band: Band, phi_max_radm2: float, reach: int
) -> PixelCorrelation | None:
    """Measures the correlation of the noise out to `reach` pixels; None if all patches are blank.

    `patches` are Q + iU, (channel, y, x). Emission is removed from them out to `phi_max_radm2`.
    """
    remover = EmissionRemover(Response.of(band, torch.device("cpu")), phi_max_radm2 / band.resolution_radm2)
    by_patch = [by_lag for patch in patches if (by_lag := _of_patch(patch, remover, reach)) is not None]
    if not by_patch:
        return None
    # Emission that was not removed widens a patch's correlation, far beyond the scatter of the others.
    areas = np.square(by_patch).sum((1, 2))
    return PixelCorrelation(
        np.mean([by_lag for by_lag, area in zip(by_patch, areas, strict=True) if area <= 1.2 * np.median(areas)], 0)
    )


def measure_beam_and_correlation(
    patches: Callable[[int], Iterable[np.ndarray]],
    band: Band,
    phi_max_radm2: float,
    beam_covariance_pixels2: np.ndarray | None,
    beam_pixels: float,
) -> tuple[np.ndarray, PixelCorrelation]:
    """Measures the correlation of the noise between pixels, and finds the beam.

    Images that state no beam are taken to have one as wide as that correlation. Where there are too few valid pixels to
    measure the correlation, it is taken to be the beam.

    Args:
        patches: Gives square patches of Q + iU, (channel, y, x), with a side of so many pixels.
        band: Their channels.
        phi_max_radm2: The largest depth at which emission is removed from them.
        beam_covariance_pixels2: (2, 2): that of the stated beam, if there is one.
        beam_pixels: Its major FWHM, or else a first guess.

    Returns:
        The beam's covariance (2, 2) in pixels^2 along x and y, and the correlation.
    """
    stated, width, phi_max_radm2 = beam_covariance_pixels2, beam_pixels, max(phi_max_radm2, band.default_phi_max_radm2)
    for _ in range(_BEAM_ROUNDS):
        beam = np.eye(2) * (width / FWHM_PER_SIGMA) ** 2 if stated is None else stated
        reach, side = int(np.ceil(_REACH_BEAMS * width)), int(_PATCH_BEAMS * max(width, 2))
        measured = measure_pixel_correlation(patches(side), band, phi_max_radm2, reach)
        correlation = measured or PixelCorrelation.gaussian(beam, reach)
        if stated is not None or abs(np.log(max(correlation.fwhm_pixels, _LEAST_BEAM_PIXELS) / width)) < 0.05:
            break
        width = max(correlation.fwhm_pixels, _LEAST_BEAM_PIXELS)
    return beam, correlation
