"""Reading the pixels round a group of sources, from which their spectra are extracted."""

from dataclasses import dataclass

import numpy as np

from ...faraday.band import Band
from ...imaging.extraction.aperture import Aperture, Means
from ...imaging.extraction.spectra import Extracted, extract_spectra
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
