"""The noise of Stokes I, which sources fill far more than they do Q and U."""

import numpy as np

from ...faraday.band import TYPICAL_INDEX, Band
from ...faraday.noise.median import median_variance
from .samples import MIN_SAMPLES, blanks_allowed


def rms_below_zero(snr: np.ndarray) -> float:
    """Estimates the rms of `snr`, which is Stokes I over its stated rms, from its negative values; 1 at the least."""
    return max(1.0, float(median_variance(snr[snr < 0] ** 2, dof=1)) ** 0.5) if (snr < 0).any() else 1.0


def whole_band_excess(values: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """Estimates the noise of a whole-band Stokes I over that of Q and U, as a factor for each channel.

    The same image stands in every channel, so the factor is such that the mean over the channels has that image's
    noise.

    Args:
        values, sigma: (channel, sample): Stokes I, and the rms of Q or U, in one unit.

    Returns:
        (channel): one value throughout, at least 1.
    """
    with blanks_allowed():
        weight = sigma**-2.0 + 0 * values
        return np.full(len(values), rms_below_zero(np.nansum(weight * values, 0) / np.nansum(weight, 0) ** 0.5))


def _stands_out(values: np.ndarray, band: Band) -> np.ndarray:
    """A mask (sample) of where the mean of real values (channel, sample) is 3 sigma from 0, by their own scatter."""
    with blanks_allowed():
        independent = np.isfinite(values).sum(0) / (1 + 2 * sum(band.covariance.correlation))
        return np.nanmean(values, 0) ** 2 * independent > 9 * np.nanvar(values, 0)


def total_intensity_excess(values: np.ndarray, sigma: np.ndarray, band: Band) -> np.ndarray:
    """Estimates each channel's noise in Stokes I over that in Q and U, from the scatter about a smooth spectrum.

    Only empty sky counts, since a burst or a scintillating source is not smooth.

    Args:
        values, sigma: (channel, sample): Stokes I, and the rms of Q or U, in one unit.
        band: Their channels.

    Returns:
        (channel): the ratio, which is at least 1. Without any empty sky it is 1.
    """
    excess = np.ones(len(band))
    log_freq = np.log(band.freq_hz / band.reference_hz)
    with blanks_allowed():
        usable = np.isfinite(values / sigma).mean(1) > 0.5 * np.isfinite(values / sigma).mean(1).max()
        complete = np.isfinite(values / sigma)[usable].all(0) & ~_stands_out(values / sigma, band)
        if complete.sum() < MIN_SAMPLES or usable.sum() < 6:
            return excess
        values, sigma = values[usable][:, complete], sigma[usable][:, complete]
        typical = np.median(sigma, 1, keepdims=True)
        smooth = np.exp(TYPICAL_INDEX * log_freq[usable, None]) * log_freq[usable, None] ** np.arange(3)
        for _ in range(4):
            scale = typical * excess[usable, None]
            basis = np.linalg.qr(smooth / scale)[0]
            residual = (values - scale * (basis @ (basis.T @ (values / scale)))) / sigma
            excess[usable] = np.sqrt(median_variance(residual**2, dof=1) / (1 - (basis**2).sum(1))).clip(1)
    return excess
