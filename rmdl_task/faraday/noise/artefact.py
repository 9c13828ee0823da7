"""Measuring an imaging artefact that all channels share: extra noise at RM 0, at the scale of the beam."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..band import SPREADS_PER_RESOLUTION, Band
from ..fitting.instrument import Instrument
from ..spectra import Spectra
from .covariance import ChannelCovariance
from .median import median_variance

# The spectral indices that are tried: sidelobes steepen as the primary beam shrinks.
_INDICES = (0.0, -0.7, -1.5, -2.5, -4.0)
_SOURCE_RATE = 0.01  # of empty samples that are left out as sources
_LEAST_SAMPLES, _LEAST_EMPTY_SHARE = 200, 0.25  # the first gives its variance to 10%
_LEAST_EXCESS, _SIGNIFICANCE = 0.1, 5.0  # in variance; a tenth raises false detections by under half
# A choice: the largest excess variance of the pixels over that of their differences. Emission on larger scales than the
# beam is brighter in the pixels than in their differences, and an artefact is not.
_MOST_LARGE_SCALE = 2.0
# The RMs of real emission scatter about 0 by more than the first value, in resolutions, and those of an artefact do
# not. The scatter must be significant at the second, which noise reaches in 1 of 700 fields.
_MOST_DEPTH_RMS, _TURNING_SIGMA = 0.06, 3.0
_OFF_ZERO = 0.25  # resolutions; an excess that peaks further from RM 0 is real


def _scatters_in_depth(spectra: Spectra, index: float) -> bool:
    """Whether the signal near RM 0 varies more in angle than in modulus across the band. Noise varies both alike."""
    response = spectra.response
    level = spectra.weight * (index * response.log_freq).exp()
    level = level / level.norm(dim=0)
    slope = level * (response.offset - (level.square() * response.offset).sum(0))
    mean, change = (torch.complex(*(spectra.data * shape).sum(1)) for shape in (level, slope / slope.norm(dim=0)))
    turning, power = -(change * mean.conj()).square().real, mean.abs().square()
    noise = 2 * response.variance_at_zero
    fourth_moment = (power.square() - 4 * noise * power + 2 * noise**2).mean()  # of the signal alone
    least = (2 * SPREADS_PER_RESOLUTION * _MOST_DEPTH_RMS) ** 2 * fourth_moment
    return bool(turning.mean() > least.clamp_min(_TURNING_SIGMA * turning.std() / len(turning) ** 0.5))


def measure_artefact(
    band: Band, values: np.ndarray, differences: np.ndarray, sigma: np.ndarray, no_source: np.ndarray
) -> ChannelCovariance:
    """Measures the rms and the spectral index of an artefact at RM 0, from samples of empty sky.

    Args:
        band: The channels.
        values: Q + iU, (channel, sample), in the flux unit.
        differences: Their second differences with the pixels two beams to either side, scaled to the same noise.
        sigma: Their rms, (channel, sample).
        no_source: (sample): where Stokes I shows no source.

    Returns:
        The band's covariance with the artefact; or as it was, if there is none or too little empty sky to tell.
    """
    instrument = Instrument(band, band.default_phi_max_radm2, torch.device("cpu"))
    response, unchanged = instrument.response, band.covariance
    usable = np.isfinite(values + differences + sigma).sum(0) > len(band) / 2

    def whitened(samples: np.ndarray) -> Spectra:
        parts = (samples.real, samples.imag, sigma)
        return Spectra.whiten(
            response, *(torch.tensor(part[:, usable & no_source], dtype=torch.float32) for part in parts)
        )

    def variance_at_zero(spectra: Spectra, index: float) -> float:
        return float(median_variance(at_zero(spectra, index)))

    def at_zero(spectra: Spectra, index: float) -> Tensor:
        shape = spectra.weight * (index * response.log_freq).exp()
        power = (spectra.data * shape).sum(1).square().sum(0) / shape.square().sum(0)
        return power / response.variance_at_zero

    least_samples = max(_LEAST_SAMPLES, _LEAST_EMPTY_SHARE * usable.sum())
    if (usable & no_source).sum() < least_samples:
        return unchanged
    pixels, steps = whitened(values), whitened(differences)
    index = max(_INDICES, key=lambda index: variance_at_zero(steps, index))
    variance = variance_at_zero(steps, index)
    if variance < 1 + max(_LEAST_EXCESS, _SIGNIFICANCE * 1.5 / len(steps) ** 0.5):
        return unchanged

    # Sources are what stands out from noise that has such an artefact.
    shape = (variance * response.variance_at_zero) ** 0.5 * (index * response.log_freq).exp()
    limit = band.false_alarm_snr(instrument.phi_max_radm2, _SOURCE_RATE)
    empty = at_zero(pixels, index) < -2 * math.log(_SOURCE_RATE) * _MOST_LARGE_SCALE * variance
    for spectra in (pixels, steps):
        allowed = spectra.with_columns(response.instrumental(spectra.weight * shape)[None])
        empty &= instrument.peak(allowed, allowed.data).snr < limit
    if empty.sum() < least_samples:
        return unchanged
    pixels, steps = (spectra.take(empty.nonzero()[:, 0]) for spectra in (pixels, steps))
    if (variance := variance_at_zero(steps, index)) < 1 + _LEAST_EXCESS:
        return unchanged
    by_depth = instrument.search.snr_squared(steps.data, steps.weight).mean(0)
    off_zero = instrument.search.depths[by_depth.argmax()].abs() > _OFF_ZERO + instrument.search.step / 2
    large_scale = variance_at_zero(pixels, index) - 1 > _MOST_LARGE_SCALE * (variance - 1) + 2 * _LEAST_EXCESS
    if off_zero or large_scale or _scatters_in_depth(pixels, index):
        return unchanged
    shape_power = band.inverse_variance @ (2 * index * response.log_freq[:, 0]).exp().numpy()
    size = ((variance - 1) * float(response.variance_at_zero) / shape_power) ** 0.5
    return replace(unchanged, artefact=round(float(size), 3), artefact_index=index)
