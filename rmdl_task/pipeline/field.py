"""The input images, opened, checked and measured: everything that reading a tile needs."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..faraday.band import Band
from ..faraday.coarse_grid import CoarseGrid
from ..faraday.noise import MIN_SAMPLES, NoiseModel, Samples, UnmeasurableNoise, measure_noise, total_intensity_excess
from ..io import galactic
from ..io.disk_array import Index
from ..io.image import Planes, scratch_file
from ..io.maps import open_map
from ..io.observation import ALL, Observation, choose_beam, needs_smoothing, open_observation, smooth_to_common_beam
from ..io.sky import SkyGrid
from ..io.text import read_list
from ..parset.options import Settings
from .folder import check_disk_space
from .pixels import Pixels

log = logging.getLogger(__name__)
_SAMPLE_VOXELS = 1_500_000
_MAX_BLOCKS_A_SIDE = 32
_MIN_INDEPENDENT_BEAMS = 20


@dataclass(frozen=True, eq=False)
class Field:
    """Pixel positions are those of the input images; `box` is the part that the products cover."""

    observation: Observation
    band: Band
    noise: NoiseModel
    box: tuple[slice, slice]
    noise_map: tuple[Planes, float] | None = None  # with its median
    total_excess: np.ndarray | None = None  # the noise of Stokes I over that of Q and U
    mask: Planes | None = None
    foreground: float | tuple[Path, int] | None = None  # or a coarse grid over the box, with its step
    foreground_origin: str = ""

    @property
    def grid(self) -> SkyGrid:
        return self.observation.grid.cut(*self.box)

    def sigma(self, ys: Index, xs: Index) -> np.ndarray:
        rows, columns = (np.arange(length)[part] for length, part in zip(self.observation.grid.shape, (ys, xs), strict=True))
        relative = self.noise.relative(rows, columns)
        if self.noise_map:
            relative = self.noise_map[0].read(slice(1), ys, xs) / np.float32(self.noise_map[1])
            relative[~(relative > 0)] = np.nan
        return self.noise.channel[:, None, None] * relative

    def read(self, ys: slice, xs: slice) -> Pixels:
        """Rows and columns are counted within the box here."""
        rows, columns = (np.arange(part.start, part.stop, part.step) for part in (ys, xs))
        ys, xs = (slice(part.start + edge.start, part.stop + edge.start, part.step) for part, edge in zip((ys, xs), self.box, strict=True))
        q, u = self.observation.read(ys, xs)
        sigma = self.sigma(ys, xs)
        if self.mask:
            sigma = np.where(np.abs(self.mask.read(slice(1), ys, xs)) > 0, sigma, np.float32(np.nan))
        parts = {"q": q, "u": u, "sigma": sigma}
        if self.total_excess is not None:
            parts |= {"i": self.observation.stacks["I"].read(ys, xs), "sigma_i": sigma * self.total_excess[:, None, None]}
        if isinstance(self.foreground, tuple):
            parts["foreground"] = CoarseGrid(np.load(self.foreground[0], "r"), self.foreground[1]).at(rows, columns)
        elif self.foreground is not None:
            parts["foreground"] = np.multiply.outer([self.foreground, 0], np.ones(q.shape[1:])).astype(np.float32)
        return Pixels(**{name: values.reshape(len(values), -1) for name, values in parts.items()})


def _box(settings: Settings, shape: tuple[int, int]) -> tuple[slice, slice]:
    x_min, y_min, x_max, y_max = settings.region or (0, 0, shape[1] - 1, shape[0] - 1)
    if x_max >= shape[1] or y_max >= shape[0]:
        raise InputError(f"region = {[x_min, y_min, x_max, y_max]} goes beyond the image, whose last pixel is x = {shape[1] - 1}, y = {shape[0] - 1}.")
    return slice(y_min, y_max + 1), slice(x_min, x_max + 1)


def _sample_lines(observation: Observation) -> tuple[np.ndarray, np.ndarray, int]:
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


def _samples(observation: Observation, noise_map: tuple[Planes, float] | None) -> Samples:
    rows, columns, block = _sample_lines(observation)
    width, lag = observation.grid.shape[1], int(np.ceil(2 * observation.beam_pixels))

    def in_blocks(values: np.ndarray) -> np.ndarray:
        values = values.reshape(-1, *rows.shape, *columns.shape).swapaxes(2, 3)
        return values.reshape(len(values), len(rows), len(columns), -1)

    def read(columns: np.ndarray) -> np.ndarray:
        q, u = observation.read(rows.ravel(), columns.ravel().clip(0))
        scale = noise_map[0].read(slice(1), rows.ravel(), columns.ravel().clip(0)) / np.float32(noise_map[1]) if noise_map else np.float32(1)
        usable = (rows.ravel()[:, None] >= 0) & (columns.ravel() >= 0) & (scale > 0)
        return in_blocks((q + 1j * u) * (1 / np.where(usable, scale, np.float32(np.nan))))

    flanked = (columns >= lag) & (columns + lag < width)
    values, left, right = read(columns), *(read(np.where(flanked, columns + step, -1)) for step in (-lag, lag))
    y, x = np.meshgrid(rows.ravel(), columns.ravel(), indexing="ij")
    return Samples(values, (left - 2 * values + right) * np.float32(6**-0.5), block, in_blocks(y)[0], in_blocks(x)[0])


def _blank_channels(observation: Observation) -> np.ndarray:
    """A channel that looks blank in a sample is then read in full."""
    rows, columns, _ = _sample_lines(observation)

    def blank(part: Observation, ys: Index, xs: Index) -> np.ndarray:
        q, u = part.read(ys, xs)
        valid = np.isfinite(q + u)
        return ~((valid & (q != 0)).any((1, 2)) & (valid & (u != 0)).any((1, 2)))

    found = blank(observation, rows[rows >= 0], columns[columns >= 0])
    for channel in np.flatnonzero(found):
        found[channel] = blank(observation.select(np.array([channel])), ALL, ALL)[0]
    return found


def _open_noise_map(settings: Settings, grid: SkyGrid, scratch: Path) -> tuple[Planes, float] | None:
    if not settings.noise_map:
        return None
    planes, thinned = open_map(settings.noise_map, "noise_map", grid, scratch, "bilinear"), slice(None, None, 1 + min(grid.shape) // 1024)
    values = planes.read(slice(1), thinned, thinned)
    usable = np.isfinite(values) & (values > 0)
    if not usable.any() or (values < 0).mean() > 0.1:
        raise InputError(f"noise_map = {settings.noise_map} is blank or partly negative. Give an image of the rms.")
    return planes, float(np.median(values[usable]))


def _listed_noise(path: str, channels: int) -> np.ndarray:
    listed = read_list(Path(path), "noise_file")
    if len(listed) != channels:
        raise InputError(f"noise_file = {path} has {len(listed)} values, but the cubes have {channels} channels. List every channel.")
    if (listed < 0).any():
        raise InputError(f"noise_file = {path} holds the negative value {listed[listed < 0][0]:g}. Give an rms, or nan to drop a channel.")
    return listed


def _band(observation: Observation, noise: np.ndarray | float = 1.0) -> Band:
    return Band.of(observation.freq_hz, observation.stacks["Q"].width_hz, noise)


def _noise_from_file(observation: Observation, listed: np.ndarray, samples: Samples, path: str | None) -> NoiseModel:
    sigma = (listed[observation.number] * observation.noise_factor).astype(np.float32)
    sigma[~(np.isfinite(sigma) & (sigma > 0))] = np.nan
    ratio = np.abs(samples.values.reshape(len(sigma), -1)) / sigma[:, None]
    if np.isfinite(ratio).sum() > 1000 and (typical := np.nanmedian(ratio) / 1.177) < 0.1:
        log.warning("Warning: Q and U scatter %.3g times less than noise_file = %s says. It must be in the unit of the Q cube.", 1 / typical, path)
    return NoiseModel(sigma, np.zeros_like(sigma))


def _measured_noise(observation: Observation, samples: Samples, settings: Settings) -> NoiseModel:
    shape, seen = observation.grid.shape, np.isfinite(samples.values).any(0)
    beams = seen.sum() / (samples.x + samples.y >= 0).sum() * np.prod(np.maximum(1, np.array(shape) / observation.beam_pixels))
    try:
        if seen.sum() < MIN_SAMPLES or beams < _MIN_INDEPENDENT_BEAMS:
            raise UnmeasurableNoise("the images have too few valid pixels")
        return measure_noise(samples, _band(observation), shape, settings.phi_max or 0)
    except UnmeasurableNoise as cause:
        raise InputError(f"The noise cannot be measured: {cause}. Give noise_file, with the Q/U rms of each channel, one a line.") from None


def _foreground(settings: Settings, grid: SkyGrid, scratch: Path) -> tuple[float | tuple[Path, int] | None, str]:
    if not isinstance(settings.galactic_rm, str):
        return settings.galactic_rm, ""
    if settings.galactic_rm == "none":
        return None, ""
    if not grid.on_sky:
        raise InputError(f"galactic_rm = {settings.galactic_rm} needs sky positions, but the images have no sky WCS. Set it to a number, or none.")
    sky = galactic.open_sky(settings.galactic_rm)
    coarse, path = sky.on_grid(grid), scratch_file(scratch)
    with path.open("wb") as file:
        np.save(file, coarse.values)
    return (path, coarse.step), f"Galactic map: {sky.origin}"


def open_field(settings: Settings, scratch: Path) -> Field:
    observation = open_observation(settings, scratch)
    grid, box = observation.grid, _box(settings, observation.grid.shape)
    listed = _listed_noise(settings.noise_file, len(observation.number)) if settings.noise_file else None
    mask = open_map(settings.mask, "mask", grid, scratch, "nearest-neighbor") if settings.mask else None
    if mask and not any((np.abs(mask.read(slice(1), slice(y, min(y + 256, box[0].stop)), box[1])) > 0).any() for y in range(box[0].start, box[0].stop, 256)):
        raise InputError(f"mask = {settings.mask} is zero or blank everywhere in the region. Its non-zero pixels are the ones processed.")
    noise_map = _open_noise_map(settings, grid, scratch)
    foreground = _foreground(settings, grid.cut(*box), scratch)

    observation = choose_beam(observation.drop(_blank_channels(observation), "blank or zero"))
    check_disk_space(scratch, 4 * len(needs_smoothing(observation)) * len(observation.number) * int(np.prod(grid.shape)), "Smoothing to a common beam")
    observation = smooth_to_common_beam(observation, scratch)

    samples = _samples(observation, noise_map)
    noise = _measured_noise(observation, samples, settings) if listed is None else _noise_from_file(observation, listed, samples, settings.noise_file)
    bad = ~(noise.channel > 0)
    observation = observation.drop(bad, "too few valid pixels to measure its noise" if listed is None else "no valid noise in noise_file")
    noise = replace(noise, channel=noise.channel[~bad], colour=noise.colour[~bad])
    field = Field(observation, _band(observation, noise.channel), noise, box, noise_map, None, mask, *foreground)
    if "I" not in observation.stacks:
        return field
    rows, columns = (line[line >= 0][::2] for line in _sample_lines(observation)[:2])
    total, sigma = (values.reshape(len(values), -1) for values in (observation.stacks["I"].read(rows, columns), field.sigma(rows, columns)))
    return replace(field, total_excess=total_intensity_excess(total, sigma, field.band).astype(np.float32))
