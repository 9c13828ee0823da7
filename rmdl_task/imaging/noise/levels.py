"""Measuring the noise of each channel and across the field, from sample pixels in blocks.

Sources are recognised by their Faraday spectra, not by their brightness or size, so the estimate holds for noise
that is correlated within a beam. Where emission fills a block, each sample's own component or all the depths that
hold emission are projected out. If that is not enough, pixels two beams apart are first differenced.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage

from ...faraday.band import Band
from ...faraday.fft_search import depth_search
from ...faraday.noise.median import median_variance
from ...faraday.noise.source_test import holds_source
from ...faraday.response import Response
from ...faraday.spectra import Spectra
from ..coarse_grid import CoarseGrid
from .emission import EmissionRemover, significant_contrast
from .model import NoiseModel
from .pattern import fit_pattern, has_jumps
from .samples import MIN_SAMPLES, Samples, blanks_allowed

# A more elaborate estimate is used only if its variance is lower by this share. With more channels than these the
# estimates scatter less, and the share falls as the root of their number.
_EMISSION_EXCESS, _EXCESS_CHANNELS = 0.12, 24
# The voxels of a block whose power is summed, enough to show emission that would raise the rms by 3%; and the fewest
# samples.
_SUMMED_VOXELS, _LEAST_SUMMED = 768, 16
# Channels that are correlated by 0.5 raise the noise at some depths by this factor, as faint and thick emission does.
_CORRELATED_CONTRAST = 2.0
# A field is filled if emission fills this share of its blocks; the smooth pattern passes over fewer.
_FILLED_SHARE = 0.25
_MOST_ROUNDS = 6
FULL_OF_EMISSION = "polarised emission fills the field, at most of the Faraday depths that the channels can tell apart"
_MAX_SEARCH_RESOLUTIONS = 150  # bounds the time; the median resists the few sources beyond
_PATCH_VARIANCE, _MIN_PATCH_SAMPLES = 6.0, 20  # 7 sigma for so few samples


class UnmeasurableNoise(Exception):
    """Raised where the data cannot give their noise. Its text follows "The noise cannot be measured: "."""


def _block_variance(power: np.ndarray, min_count: float | np.ndarray = MIN_SAMPLES) -> np.ndarray:
    """The variance (block row, block column), from the power of all channels and samples in each block."""
    return median_variance(np.moveaxis(power, 0, -2).reshape(*power.shape[1:-1], -1), min_count=min_count)


def _enough(values: np.ndarray) -> np.ndarray:
    """The voxels that each block's estimate needs. Where most samples hold a source, the rest hold faint ones."""
    return np.maximum(MIN_SAMPLES, 0.6 * np.isfinite(values).sum((0, -1)))


class SourceRemover:
    """Takes sources out of samples (channel, ..., sample) of Q + iU, and gives the power of the noise that is left.

    Each method takes the channels' rms as `sigma` (channel).
    """

    def __init__(self, band: Band, phi_max_radm2: float, correlation_known: bool = False) -> None:
        self._margin = 1.0 if correlation_known else _CORRELATED_CONTRAST
        self.response = Response.of(band, torch.device("cpu"))
        limit = min(max(phi_max_radm2, band.default_phi_max_radm2) / band.resolution_radm2, _MAX_SEARCH_RESOLUTIONS)
        self.search = depth_search(band, self.response, limit)

    @cached_property
    def _emission(self) -> EmissionRemover:
        return EmissionRemover(self.response, self.search.max_depth)

    def _contrast(self, values: np.ndarray, most_independent: float) -> np.ndarray:
        """The summed power (block) from which a depth holds emission, for values (channel, block, sample)."""
        independent = np.minimum(np.isfinite(values).any(0).sum(-1), most_independent)
        return significant_contrast(independent, 4 * self.search.max_depth)

    def _whiten(self, values: np.ndarray, sigma: np.ndarray) -> Spectra:
        flat = values.reshape(len(values), -1)
        return Spectra.whiten(
            self.response, torch.tensor(flat.real), torch.tensor(flat.imag), torch.tensor(sigma)[:, None]
        )

    def masked(self, values: np.ndarray, sigma: np.ndarray) -> np.ndarray:
        """Returns |Q + iU|^2, with NaN for the samples that hold a source."""
        spectra = self._whiten(values, sigma)
        detected = holds_source(self.search, spectra)[0].numpy().reshape(values.shape[1:])
        return np.where(detected, np.float32(np.nan), values.real**2 + values.imag**2)

    def shares_a_depth(self, values: np.ndarray, sigma: np.ndarray, most_independent: float) -> np.ndarray:
        """Returns a mask (block) of where the samples (channel, block, sample) together exceed noise at one depth."""
        count = max(_LEAST_SUMMED, _SUMMED_VOXELS // len(values))
        values = values[..., np.unique(np.linspace(0, values.shape[-1] - 1, count).astype(int))]
        spectra, blocks = self._whiten(values, sigma), values.shape[1]
        power = self.search.snr_squared(spectra.data, spectra.weight).view(blocks, values.shape[2], -1).sum(1).amax(1)
        level = (spectra.data.square().sum((0, 1)) / spectra.channels.clamp_min(1)).view(blocks, -1).sum(1)
        return (power / level).numpy() > self._contrast(values, most_independent)

    def beside_emission(self, values: np.ndarray, sigma: np.ndarray, most_independent: float) -> np.ndarray:
        """Returns the power (channel, block, sample) at the depths where each block holds no emission."""
        blocks = zip(values.swapaxes(0, 1), self._margin * self._contrast(values, most_independent), strict=True)
        return np.stack([self._emission.noise_power(block, sigma, contrast) for block, contrast in blocks], 1)

    def projected(self, values: np.ndarray, sigma: np.ndarray) -> np.ndarray:
        """Returns the power after removing each sample's own component, or else its block's strongest."""
        spectra = self._whiten(values, sigma)
        detected, own_depth = holds_source(self.search, spectra)
        samples_per_block = values.shape[-1]
        blocks = zip(
            spectra.data.split(samples_per_block, -1), spectra.weight.split(samples_per_block, -1), strict=True
        )
        # A depth chosen from the whole block does not chase one sample's noise.
        common = torch.stack([self.search.snr_squared(*block).sqrt_().sum(0).argmax() for block in blocks])
        depth = torch.where(detected, own_depth, self.search.depths[common].repeat_interleave(samples_per_block))
        shape = self.response.template(depth, spectra.weight)

        channel_share = shape.square().sum(0)
        channel_share = channel_share / channel_share.sum(0)
        offset = self.response.offset - (channel_share * self.response.offset).sum(0)
        offset = offset / (channel_share * offset.square()).sum(0).sqrt()
        template = torch.complex(*shape) / shape.square().sum((0, 1)).sqrt()
        residual = torch.complex(*spectra.data)
        for direction in (template, template * offset):
            residual = residual - direction * (direction.conj() * residual).sum(0)
        rest = torch.stack([residual.real, residual.imag]).nan_to_num(0.0)
        leverage = channel_share * (1 + offset.square()) * self.response.depth_variance(depth)
        power = rest.square().sum(0) / (1 - leverage).clamp_min(0.05)
        power[(spectra.weight == 0) | holds_source(self.search, replace(spectra, data=rest), removed=2)[0]] = torch.nan
        return (power.numpy() * sigma[:, None] ** 2).reshape(values.shape)


def _channel_sigma(power: np.ndarray, block_variance: np.ndarray) -> np.ndarray:
    """The rms (channel), once each block's variance is divided out."""
    return np.sqrt(median_variance((power / block_variance[..., None]).reshape(len(power), -1), min_count=MIN_SAMPLES))


def _under_emission(
    samples: Samples, filled: np.ndarray, masked: np.ndarray, remover: SourceRemover, sigma: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The power and variance of each `filled` block, by the simplest estimate that emission has not inflated."""
    values, differences = samples.values[:, filled], samples.differences[:, filled]
    power = np.stack(
        [
            masked,
            remover.projected(values, sigma),
            remover.projected(differences, sigma),
            remover.beside_emission(values, sigma, samples.beams_a_block),
            remover.beside_emission(differences, sigma, samples.beams_a_block),
        ]
    )
    variance = np.stack([_block_variance(part / sigma[:, None, None] ** 2, _enough(values)) for part in power])
    excess = 1 + _EMISSION_EXCESS * min(1, _EXCESS_CHANNELS / len(sigma)) ** 0.5
    chosen, block = (variance <= excess * np.fmin.reduce(variance)).argmax(0), np.arange(filled.sum())
    best, variance = power[chosen, :, block].swapaxes(0, 1), variance[chosen, block]
    # Differences remove stripes and offsets along with the emission, but in one channel alone those are interference.
    plain = np.where(np.isfinite(power[3]), power[3], power[1])
    ratio = _channel_sigma(plain, variance) / _channel_sigma(best, variance)
    striped = ratio > 1.5 * np.nanmedian(ratio)
    best[striped] = plain[striped]
    return best, variance


def _noise_power(samples: Samples, remover: SourceRemover, sigma: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Returns each voxel's noise power; each block's variance over sigma^2; and whether emission fills the field."""
    power = remover.masked(samples.values, sigma)
    variance = _block_variance(power / sigma[:, None, None, None] ** 2, _enough(samples.values))
    without_sources = np.where(np.isnan(power), power, samples.values).reshape(len(power), variance.size, -1)
    filled = remover.shares_a_depth(without_sources, sigma, samples.beams_a_block).reshape(variance.shape)
    filled |= np.isnan(variance) & np.isfinite(samples.values).any((0, 3))
    if filled.any():
        power[:, filled], variance[filled] = _under_emission(samples, filled, power[:, filled], remover, sigma)
    return power, variance, bool(filled.sum() > _FILLED_SHARE * np.isfinite(variance).sum())


def rough_sigma(samples: Samples) -> np.ndarray:
    """Estimates the rms (channel, sample) of each channel in each block, without removing any emission."""
    with blanks_allowed():
        power = samples.values.real**2 + samples.values.imag**2
        variance = _block_variance(power)
        sigma = _channel_sigma(power, variance)[:, None, None, None] * np.sqrt(variance)[..., None]
    return np.broadcast_to(sigma, power.shape).reshape(len(power), -1)


def _channel_noise(samples: Samples, remover: SourceRemover) -> tuple[np.ndarray, np.ndarray, bool]:
    """Returns each channel's sigma; each sample's noise power over sigma^2; and whether emission fills the field."""
    power = samples.values.real**2 + samples.values.imag**2
    sigma = _channel_sigma(power, np.ones(power.shape[1:3], np.float32))
    for _ in range(_MOST_ROUNDS):
        power, variance, is_filled = _noise_power(samples, remover, sigma)
        if np.isfinite(variance).sum() < max(1, 0.25 * np.isfinite(samples.values).any((0, 3)).sum()):
            raise UnmeasurableNoise(FULL_OF_EMISSION)
        variance /= np.nanmedian(variance)
        before, sigma = sigma, _channel_sigma(power, variance)
        if np.nanstd(np.log(sigma / before)) < 0.03:
            break
    power = np.where(np.isfinite(variance)[..., None], power / sigma[:, None, None, None] ** 2, np.float32(np.nan))
    return sigma, power, is_filled


def _patchy_channels(power: np.ndarray) -> np.ndarray:
    """A mask of the channels whose noise differs unusually between blocks, as with local interference."""
    excess = median_variance(power, min_count=_MIN_PATCH_SAMPLES) / _block_variance(power)
    patchy = (np.abs(np.log(excess)) > np.log(_PATCH_VARIANCE)).any((1, 2))
    return patchy & (patchy.mean() < 0.5)


def measure_levels(
    samples: Samples, band: Band, shape: tuple[int, int], phi_max_radm2: float, correlation_known: bool = False
) -> NoiseModel:
    """Measures the rms of Q and U by channel and position, in the unit of the samples, for the band's covariance.

    `shape` is the image's (y, x), and sources are sought out to `phi_max_radm2`. Unless the correlation between
    channels is known, only emission that it could not imitate is removed. Raises `UnmeasurableNoise`.
    """
    with blanks_allowed():
        sigma, power, is_filled = _channel_noise(samples, SourceRemover(band, phi_max_radm2, correlation_known))
        patchy = _patchy_channels(power)
        uniform = np.isfinite(sigma) & ~patchy
        freq_term = (band.freq_hz / band.freq_hz.mean()) ** 2
        freq_term = (freq_term - np.median(freq_term[uniform])).astype(np.float32)
        low, high = uniform & (freq_term < 0), uniform & (freq_term > 0)
        contrast = 0.5 * np.log(_block_variance(power[high]) / _block_variance(power[low]))
        tilts = contrast / (np.median(freq_term[high]) - np.median(freq_term[low]))
        # The tilt is kept only if the blocks differ in it by more than their errors.
        tilt, scatter = fit_pattern(tilts, samples, shape)
        tilt *= np.isfinite(tilts).sum() >= 9 and np.nanstd(tilts) > 1.5 * scatter + 0.02

        step = samples.block_pixels // 2
        tilt_there = ndimage.map_coordinates(tilt, [samples.y / step, samples.x / step], order=1, mode="nearest")
        power /= np.exp(2 * tilt_there.astype(np.float32) * freq_term[:, None, None, None])
        correction = _channel_sigma(power, _block_variance(power[uniform]))
        power /= correction[:, None, None, None] ** 2
        variance = _block_variance(power[uniform])
        level, scatter = fit_pattern(0.5 * np.log(variance), samples, shape)
        jumps = has_jumps(0.5 * np.log(variance), scatter)
        # Interference may reach into a neighbouring block without raising its median.
        patches = np.nan_to_num(np.sqrt(median_variance(power, min_count=_MIN_PATCH_SAMPLES) / variance), nan=1)
        patches = np.where(patchy[:, None, None], ndimage.maximum_filter(patches, (1, 3, 3)), np.float32(1))
    grid = CoarseGrid(np.stack([level, tilt]).astype(np.float32), step)
    return NoiseModel(
        sigma * correction, freq_term, grid, patches if patchy.any() else None, band.covariance, jumps, is_filled
    )
