"""Reading the pixels round a group of sources, from which their spectra are extracted."""

from dataclasses import dataclass, replace

import numpy as np

from ...analysis.batch import Batch
from ...faraday.band import Band
from ...imaging.extraction.aperture import Aperture, Means
from ...imaging.extraction.spectra import Extracted, extract_spectra
from ..cubes.beams import jansky_per_beam
from ..cubes.observation import Observation

_VOXELS_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class Group:
    """Sources near each other on the disk. It travels to a worker."""

    observation: Observation
    aperture: Aperture
    subtract: bool  # the background
    rows: np.ndarray  # in the list
    pixel: np.ndarray  # (source, 2): x and y
    to_sky: np.ndarray  # (source, 2, 2): from a step in pixels to degrees east and north
    clearance_beams: np.ndarray  # (source, probe): the distance to the nearest listed source


def _read_means(group: Group) -> dict[str, Means]:
    """Of each Stokes parameter. Only the pixels that they take are read, a few channels at a time."""
    observation, aperture = group.observation, group.aperture
    (x, y), (rows, columns) = aperture.pixels(group.pixel), observation.grid.shape
    outside = ~observation.grid.holds(x, y)
    x, y = x.clip(0, columns - 1), y.clip(0, rows - 1)
    means = {
        stokes: aperture.empty_means(group.pixel, group.to_sky, observation.beams_of(stokes))
        for stokes in observation.stacks
    }
    channels, step = np.arange(len(observation.number)), max(1, _VOXELS_AT_ONCE // x.size)
    for some in (slice(start, start + step) for start in range(0, len(channels), step)):
        part = observation.select(channels[some])
        values = dict(zip("QU", part.read_points(y, x), strict=True))
        values |= {"I": part.stacks["I"].read_points(y, x)} if "I" in part.stacks else {}
        for stokes, found in means.items():
            found.fill(some, values[stokes], outside)
    return means


def extract(group: Group) -> list[Extracted]:
    """Reads the group's pixels, and returns each source's spectrum."""
    band = Band.of(group.observation.freq_hz, group.observation.stacks["Q"].width_hz)
    return extract_spectra(group.aperture, _read_means(group), band, group.clearance_beams, group.subtract)


def _to_jansky(observation: Observation, stokes: str) -> np.ndarray:
    """(channel, 1): from the peak of a point source to its flux density. It is 1 for a unit that is not known."""
    factor = jansky_per_beam(observation.unit, observation.beams_of(stokes), observation.freq_hz, observation.grid)
    return factor.astype(np.float32)[:, None]


def as_batch(group: Group, found: list[Extracted]) -> Batch:
    """In the cubes' unit."""
    parts = [(one.polarisation.real, one.polarisation.imag, one.sigma, one.total, one.sigma_i) for one in found]
    values = np.array(parts, np.float32).transpose(1, 2, 0)
    if group.observation.whole_band_hz is not None:  # all channels have the same noise, which their mean must keep
        values[4] *= len(values[4]) ** 0.5
    return Batch(group.rows, *(values if "I" in group.observation.stacks else values[:3]))


def in_jansky(batch: Batch, observation: Observation) -> Batch:
    stokes = {"q": "Q", "u": "U", "sigma": "Q"} | ({} if batch.i is None else {"i": "I", "sigma_i": "I"})
    return replace(batch, **{name: getattr(batch, name) * _to_jansky(observation, own) for name, own in stokes.items()})
