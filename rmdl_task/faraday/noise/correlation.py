"""Measuring the correlation between channels, from the steps between them once each source is taken out."""

import math
from dataclasses import replace

import numpy as np
import torch

from ..band import Band
from ..batched import where
from ..fitting.greedy import fit_screen
from ..fitting.instrument import ENOUGH_CHANNELS, Instrument
from ..fitting.thin_fit import fit_thin
from ..spectra import Spectra
from .covariance import INDEPENDENT
from .outliers import outlier_chi2
from .source_test import holds_source

_SAMPLE_VOXELS = 60_000  # enough for a correlation to 0.006
_MAX_LAG = 10  # channels; Hanning smoothing reaches 2
_SOURCE_SNR = 8.0  # of the steps' own noise: Hanning smoothing raises noise peaks to about that
_LEAST_CORRELATION, _SIGNIFICANCE = 0.02, 4.0  # below the first, no error changes by over 2%
_MEDIAN_SCATTER = 1.5  # of the median of n exponential values, as a share of it, times the root of n
_LEVEL_SHARE = 0.04  # by which the steps may still grow from one lag to the next and count as level
_LEAST_FIRST_STEP = 0.08  # of the level: Hanning smoothing gives 0.33, and twice 0.2
_LEAST_LEVEL = 0.25  # of the stated variance
_LEAST_PAIRS, _PAIRS_FOR_A_LEVEL = 30, 1000  # for a step's variance to 25%, and for an rms to 3%
_BLENDS_LEVEL = 2.0  # in variance: on few channels, sources that all leave more are more likely bright blends
_LEAST_PLAIN_SHARE = 0.5  # a lesser share may be blends, whose power is spread over several depths


def _median_power(steps: np.ndarray) -> tuple[float, int]:
    """The variance of Q or U that these complex steps imply if their ends are independent; and how many are valid."""
    power = steps.real**2 + steps.imag**2
    power = power[np.isfinite(power)]
    return (float(np.median(power)) / (4 * math.log(2)) if len(power) else math.nan), len(power)


def _steps(band: Band, values: np.ndarray, lag: int) -> tuple[float, int]:
    return _median_power((values[lag:] - values[:-lag])[band.neighbours(lag)])


def _sample(values: np.ndarray, sigma: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some of the spectra that have enough channels, over their rms; and that rms."""
    some = slice(None, None, max(1, values.size // (4 * _SAMPLE_VOXELS)))
    values, sigma = values[:, some], np.broadcast_to(sigma, values.shape)[:, some]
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
    instrument, spectra = _whitened(replace(band, covariance=INDEPENDENT), values, sigma)
    rows = where(instrument.peak(spectra, spectra.data).snr > _SOURCE_SNR)
    if len(rows):
        values = values.copy()
        residual = torch.complex(*fit_thin(instrument, spectra.take(rows)).fit.residual).numpy()
        values[:, rows.numpy()] = residual + 0 * values[:, rows.numpy()]
    return values


def measure_correlation(band: Band, values: np.ndarray, sigma: np.ndarray, level_known: bool) -> tuple[float, ...]:
    """The correlation of each channel's noise with the next, the next but one, ...; none unless it is significant.

    Args:
        values: Q + iU of a sample of spectra, (channel, spectrum), with NaN for flags.
        sigma: Their rms, which broadcasts against them.
        level_known: Whether that rms can be trusted, and not only its pattern.

    The variance of a step grows with its lag until the two channels are independent. What a source leaves grows too,
    but it adds to the noise. So with a known level, only steps that are smaller than the noise count.
    """
    values, sigma = _sample(values, sigma)
    if _steps(band, values, 1)[1] < _LEAST_PAIRS:
        return ()
    values = _without_sources(band, values, sigma)
    first, pairs = _steps(band, values, 1)
    least = max(_LEAST_CORRELATION, _SIGNIFICANCE * _MEDIAN_SCATTER / pairs**0.5)
    if level_known and first > 1 - least:
        return ()
    variances = [first]
    for lag in range(2, min(_MAX_LAG, len(band) // 3) + 1):
        variance, count = _steps(band, values, lag)
        if count < _LEAST_PAIRS:
            return ()
        if variances[-1] > variance * (1 - (least if lag == 2 else max(_LEVEL_SHARE, least / 2))):
            level = (variances[-1] + variance) / 2
            break
        variances.append(variance)
    else:
        level = variances[-1] if level_known and variances[-1] < 1 + least else math.inf
    # Simulations without noise, and fields of blends, have steps that only grow.
    if level > first / _LEAST_FIRST_STEP or (level_known and level < _LEAST_LEVEL):
        return ()
    return tuple(round(1 - variance / level, 3) for variance in variances[:-1] if variance < level)


def scatter_ratio(band: Band, values: np.ndarray, sigma: np.ndarray) -> float:
    """The noise of empty sky and of what single sources leave, over `sigma`; 1 if those are too few to tell."""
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
    typical = power.where(power > 0, torch.nan).nanmedian(0).values / (2 * math.log(2))
    plain = ~holds_source(search, spectra, removed=2)[0] & (power.amax(0) < 2 * outlier_chi2(len(band)) * typical)
    if plain.float().mean() < _LEAST_PLAIN_SHARE:
        return 1.0
    level, scatter = (power.sum(0) / dof)[plain], (2 * band.covariance.redundancy / dof[plain]).sqrt()
    level = level / (1 - scatter.square() / 3)  # from the median of chi^2 to its mean
    # Blends that passed for plain can only raise it, so the quieter samples must bear out a high level.
    found = min(float(level.median()), max(float((level * scatter.exp()).quantile(0.16)), 1.0))
    only_sources = not instrument.binning and (plain & ~source).float().mean() < _LEAST_PLAIN_SHARE
    return 1.0 if only_sources and found > _BLENDS_LEVEL else found**0.5


def with_correlation(band: Band, values: np.ndarray, sigma: np.ndarray) -> Band:
    """The band with the correlation of these spectra, whose rms is known. One that it already has is kept."""
    if band.covariance.correlation:
        return band
    correlation = measure_correlation(band, values, sigma, level_known=True)
    return replace(band, covariance=replace(band.covariance, correlation=correlation))
