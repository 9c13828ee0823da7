"""The noise of the input images: from the user's files, or measured on a sample of their pixels."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...faraday.band import Band
from ...faraday.noise.artefact import measure_artefact
from ...faraday.noise.correlation import measure_correlation, scatter_ratio, with_correlation
from ...faraday.noise.covariance import INDEPENDENT, ChannelCovariance
from ...faraday.noise.measure import MIN_SAMPLES, UnmeasurableNoise, measure_noise, rms_below_zero, rough_sigma
from ...faraday.noise.model import NoiseModel, Samples
from ...parset.options import Settings
from ..text import read_list
from .disk_array import Index
from .noise_map import NoiseMap
from .observation import Observation
from .stack import ALL

log = logging.getLogger(__name__)
_SAMPLE_VOXELS = 1_500_000  # about a second's work
_MAX_BLOCKS_A_SIDE = 32
_MIN_INDEPENDENT_BEAMS = 20  # for a channel's rms to about 15%
# A variance, a weight or another unit is further off than this; ways to measure an rms differ by far less.
_MAX_NOISE_MISMATCH = 4.0
_REPORTED_MISMATCH = 0.15  # a noise_file that is 20% off is reported, whatever the scatter of the measurement
_SOURCE_I_SIGMA = 3.0
_ARTEFACT_SAMPLES, _ARTEFACT_VOXELS = 4000, 600_000  # the first gives its variance to 2.5%; the second bounds the time
_CORRELATION_VOXELS = 100_000  # more than its measurement takes, to allow for blanks
_CHANNELS_TO_TELL = 32  # with fewer, a field of unrelated blends looks just like correlated noise


def sample_lines(observation: Observation) -> tuple[np.ndarray, np.ndarray, int]:
    """Rows and columns as (block, sample), -1 where a block ends early, and the size of a block."""
    shape, pixels = observation.grid.shape, _SAMPLE_VOXELS / len(observation.number)
    block = max(24, 8 * observation.beam_pixels, max(shape) / _MAX_BLOCKS_A_SIDE, (np.prod(shape) * 25 / pixels) ** 0.5)
    block = 2 * int(np.ceil(block / 2))
    counts = [-(-length // block) for length in shape]
    each = max(25, pixels / np.prod(counts))
    rows = min(int(each**0.5), block, shape[0])
    lines = []
    for length, count, wanted in zip(shape, counts, (rows, min(int(each / rows), block, shape[1])), strict=True):
        line = np.full((count, wanted), -1)
        for number, start in enumerate(range(0, length, block)):
            size = min(block, length - start)
            taken = min(size, wanted)
            line[number, :taken] = start + ((np.arange(taken) + 0.5) * size / taken).astype(int)
        lines.append(line)
    return lines[0], lines[1], block


def _samples(observation: Observation, noise_map: NoiseMap | None) -> Samples:
    rows, columns, block = sample_lines(observation)
    width, lag = observation.grid.shape[1], int(np.ceil(2 * observation.beam_pixels))

    def in_blocks(values: np.ndarray) -> np.ndarray:
        values = values.reshape(-1, *rows.shape, *columns.shape).swapaxes(2, 3)
        return values.reshape(len(values), len(rows), len(columns), -1)

    # The samples and their neighbours to either side are read at once, since most of the cost is in reaching the rows.
    flanked = (columns >= lag) & (columns + lag < width)
    ys, xs = rows.ravel(), np.ravel([columns, *(np.where(flanked, columns + step, -1) for step in (-lag, lag))])
    q, u = observation.read(ys, xs.clip(0))
    scale = noise_map.relative(observation.number, ys, xs.clip(0)) if noise_map else np.float32(1)
    if observation.edge_noise:
        scale = scale * observation.edge_noise.read(slice(1), ys, xs.clip(0))
    usable = (ys[:, None] >= 0) & (xs >= 0) & (scale > 0)
    found = (q + 1j * u) * (1 / np.where(usable, scale, np.float32(np.nan)))
    values, left, right = map(in_blocks, np.split(found, 3, -1))
    y, x = np.meshgrid(rows.ravel(), columns.ravel(), indexing="ij")
    return Samples(values, (left - 2 * values + right) * np.float32(6**-0.5), block, in_blocks(y)[0], in_blocks(x)[0])


def blank_channels(observation: Observation) -> np.ndarray:
    """A channel that looks blank in the middle row, and in a sample, is then read in full."""
    rows, columns, _ = sample_lines(observation)

    def blank(part: Observation, ys: Index, xs: Index) -> np.ndarray:
        q, u = part.read(ys, xs)
        valid = np.isfinite(q + u)
        return ~((valid & (q != 0)).any((1, 2)) & (valid & (u != 0)).any((1, 2)))

    middle = observation.grid.shape[0] // 2
    if (found := blank(observation, slice(middle, middle + 1), ALL)).any():
        found[found] = blank(observation.select(np.flatnonzero(found)), rows[rows >= 0], columns[columns >= 0])
    for channel in np.flatnonzero(found):
        found[channel] = blank(observation.select(np.array([channel])), ALL, ALL)[0]
    return found


def listed_noise(path: str, channels: int) -> np.ndarray:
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
    return replace(Band.of(observation.freq_hz, observation.stacks["Q"].width_hz, noise), covariance=covariance)


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)


def _as_read(observation: Observation, listed: np.ndarray) -> np.ndarray:
    """From the rms of the user's channels, in the unit of the Q file, to that of the channels that are read."""
    sigma = (listed[observation.number] * observation.noise_factor).astype(np.float32)
    return np.where(np.isfinite(sigma) & (sigma > 0), sigma, np.float32(np.nan))


def _spread(samples: Samples, count: int) -> np.ndarray:
    """The flat places of up to `count` samples, across the field."""
    return np.unique(np.linspace(0, samples.y.size - 1, count).astype(int))


def _lines(samples: Samples, some: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows that hold these samples and each one's place among them; and the same of the columns."""
    return [np.unique(at.ravel()[some].clip(0), return_inverse=True) for at in (samples.y, samples.x)]


def _sigma_at(noise: NoiseModel, samples: Samples, some: np.ndarray) -> np.ndarray:
    (ys, y), (xs, x) = _lines(samples, some)
    return noise.channel[:, None] * noise.relative(ys, xs)[:, y, x]


def _stated_noise(observation: Observation, sigma: np.ndarray, samples: Samples) -> NoiseModel:
    """The user's level, with the correlation that the data show."""
    band = with_correlation(band_of(observation), _flat(samples.values), sigma[:, None])
    return NoiseModel(sigma, np.zeros_like(sigma), covariance=band.covariance)


def _noise_from_file(observation: Observation, listed: np.ndarray, samples: Samples, settings: Settings) -> NoiseModel:
    noise = _stated_noise(observation, _as_read(observation, listed), samples)
    ratio = scatter_ratio(band_of(observation, 1.0, noise.covariance), _flat(samples.values), noise.channel[:, None])
    if abs(np.log(ratio)) > np.log1p(_REPORTED_MISMATCH):
        log.warning(
            "Warning: the noise of Q and U is %.3g times what noise_file = %s says, and so are the true errors. "
            "It must hold each channel's rms in the unit of the Q cube; leave it out to have it measured.",
            ratio,
            settings.noise_file,
        )
    return noise


def _measure(observation: Observation, samples: Samples, phi_max_radm2: float) -> NoiseModel:
    """Sources are told from noise by their Faraday spectra, so correlated channels need a second pass."""
    band, shape = band_of(observation), observation.grid.shape
    some = _spread(samples, _CORRELATION_VOXELS // len(band))

    def correlation_under(noise: NoiseModel) -> tuple[float, ...]:
        return measure_correlation(band, _flat(samples.values)[:, some], _sigma_at(noise, samples, some), True)

    try:
        noise = measure_noise(samples, band, shape, phi_max_radm2)
    except UnmeasurableNoise:
        # Their noise may have passed for sources. Emission that fills the field cancels in the differences.
        correlation = measure_correlation(band, _flat(samples.differences), rough_sigma(samples), level_known=False)
        if not correlation or len(band) < _CHANNELS_TO_TELL:
            raise
    else:
        if not (correlation := correlation_under(noise)):
            return noise
    noise = measure_noise(samples, band_of(observation, 1.0, ChannelCovariance(correlation)), shape, phi_max_radm2)
    return replace(noise, covariance=ChannelCovariance(correlation_under(noise) or correlation))


def _with_artefact(observation: Observation, noise: NoiseModel, samples: Samples) -> NoiseModel:
    """It is measured where Stokes I is dark too."""
    some, good = _spread(samples, min(_ARTEFACT_SAMPLES, _ARTEFACT_VOXELS // len(noise.channel))), noise.channel > 0
    sigma = _sigma_at(noise, samples, some)[good]
    band = band_of(observation.select(np.flatnonzero(good)), noise.channel[good], noise.covariance)
    dark = np.ones(len(some), bool)
    if "I" in observation.stacks:
        (ys, y), (xs, x) = _lines(samples, some)
        total = observation.stacks["I"].read(ys, xs)[good][:, y, x] / sigma
        snr = np.nanmean(total, 0) * len(band) ** 0.5
        # Stokes I has artefacts too, but those are as often negative.
        dark = ~(snr > _SOURCE_I_SIGMA * rms_below_zero(snr))
    values, differences = (_flat(part)[good][:, some] for part in (samples.values, samples.differences))
    covariance = measure_artefact(band, values, differences, sigma, dark)
    if not covariance.artefact:
        return noise
    # The measured rms may hold some of the artefact, which steps between channels do not.
    own = scatter_ratio(replace(band, covariance=covariance), values, sigma)
    channel = noise.channel * np.float32(min(own, 1))
    covariance = measure_artefact(band, values, differences, sigma * min(own, 1), dark)
    return replace(noise, channel=channel, covariance=covariance)


def _measured_noise(observation: Observation, samples: Samples, settings: Settings) -> NoiseModel:
    shape, seen = observation.grid.shape, np.isfinite(samples.values).any(0)
    beams = (
        seen.sum()
        / (samples.x + samples.y >= 0).sum()
        * np.prod(np.maximum(1, np.array(shape) / observation.beam_pixels))
    )
    try:
        if seen.sum() < MIN_SAMPLES or beams < _MIN_INDEPENDENT_BEAMS:
            raise UnmeasurableNoise("the images have too few valid pixels")
        return _measure(observation, samples, settings.phi_max or 0)
    except UnmeasurableNoise as cause:
        raise InputError(
            f"The noise cannot be measured: {cause}. Give noise_file, with the Q/U rms of each channel, one a line."
        ) from None


def _noise_from_cube(observation: Observation, noise_map: NoiseMap, samples: Samples, settings: Settings) -> NoiseModel:
    """The cube's own values, unless the noise can be measured and is far from them."""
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
    return _stated_noise(observation, sigma, samples)


def find_noise(
    observation: Observation, listed: np.ndarray | None, noise_map: NoiseMap | None, settings: Settings
) -> NoiseModel:
    """Each channel's level from `listed`, else from a noise cube, else measured; and its pattern, without a map."""
    samples = _samples(observation, noise_map)
    if listed is None and noise_map and noise_map.is_cube:
        return _noise_from_cube(observation, noise_map, samples, settings)
    if listed is None:
        return _with_artefact(observation, _measured_noise(observation, samples, settings), samples)
    return _noise_from_file(observation, listed, samples, settings)
