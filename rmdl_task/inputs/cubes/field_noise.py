"""Where the noise of the input images comes from: the user's files, or the sample pixels that are read here."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...faraday.band import Band
from ...faraday.noise.covariance import INDEPENDENT, ChannelCovariance
from ...imaging.coarse_grid import CoarseGrid
from ...imaging.noise.field import artefact_samples, measure_noise, stated_noise, true_over_stated, with_artefact
from ...imaging.noise.levels import UnmeasurableNoise
from ...imaging.noise.model import NoiseModel
from ...imaging.noise.samples import SampleGrid, Samples, blanks_allowed
from ...imaging.noise.seams import MOST_CHANNELS, seam_correction, spectrum_levels
from ...parset.options import Settings
from ..text import read_list
from .disk_array import Index
from .noise_map import NoiseMap
from .observation import Observation
from .stack import ALL

log = logging.getLogger(__name__)
# A variance, a weight or another unit is further off than this; ways to measure an rms differ by far less.
_MAX_NOISE_MISMATCH = 4.0
# A pattern that varies by less than the first factor is flat. Two ways to measure one differ by less than the second.
_LEAST_RISE, _MAX_SHAPE_MISMATCH, _SHAPE_SAMPLES = 1.1, 1.5, 1000
_STRIP_VOXELS = 2**18  # whose fit takes about 30 MB
_REPORTED_MISMATCH = 0.15  # a noise_file that is 20% off is reported, whatever the scatter of the measurement


def sample_grid(observation: Observation) -> SampleGrid:
    """Returns the rows and columns on which the noise of these cubes is sampled."""
    return SampleGrid.of(observation.grid.shape, len(observation.number), observation.beam_pixels)


def read_samples(observation: Observation, noise_map: NoiseMap | None) -> Samples:
    """Reads Q and U at the `sample_grid`, divided by any pattern of the noise that is known beforehand."""
    grid = sample_grid(observation)
    ys, xs = grid.to_read
    q, u = observation.read(ys, xs)
    relative = noise_map.relative(observation.number, ys, xs) if noise_map else np.ones(1, np.float32)
    if observation.edge_noise:
        relative = relative * observation.edge_noise.read(slice(1), ys, xs)
    return grid.samples(q, u, relative)


def _read_stokes_i(observation: Observation, y: np.ndarray, x: np.ndarray) -> np.ndarray | None:
    """Stokes I (channel, pixel) at these pixels, if there is a cube of it."""
    if "I" not in observation.stacks:
        return None
    (ys, row), (xs, column) = (np.unique(at, return_inverse=True) for at in (y, x))
    return observation.stacks["I"].read(ys, xs)[:, row, column]


def blank_channels(observation: Observation) -> np.ndarray:
    """Returns a mask (channel) of those in which Q or U is blank or zero everywhere.

    A channel is read in full only if it looks blank in the middle row, and then in a sample.
    """
    grid = sample_grid(observation)
    rows, columns = grid.rows, grid.columns

    def blank(part: Observation, ys: Index, xs: Index) -> np.ndarray:
        q, u = part.read(ys, xs)
        valid = np.isfinite(q + u)
        return ~((valid & (q != 0)).any((1, 2)) & (valid & (u != 0)).any((1, 2)))

    middle = observation.grid.shape[0] // 2
    if (is_blank := blank(observation, slice(middle, middle + 1), ALL)).any():
        is_blank[is_blank] = blank(observation.select(np.flatnonzero(is_blank)), rows[rows >= 0], columns[columns >= 0])
    for channel in np.flatnonzero(is_blank):
        is_blank[channel] = blank(observation.select(np.array([channel])), ALL, ALL)[0]
    return is_blank


def listed_noise(path: str, channels: int) -> np.ndarray:
    """Reads the rms (channel) from a `noise_file`. Raises `InputError` unless it has one for each of the `channels`."""
    listed = read_list(Path(path), "noise_file")
    if len(listed) != channels:
        raise InputError(
            f"noise_file = {path} has {len(listed)} values, but the cubes have {channels} channels. List every channel."
        )
    if (listed < 0).any():
        raise InputError(
            f"noise_file = {path} holds the negative value {listed[listed < 0][0]:g}. "
            "Give an rms, or nan to drop a channel."
        )
    return listed


def band_of(
    observation: Observation, noise: np.ndarray | float = 1.0, covariance: ChannelCovariance = INDEPENDENT
) -> Band:
    """Builds the band of these cubes, with the rms `noise` (channel) and this covariance between channels."""
    return replace(
        Band.of(observation.freq_hz, observation.stacks["Q"].width_hz, noise),
        covariance=covariance,
        receiver=observation.receiver,
    )


def _as_read(observation: Observation, listed: np.ndarray) -> np.ndarray:
    """Converts the rms of the user's channels, in the unit of the Q file, to that of the channels as they are read."""
    sigma = (listed[observation.number] * observation.noise_factor).astype(np.float32)
    return np.where(np.isfinite(sigma) & (sigma > 0), sigma, np.float32(np.nan))


def _noise_from_file(observation: Observation, listed: np.ndarray, samples: Samples, settings: Settings) -> NoiseModel:
    noise = stated_noise(samples, band_of(observation), _as_read(observation, listed))
    ratio = true_over_stated(samples, band_of(observation), noise)
    if abs(np.log(ratio)) > np.log1p(_REPORTED_MISMATCH):
        log.warning(
            "Warning: the noise of Q and U is %.3g times what noise_file = %s says, and so are the true errors. "
            "It must hold each channel's rms in the unit of the Q cube; leave it out to have it measured.",
            ratio,
            settings.noise_file,
        )
    return noise


def _measured_noise(observation: Observation, samples: Samples, settings: Settings) -> NoiseModel:
    band, shape = band_of(observation), observation.grid.shape
    try:
        return measure_noise(samples, band, shape, observation.beam_pixels, settings.phi_max or 0)
    except UnmeasurableNoise as cause:
        raise InputError(
            f"The noise cannot be measured: {cause}. Give noise_file, with the Q/U rms of each channel, one a line."
        ) from None


def _with_seams(observation: Observation, noise: NoiseModel, settings: Settings) -> NoiseModel:
    """Reads one pixel a beam, in some of the channels, to follow the noise where it jumps."""
    assert noise.shape is not None
    good = np.flatnonzero(noise.channel > 0)
    channels = good[np.unique(np.linspace(0, len(good) - 1, MOST_CHANNELS).round().astype(int))]
    part, model, step = observation.select(channels), noise.select(channels), round(max(2, observation.beam_pixels))
    ys, xs = (CoarseGrid.nodes(length, step).clip(0, length - 1) for length in observation.grid.shape)

    def strips() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for rows in np.array_split(ys, min(len(ys), 1 + len(ys) * len(xs) * len(channels) // _STRIP_VOXELS)):
            q, u = part.read(rows, xs)
            edges = part.edge_noise.read(slice(1), rows, xs) if part.edge_noise else np.float32(1)
            yield q + np.complex64(1j) * u, model.channel[:, None, None] * model.relative(rows, xs) * edges

    levels = spectrum_levels(strips(), band_of(part), settings.phi_max or 0)
    return replace(noise, seams=seam_correction(levels, noise.shape.at(ys, xs)[0], step))


def _noise_from_cube(observation: Observation, noise_map: NoiseMap, samples: Samples, settings: Settings) -> NoiseModel:
    """Takes the noise cube's own values. Raises `InputError` if the measured noise is far from them."""
    sigma = _as_read(observation, noise_map.median)
    try:
        ratio = np.nanmedian(_measured_noise(observation, samples, settings).channel / sigma)
    except InputError:
        ratio = 1.0
    if ratio > _MAX_NOISE_MISMATCH or ratio < 1 / _MAX_NOISE_MISMATCH:
        raise InputError(
            f"The noise of Q and U is {ratio:.3g} times what noise_map = {settings.noise_map} says. "
            "It must hold the rms, not a variance or a weight, in the unit of its BUNIT or else of the Q cube."
        )
    return stated_noise(samples, band_of(observation), sigma)


def _rises(measured: np.ndarray, stated: np.ndarray, order: np.ndarray) -> tuple[float, float]:
    """How much each (sample) rises, from the quarter of the samples where `order` is lowest to the highest."""
    low, _, _, high = np.array_split(np.argsort(order), 4)
    return np.median(measured[high]) / np.median(measured[low]), np.median(stated[high]) / np.median(stated[low])


def _check_shape_of_map(observation: Observation, noise_map: NoiseMap, settings: Settings) -> None:
    """Refuses an image that varies otherwise than the noise does, as one of weights, variances or a primary beam."""
    try:
        measured = _measured_noise(observation, samples := read_samples(observation, None), settings)
    except InputError:
        return
    y, x = samples.pixels(np.flatnonzero(np.isfinite(samples.spectra).any(0))[:: 1 + samples.y.size // _SHAPE_SAMPLES])
    with blanks_allowed():
        measured_shape = np.nanmedian(measured.sigma_at(y, x) / measured.channel[:, None], 0)
        stated = noise_map.relative_at(observation.number, y, x)[0]
        valid = np.isfinite(measured_shape + stated)
        rises = [
            _rises(measured_shape[valid], stated[valid], order) for order in (measured_shape[valid], stated[valid])
        ]
    rise, stated_rise = max(rises, key=lambda pair: abs(np.log(pair[0] / pair[1])))
    # With a noise_file the user overrules the data, unless those show another pattern of their own.
    overruled = settings.noise_file and np.abs(np.log([rise, stated_rise])).min() < np.log(_LEAST_RISE)
    if not overruled and abs(np.log(rise / stated_rise)) > np.log(_MAX_SHAPE_MISMATCH):
        raise InputError(
            f"The noise of Q and U changes by a factor of {rise:.3g} from one quarter of the field to another, but "
            f"noise_map = {settings.noise_map} by {stated_rise:.3g}. It must hold the rms, not a weight, a variance "
            "or a primary beam. Leave it out to have the noise measured."
        )


def find_noise(
    observation: Observation,
    samples: Samples,
    listed: np.ndarray | None,
    noise_map: NoiseMap | None,
    settings: Settings,
) -> NoiseModel:
    """Builds the noise model. Each channel's level is from `listed`, else from a noise cube, else measured.

    The pattern over the field is measured too, unless a map gives it or the levels are stated.
    """
    if listed is None and noise_map and noise_map.is_cube:
        return _noise_from_cube(observation, noise_map, samples, settings)
    if noise_map and not noise_map.is_cube:
        _check_shape_of_map(observation, noise_map, settings)
    if listed is not None:
        return _noise_from_file(observation, listed, samples, settings)
    noise = _measured_noise(observation, samples, settings)
    if noise.has_jumps and not noise_map:
        noise = _with_seams(observation, noise, settings)
    stokes_i = _read_stokes_i(observation, *samples.pixels(artefact_samples(samples)))
    return with_artefact(noise, samples, band_of(observation), stokes_i)
