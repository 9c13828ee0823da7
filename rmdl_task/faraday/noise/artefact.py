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

_INDICES = (0.0, -0.7, -1.5, -2.5, -4.0)  # sidelobes steepen as the primary beam shrinks
_SOURCE_RATE = 0.01  # of empty samples that are left out as sources
_LEAST_SAMPLES, _LEAST_EMPTY_SHARE = 200, 0.25  # the first gives its variance to 10%
_LEAST_EXCESS, _SIGNIFICANCE = 0.1, 5.0  # in variance; a tenth raises false detections by under half
# Emission on larger scales than the beam is brighter in the pixels than in their differences, and an artefact is not.
_MOST_LARGE_SCALE = 2.0
# Emission's RMs scatter about 0 by more than these resolutions, and an artefact's not at all. Noise gives so many sigma
# in 1 of 700 fields.
_MOST_DEPTH_RMS, _TURNING_SIGMA = 0.06, 3.0
_OFF_ZERO = 0.25  # resolutions; an excess that peaks further from RM 0 is real


def _scatters_in_depth(spectra: Spectra, index: float) -> bool:
    """Whether the signal near RM 0 turns across the band, more than it changes in size, which noise does as much."""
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
    band: Band, values: np.ndarray, differences: np.ndarray, sigma: np.ndarray, dark: np.ndarray
) -> ChannelCovariance:
    """The band's covariance with the artefact of these samples; with none if there is too little empty sky.

    Args:
        values: Q + iU, (channel, sample).
        differences: Their second differences with the pixels two beams to either side, scaled to the same noise.
        sigma: Their rms.
        dark: (sample): where Stokes I shows no source.
    """
    instrument = Instrument(band, band.default_phi_max_radm2, torch.device("cpu"))
    response, none = instrument.response, band.covariance
    usable = np.isfinite(values + differences + sigma).sum(0) > len(band) / 2

    def whitened(samples: np.ndarray) -> Spectra:
        parts = (samples.real, samples.imag, sigma)
        return Spectra.whiten(response, *(torch.tensor(part[:, usable & dark], dtype=torch.float32) for part in parts))

    def variance_at_zero(spectra: Spectra, index: float) -> float:
        return float(median_variance(at_zero(spectra, index)))

    def at_zero(spectra: Spectra, index: float) -> Tensor:
        shape = spectra.weight * (index * response.log_freq).exp()
        power = (spectra.data * shape).sum(1).square().sum(0) / shape.square().sum(0)
        return power / response.variance_at_zero

    least = max(_LEAST_SAMPLES, _LEAST_EMPTY_SHARE * usable.sum())
    if (usable & dark).sum() < least:
        return none
    pixels, steps = whitened(values), whitened(differences)
    index = max(_INDICES, key=lambda index: variance_at_zero(steps, index))
    variance = variance_at_zero(steps, index)
    if variance < 1 + max(_LEAST_EXCESS, _SIGNIFICANCE * 1.5 / len(steps) ** 0.5):
        return none

    # Sources are what stands out from noise that has such an artefact.
    shape = (variance * response.variance_at_zero) ** 0.5 * (index * response.log_freq).exp()
    limit = band.false_alarm_snr(instrument.phi_max_radm2, _SOURCE_RATE)
    empty = at_zero(pixels, index) < -2 * math.log(_SOURCE_RATE) * _MOST_LARGE_SCALE * variance
    for spectra in (pixels, steps):
        allowed = spectra.with_columns(response.instrumental(spectra.weight * shape)[None])
        empty &= instrument.peak(allowed, allowed.data).snr < limit
    if empty.sum() < least:
        return none
    pixels, steps = (spectra.take(empty.nonzero()[:, 0]) for spectra in (pixels, steps))
    variance = variance_at_zero(steps, index)
    by_depth = instrument.search.snr_squared(steps.data, steps.weight).mean(0)
    real = instrument.search.depths[by_depth.argmax()].abs() > _OFF_ZERO + instrument.search.step / 2
    large_scale = variance_at_zero(pixels, index) - 1 > _MOST_LARGE_SCALE * (variance - 1) + 2 * _LEAST_EXCESS
    if real or large_scale or variance < 1 + _LEAST_EXCESS or _scatters_in_depth(pixels, index):
        return none
    colour = band.inverse_variance @ (2 * index * response.log_freq[:, 0]).exp().numpy()
    size = ((variance - 1) * float(response.variance_at_zero) / colour) ** 0.5
    return replace(none, artefact=round(float(size), 3), artefact_index=index)
