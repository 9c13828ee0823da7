"""Measuring the correlation between channels, from the steps between them once each source is taken out."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..band import Band
from ..batched import where
from ..fitting.explainer import Explainer
from ..fitting.explanation import Hypothesis
from ..fitting.greedy import fit_screen
from ..fitting.instrument import ENOUGH_CHANNELS, Instrument
from ..fitting.thin_fit import fit_thin
from ..spectra import Spectra
from .covariance import INDEPENDENT
from .median import median_variance
from .outliers import outlier_chi2
from .source_test import holds_source

_SAMPLE_VOXELS = 60_000  # enough for a correlation to 0.006
# Where more than this share of the sample is no thin source, so many of its voxels get the whole fit.
_MOST_MISFITS, _FULLY_FITTED_VOXELS = 0.5, 8000
_MAX_LAG = 10  # channels; Hanning smoothing reaches 2
# Sources above this S/N are subtracted. Hanning smoothing raises noise peaks to about that.
_SOURCE_SNR = 8.0
_LEAST_CORRELATION, _SIGNIFICANCE = 0.02, 4.0  # below the first, no error changes by over 2%
_MEDIAN_SCATTER = 1.5  # the relative error of the median of n exponential values is about this over the root of n
_LEVEL_SHARE = 0.04  # by which the steps may still grow from one lag to the next and count as level
_LEAST_FIRST_STEP = 0.08  # of the level: Hanning smoothing gives 0.33, and twice 0.2
_LEAST_LEVEL = 0.25  # of the stated variance
_LEAST_PAIRS, _PAIRS_FOR_A_LEVEL = 30, 1000  # for a step's variance to 25%, and for an rms to 3%
_BLENDS_LEVEL = 2.0  # in variance: on few channels, sources that all leave more are more likely bright blends
_LEAST_CLEAN_SHARE = 0.5  # if fewer residuals look like noise, the spectra may be blends


def _median_power(steps: np.ndarray) -> tuple[float, int]:
    """The variance of Q or U that these complex steps imply if their ends are independent; and how many are valid."""
    power = steps.real**2 + steps.imag**2
    power = power[np.isfinite(power)]
    return float(median_variance(power)) / 2, len(power)


def _steps(band: Band, values: np.ndarray, lag: int) -> tuple[float, int]:
    """`_median_power` of the differences between channels that are `lag` apart."""
    return _median_power((values[lag:] - values[:-lag])[band.neighbours(lag)])


def _sample(values: np.ndarray, sigma: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some of the spectra that have enough channels, over their rms; and that rms."""
    thinned = slice(None, None, max(1, values.size // (4 * _SAMPLE_VOXELS)))
    values, sigma = values[:, thinned], np.broadcast_to(sigma, values.shape)[:, thinned]
    with np.errstate(all="ignore"):
        values = values / sigma
    usable = np.flatnonzero(np.isfinite(values).sum(0) >= ENOUGH_CHANNELS)
    usable = usable[:: max(1, len(usable) * len(values) // _SAMPLE_VOXELS)]
    return values[:, usable], sigma[:, usable]


def _whitened(band: Band, values: np.ndarray, sigma: np.ndarray) -> tuple[Instrument, Spectra]:
    instrument = Instrument(band, band.default_phi_max_radm2, torch.device("cpu"))
    parts = (values.real * sigma, values.imag * sigma, sigma)
    return instrument, Spectra.whiten(instrument.response, *(torch.tensor(part, dtype=torch.float32) for part in parts))


def _without_sources(band: Band, values: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """What the fit of sky and instrument leaves of `values` (channel, spectrum), or of the first few if it is slow."""
    instrument, spectra = _whitened(replace(band, covariance=INDEPENDENT), values, sigma)
    rows, explainer = where(instrument.peak(spectra, spectra.data).snr > _SOURCE_SNR), Explainer(instrument)
    parts: Sequence[Hypothesis] = list(explainer.thin_hypotheses(spectra.take(rows))) if len(rows) else []
    if sum(int((part.sky.excess > 1).sum()) for part in parts) > _MOST_MISFITS * len(spectra):
        count = max(1, _FULLY_FITTED_VOXELS // len(band))
        values, rows = values[:, :count], rows[rows < count]
        parts = list(explainer(spectra.take(rows))) if len(rows) else []
    values = values.copy()
    for part in parts:
        plain, pixels = spectra.take(rows[part.pixel]), rows[part.pixel].numpy()
        residual = plain.data - part.sky.signals(instrument, plain).sum(0)
        if part.choice is not None:
            residual = (residual - part.instrument_signal(instrument)[1]).where(~part.choice.rejected, torch.nan)
        values[:, pixels] = torch.complex(*residual).numpy() + 0 * values[:, pixels]
    return values


def measure_correlation(band: Band, values: np.ndarray, sigma: np.ndarray, level_known: bool) -> tuple[float, ...]:
    """Measures the correlation of the noise between neighbouring channels.

    The variance of the step between two channels grows with their lag, until they are independent. A source's residual
    makes it grow too, but adds to the noise. So with a known level, only steps that are smaller than the noise count.

    Args:
        band: The channels.
        values: Q + iU of a sample of spectra, (channel, spectrum), with NaN for flags.
        sigma: Their rms, in the same unit, which broadcasts against them.
        level_known: Whether the level of that rms can be trusted, and not only its pattern.

    Returns:
        The correlation with the next channel, the next but one, and so on. It is empty unless it is significant.
    """
    values, sigma = _sample(values, sigma)
    if _steps(band, values, 1)[1] < _LEAST_PAIRS:
        return ()
    values = _without_sources(band, values, sigma)
    first, pairs = _steps(band, values, 1)
    least_correlation = max(_LEAST_CORRELATION, _SIGNIFICANCE * _MEDIAN_SCATTER / pairs**0.5)
    if level_known and first > 1 - least_correlation:
        return ()
    variances = [first]
    for lag in range(2, min(_MAX_LAG, len(band) // 3) + 1):
        variance, count = _steps(band, values, lag)
        if count < _LEAST_PAIRS:
            return ()
        least_growth = least_correlation if lag == 2 else max(_LEVEL_SHARE, least_correlation / 2)
        if variances[-1] > variance * (1 - least_growth):
            level = (variances[-1] + variance) / 2
            break
        variances.append(variance)
    else:
        level = variances[-1] if level_known and variances[-1] < 1 + least_correlation else math.inf
    # Simulations without noise, and fields of blends, have steps that only grow.
    if level > first / _LEAST_FIRST_STEP or (level_known and level < _LEAST_LEVEL):
        return ()
    return tuple(round(1 - variance / level, 3) for variance in variances[:-1] if variance < level)


def scatter_ratio(band: Band, values: np.ndarray, sigma: np.ndarray) -> float:
    """Measures the true noise over the stated one, from empty sky and from the residuals of single sources.

    Args:
        band: The channels.
        values: Q + iU of a sample of spectra, (channel, spectrum), with NaN for flags.
        sigma: Their stated rms, in the same unit, which broadcasts against them.

    Returns:
        The ratio of the two rms values; or 1, if too few spectra can be used.
    """
    values, sigma = _sample(values, sigma)
    if _steps(band, values, 1)[1] < _PAIRS_FOR_A_LEVEL:
        return 1.0
    instrument, spectra = _whitened(band, values, sigma)
    search, spectra = instrument.search if instrument.binning else instrument.outer_search, spectra.with_artefact()
    source, dof = holds_source(search, spectra)[0], 2 * spectra.channels
    if len(rows := where(source)):
        thin = fit_thin(instrument, spectra.take(rows))
        spectra.data[..., rows] = (
            fit_screen(instrument, thin.spectra, thin.fit).residual * thin.spectra.noise / spectra.noise[rows]
        )
        dof[rows] -= 4.5 * instrument.response.depth_variance(thin.depth)  # a width is 0 half the time
    power = spectra.data.square().sum(0)
    typical = median_variance(power.where(power > 0, torch.nan), 0)
    noise_like = ~holds_source(search, spectra, removed=2)[0] & (power.amax(0) < 2 * outlier_chi2(len(band)) * typical)
    if noise_like.float().mean() < _LEAST_CLEAN_SHARE:
        return 1.0
    level, scatter = (power.sum(0) / dof)[noise_like], (2 * band.covariance.redundancy / dof[noise_like]).sqrt()
    level = level / (1 - scatter.square() / 3)  # from the median of chi^2 to its mean
    # Blends that passed for noise can only raise it, so the quieter samples must bear out a high level.
    variance_ratio = min(float(level.median()), max(float((level * scatter.exp()).quantile(0.16)), 1.0))
    only_sources = not instrument.binning and (noise_like & ~source).float().mean() < _LEAST_CLEAN_SHARE
    return 1.0 if only_sources and variance_ratio > _BLENDS_LEVEL else variance_ratio**0.5


def with_correlation(band: Band, values: np.ndarray, sigma: np.ndarray) -> Band:
    """Returns the band with the correlation between channels that these spectra show, unless it already has one.

    Args:
        band: The channels.
        values: Q + iU of a sample of spectra, (channel, spectrum), with NaN for flags.
        sigma: Their known rms, in the same unit, which broadcasts against them.
    """
    if band.covariance.correlation:
        return band
    correlation = measure_correlation(band, values, sigma, level_known=True)
    return replace(band, covariance=replace(band.covariance, correlation=correlation))
