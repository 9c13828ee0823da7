"""The noise of the input images: from the user's files, or measured on a sample of their pixels."""

import logging
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...faraday.band import Band
from ...faraday.noise.measure import MIN_SAMPLES, UnmeasurableNoise, measure_noise
from ...faraday.noise.model import NoiseModel, Samples
from ...parset.options import Settings
from ..text import read_list
from .disk_array import Index
from .noise_map import NoiseMap
from .observation import ALL, Observation

log = logging.getLogger(__name__)
_SAMPLE_VOXELS = 1_500_000
_MAX_BLOCKS_A_SIDE = 32
_MIN_INDEPENDENT_BEAMS = 20
# A variance, a weight or another unit is further off than this; ways to measure an rms differ by far less.
_MAX_NOISE_MISMATCH = 4.0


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

    def read(columns: np.ndarray) -> np.ndarray:
        q, u = observation.read(rows.ravel(), columns.ravel().clip(0))
        scale = (
            noise_map.relative(observation.number, rows.ravel(), columns.ravel().clip(0))
            if noise_map
            else np.float32(1)
        )
        usable = (rows.ravel()[:, None] >= 0) & (columns.ravel() >= 0) & (scale > 0)
        return in_blocks((q + 1j * u) * (1 / np.where(usable, scale, np.float32(np.nan))))

    flanked = (columns >= lag) & (columns + lag < width)
    values, left, right = read(columns), *(read(np.where(flanked, columns + step, -1)) for step in (-lag, lag))
    y, x = np.meshgrid(rows.ravel(), columns.ravel(), indexing="ij")
    return Samples(values, (left - 2 * values + right) * np.float32(6**-0.5), block, in_blocks(y)[0], in_blocks(x)[0])


def blank_channels(observation: Observation) -> np.ndarray:
    """A channel that looks blank in a sample is then read in full."""
    rows, columns, _ = sample_lines(observation)

    def blank(part: Observation, ys: Index, xs: Index) -> np.ndarray:
        q, u = part.read(ys, xs)
        valid = np.isfinite(q + u)
        return ~((valid & (q != 0)).any((1, 2)) & (valid & (u != 0)).any((1, 2)))

    found = blank(observation, rows[rows >= 0], columns[columns >= 0])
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


def band_of(observation: Observation, noise: np.ndarray | float = 1.0) -> Band:
    return Band.of(observation.freq_hz, observation.stacks["Q"].width_hz, noise)


def _as_read(observation: Observation, listed: np.ndarray) -> np.ndarray:
    """From the rms of the user's channels, in the unit of the Q file, to that of the channels that are read."""
    sigma = (listed[observation.number] * observation.noise_factor).astype(np.float32)
    return np.where(np.isfinite(sigma) & (sigma > 0), sigma, np.float32(np.nan))


def _noise_from_file(observation: Observation, listed: np.ndarray, samples: Samples, path: str | None) -> NoiseModel:
    sigma = _as_read(observation, listed)
    ratio = np.abs(samples.values.reshape(len(sigma), -1)) / sigma[:, None]
    if np.isfinite(ratio).sum() > 1000 and (typical := np.nanmedian(ratio) / 1.177) < 0.1:
        log.warning(
            "Warning: Q and U scatter %.3g times less than noise_file = %s says. It must be in the unit of the Q cube.",
            1 / typical,
            path,
        )
    return NoiseModel(sigma, np.zeros_like(sigma))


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
        return measure_noise(samples, band_of(observation), shape, settings.phi_max or 0)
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
    return NoiseModel(sigma, np.zeros_like(sigma))


def find_noise(
    observation: Observation, listed: np.ndarray | None, noise_map: NoiseMap | None, settings: Settings
) -> NoiseModel:
    """Each channel's level from `listed`, else from a noise cube, else measured; and its pattern, without a map."""
    samples = _samples(observation, noise_map)
    if listed is None and noise_map and noise_map.is_cube:
        return _noise_from_cube(observation, noise_map, samples, settings)
    if listed is None:
        return _measured_noise(observation, samples, settings)
    return _noise_from_file(observation, listed, samples, settings.noise_file)
