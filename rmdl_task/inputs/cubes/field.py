"""The input images, opened, checked and measured: everything that reading a tile needs."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ...analysis.batch import Batch
from ...errors import InputError
from ...faraday.band import Band
from ...faraday.terms.cross_hand import MIRROR_LIMIT
from ...imaging.blocks import Block
from ...imaging.field_calibration.mirror_limit import mirror_limit
from ...imaging.noise.model import NoiseModel
from ...imaging.noise.pixel_correlation import PixelCorrelation
from ...imaging.noise.samples import Samples
from ...imaging.noise.stokes_i import total_intensity_excess, whole_band_excess
from ...parset.bands import split_bands
from ...parset.options import Settings
from ..calibration import NO_CALIBRATION, Calibration, Losses, open_calibration
from ..source_list.calibrators import with_field_solution
from .disk_array import Index
from .field_noise import band_of, blank_channels, find_noise, listed_noise, read_samples, sample_grid
from .image import Planes
from .joined import check_units, join_cubes, shared_beams
from .mask import open_mask
from .noise_map import NoiseMap, open_noise_map
from .observation import Observation, choose_beam, open_observation, region_box
from .patches import beam_and_correlation
from .sky import SkyGrid
from .smoothing import smooth_channels
from .whole_band import whole_band_error, with_spectral_index

_STRIP_VOXELS = 2**18  # which stay in a CPU's cache
_PIXELS_AT_ONCE = 12  # the noise is computed at all crossings of their rows and columns
_MIRROR_VOXELS = 2**19  # of the samples, among which bright ones are sought
_CHECKED_SIDE = 64  # pixels, of the sample on which a leakage map is tried


@dataclass(frozen=True, eq=False)
class Field:
    """The input cubes with their band, noise and calibration.

    Pixel positions are those of the input images, unless a method says otherwise. `box` is the part that the products
    cover.
    """

    observation: Observation
    band: Band
    noise: NoiseModel
    box: Block
    noise_map: NoiseMap | None = None
    total_excess: np.ndarray | None = None  # the noise of Stokes I over that of Q and U
    mask: Planes | None = None
    calibration: Calibration = NO_CALIBRATION
    whole_band_err: float | None = None  # see `Setup`
    mirror_limit: float = MIRROR_LIMIT  # the largest share of a source that its mirror image may have

    @cached_property
    def grid(self) -> SkyGrid:
        """The sky grid of `box`."""
        return self.observation.grid.cut(*self.box)

    @property
    def beam_pixels(self) -> float:
        """The beam's major FWHM, or a guess if the images state none."""
        return self.observation.beam_pixels

    @property
    def from_imager(self) -> bool:
        """Whether the files show that an interferometer's imager made them."""
        return self.observation.from_imager

    @property
    def may_be_uncleaned(self) -> bool:
        """Whether faint emission may still be seen through the dirty beam."""
        return self.observation.may_be_uncleaned

    def sigma(self, ys: Index, xs: Index) -> np.ndarray:
        """Computes the rms of Q or U before the corrections, in the cubes' unit.

        Args:
            ys, xs: The rows and the columns of the input images, as slices or indices.

        Returns:
            (channel, y, x).
        """
        rows, columns = (
            np.arange(length)[part] for length, part in zip(self.observation.grid.shape, (ys, xs), strict=True)
        )
        relative = self.noise.relative(rows, columns)
        if self.noise_map:
            relative = self.noise_map.relative(self.observation.number, ys, xs)
        if self.observation.edge_noise:
            relative = relative * self.observation.edge_noise.read(slice(1), ys, xs)
        return self.noise.channel[:, None, None] * relative

    def sigma_at(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Computes the rms of Q or U after the corrections, at single pixels.

        Args:
            y, x: (pixel), counted within `box`.

        Returns:
            (channel, pixel), in the cubes' unit; NaN for flagged voxels and outside the box.
        """
        sigma = np.full((len(self.band), len(y)), np.nan, np.float32)
        inside = np.flatnonzero((y >= 0) & (y < self.grid.shape[0]) & (x >= 0) & (x < self.grid.shape[1]))
        inside = inside[np.argsort(y[inside], kind="stable")]
        for start in range(0, len(inside), _PIXELS_AT_ONCE):
            pixels = inside[start : start + _PIXELS_AT_ONCE]
            ys, row = np.unique(y[pixels] + self.box[0].start, return_inverse=True)
            xs, column = np.unique(x[pixels] + self.box[1].start, return_inverse=True)
            sigma[:, pixels] = self.sigma(ys, xs)[:, row, column]
        if len(inside):
            q, u = self.observation.read_points(y[inside] + self.box[0].start, x[inside] + self.box[1].start)
            sigma[:, inside] += 0 * (q + u)  # which is NaN where either is flagged
        return sigma * self.calibration.noise_gain(self.band)[:, None].astype(np.float32)

    def beam_and_correlation(self, phi_max_radm2: float) -> tuple[np.ndarray, PixelCorrelation]:
        """Measures the noise's correlation between pixels, with emission removed out to `phi_max_radm2`.

        Returns:
            The beam's covariance (2, 2) in pixels^2 along x and y, and that correlation.
        """
        return beam_and_correlation(self.observation, phi_max_radm2)

    def rows_at_once(self, columns: int, multiple: int = 1) -> int:
        """Returns how many rows to read in one go, for work that holds a whole block of the image.

        Args:
            columns: The width of the rows, in pixels.
            multiple: The result is a multiple of this.
        """
        return multiple * max(1, _STRIP_VOXELS // (len(self.band) * multiple * columns))

    def read(self, ys: slice, xs: slice) -> Batch:
        """Reads the spectra of a rectangle.

        Args:
            ys, xs: Its rows and columns, counted within `box`.

        Returns:
            The spectra (channel, pixel), row by row, in the cubes' unit. Their corrections are attached, but not
            applied.
        """
        rows, columns = (np.arange(part.start, part.stop, part.step) for part in (ys, xs))
        ys, xs = (
            slice(part.start + edge.start, part.stop + edge.start, part.step)
            for part, edge in zip((ys, xs), self.box, strict=True)
        )
        q, u = self.observation.read(ys, xs)
        sigma = self.sigma(ys, xs)
        if self.mask:
            sigma = np.where(np.abs(self.mask.read(slice(1), ys, xs)) > 0, sigma, np.float32(np.nan))
        parts = {"q": q, "u": u, "sigma": sigma}
        if self.total_excess is not None:
            parts |= {
                "i": self.observation.stacks["I"].read(ys, xs),
                "sigma_i": sigma * self.total_excess[:, None, None],
            }
        batch = Batch(
            (rows[:, None] * self.grid.shape[1] + columns).ravel(),
            **{name: values.reshape(len(values), -1) for name, values in parts.items()},
        )
        return self.calibration.attach(batch, self.band, _pixels(ys, xs)) if self.calibration else batch


def _pixels(ys: slice, xs: slice) -> tuple[np.ndarray, np.ndarray]:
    """The pixels x and y of a rectangle, row by row."""
    y, x = np.mgrid[ys, xs].reshape(2, -1)
    return x, y


def _total_excess(field: Field) -> np.ndarray:
    """The noise of Stokes I over that of Q and U, (channel)."""
    observation = field.observation
    sampled = sample_grid(observation)
    rows, columns = (line[line >= 0][::2] for line in (sampled.rows, sampled.columns))
    total, sigma = (
        values.reshape(len(values), -1)
        for values in (observation.stacks["I"].read(rows, columns), field.sigma(rows, columns))
    )
    if observation.whole_band_hz is not None:
        return whole_band_excess(total, sigma).astype(np.float32)
    return total_intensity_excess(total, sigma, field.band).astype(np.float32)


def _checked_mask(settings: Settings, grid: SkyGrid, box: Block, scratch: Path) -> Planes | None:
    mask = open_mask(settings.mask, grid, scratch) if settings.mask else None
    if mask and not any(
        (np.abs(mask.read(slice(1), slice(y, min(y + 256, box[0].stop)), box[1])) > 0).any()
        for y in range(box[0].start, box[0].stop, 256)
    ):
        raise InputError(
            f"mask = {settings.mask} is zero or blank everywhere in the region. "
            "The pixels that are processed are its non-zero ones, or those inside its regions."
        )
    return mask


def _sample_steps(box: Block) -> list[int]:
    return [1 + (part.stop - part.start) // _CHECKED_SIDE for part in box]


def _ready_band(
    all_channels: Observation, settings: Settings, scratch: Path, mask: Planes | None
) -> tuple[Observation, Calibration]:
    """Brings one band's usable channels to one beam, and finds the calibration that they need."""
    calibration, box = open_calibration(settings, scratch, all_channels), region_box(settings, all_channels.grid.shape)
    observation = choose_beam(all_channels.drop(blank_channels(all_channels), "blank or zero"))
    sample = _pixels(*(slice(span.start, span.stop, step) for span, step in zip(box, _sample_steps(box), strict=True)))
    calibration.check(band_of(observation), sample, len(sample[0]), "I" in observation.stacks)
    lost = np.isnan(calibration.noise_gain(band_of(observation)))
    unsmoothed = observation.drop(lost, "depolarised by the ionosphere")
    observation = with_spectral_index(smooth_channels(unsmoothed, settings, scratch, mask), settings, scratch)
    # `smooth_beam` would blend the calibrators, and hide those that the mask leaves out.
    calibrators = with_spectral_index(unsmoothed, settings, scratch) if settings.smooth_beam else observation
    return observation, with_field_solution(calibration, calibrators, settings)


def _joined_bands(
    observations: list[Observation], bands: list[Settings], scratch: Path, mask: Planes | None
) -> tuple[Observation, Calibration]:
    """Prepares each band at the beam that all can share, and joins them."""
    check_units(observations)
    ready = []
    for number, (observation, band_settings, beam) in enumerate(
        zip(observations, bands, shared_beams(observations, bands[0].smooth_beam), strict=True)
    ):
        # `region` and `mask` refer to the first band's grid.
        band_settings = replace(
            band_settings, smooth_beam=tuple(beam * (3600, 3600, 1)), region=None if number else band_settings.region
        )
        ready.append(_ready_band(observation, band_settings, scratch, None if number else mask))
    return join_cubes(ready, scratch)


def _listed_noise(observations: list[Observation], bands: list[Settings]) -> np.ndarray | None:
    """The rms of every channel of every band from `noise_file`, or None without one."""
    if len(bands) > 1 and (
        any(settings.noise_map for settings in bands) or len({not settings.noise_file for settings in bands}) > 1
    ):
        raise InputError("Maps of several bands take a noise_file for each band or for none, and no noise_map.")
    per_band = [
        listed_noise(settings.noise_file, len(observation.number))
        for settings, observation in zip(bands, observations, strict=True)
        if settings.noise_file
    ]
    return np.concatenate(per_band) if per_band else None


def _mirror_limit(
    samples: Samples,
    channels: np.ndarray,
    noise: NoiseModel,
    observation: Observation,
    calibration: Calibration,
    settings: Settings,
) -> float:
    """The limit on mirror images that these `channels` of the samples show. They have not been corrected."""
    if settings.field_calibration == "none" or settings.leakage_limit == 0:
        return MIRROR_LIMIT
    band = band_of(observation, noise.channel, noise.covariance)
    pixels = samples.spread(_MIRROR_VOXELS // len(band))
    sigma = noise.sigma_at(*samples.pixels(pixels))
    # An ionosphere that this run removes is still in the samples, so their images lie at minus the RM.
    rm_radm2 = 0.0 if calibration.ionosphere else calibration.known_leakage(band).rm_radm2
    return mirror_limit(band, samples.spectra[:, pixels][channels], sigma, rm_radm2, settings.band_edges or ())


def open_field(settings: Settings, scratch: Path) -> Field:
    """Opens, checks and calibrates the cubes, and measures their noise.

    Args:
        settings: The run's parset values.
        scratch: A folder for unpacked and smoothed copies, which must last as long as the field.

    Raises:
        InputError: If the cubes cannot be used.
    """
    bands = split_bands(settings)
    settings, observations = bands[0], [open_observation(band_settings, scratch) for band_settings in bands]
    box, listed = region_box(settings, observations[0].grid.shape), _listed_noise(observations, bands)
    mask, noise_map = _checked_mask(settings, observations[0].grid, box, scratch), None
    if settings.noise_map:
        noise_map = open_noise_map(settings.noise_map, observations[0], bool(settings.freq_file), scratch)
    if len(bands) == 1:
        observation, calibration = _ready_band(observations[0], settings, scratch, mask)
    else:
        observation, calibration = _joined_bands(observations, bands, scratch, mask)
    # A brightness temperature is a flux density over the square of the frequency, and spectral indices are those of
    # flux densities. So kelvin are scaled to those at one frequency: first any, and then the band's reference.
    in_kelvin, pivot_hz = observation.unit == "K", observation.freq_hz.mean()
    if in_kelvin:
        observation = observation.scaled((observation.freq_hz / pivot_hz) ** 2)

    samples = read_samples(observation, noise_map)
    noise = find_noise(observation, samples, listed, noise_map, settings)
    bad = ~(noise.channel > 0)
    given = "noise_file" if listed is not None else "noise_map" if noise_map and noise_map.is_cube else None
    observation = observation.drop(
        bad, f"no valid noise in {given}" if given else "too few valid pixels to measure its noise"
    )
    noise = noise.select(~bad)
    band = band_of(observation, noise.channel * calibration.noise_gain(band_of(observation)), noise.covariance)
    limit = _mirror_limit(samples, ~bad, noise, observation, calibration, settings)
    if in_kelvin:
        factor = np.full(len(band), (pivot_hz / band.reference_hz) ** 2, np.float32)
        observation, noise = observation.scaled(factor), replace(noise, channel=noise.channel * factor)
    field = Field(observation, band, noise, box, noise_map, None, mask, calibration, mirror_limit=limit)
    if "I" not in observation.stacks:
        return field
    stokes_i_err = whole_band_error(observation, settings, band.reference_hz)
    field = replace(field, total_excess=_total_excess(field), whole_band_err=stokes_i_err)
    if calibration.leakage:
        losses, (rows, columns), steps = Losses(), field.grid.shape, _sample_steps(box)
        for y in range(0, rows, steps[0]):
            losses.add(field.read(slice(y, y + 1), slice(0, columns, steps[1])), band)
        losses.report()
    return field
