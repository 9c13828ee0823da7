"""Reading the pixels round a group of sources, from which their spectra are extracted."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from ...analysis.batch import Batch
from ...faraday.band import Band
from ...imaging.extraction.aperture import Aperture, Means
from ...imaging.extraction.gaussians import Layout
from ...imaging.extraction.spectra import Extracted, extract_spectra
from ...imaging.extraction.sums import Syntheses
from ..cubes.beams import jansky_per_beam
from ..cubes.observation import Observation

_CHANNELS_AT_ONCE = 32  # a multiple of the floats that a processor adds at once


@dataclass(frozen=True, eq=False)
class Group:
    """Sources that lie near each other in the files. It is sent to a worker, which reads them."""

    observation: Observation
    aperture: Aperture
    subtract: bool  # the background
    rows: np.ndarray  # in the list
    pixel: np.ndarray  # (source, 2): x and y
    to_sky: np.ndarray  # (source, 2, 2): from a step in pixels to degrees east and north
    gaussians: np.ndarray  # (source, slot) of `GAUSSIAN`: each source, then its listed neighbours


def _read_means(group: Group) -> tuple[dict[str, Means], Layout]:
    """Computes the means of each Stokes parameter. Each pixel that they need is read once, a few channels at a time."""
    observation, aperture = group.observation, group.aperture
    (x, y), columns = aperture.pixels(group.pixel), observation.grid.shape[1]
    pixels, index = np.unique(np.where(observation.grid.holds(x, y), y * columns + x, -1), return_inverse=True)
    y, x = np.divmod(np.where(pixels < 0, pixels[-1], pixels), columns)
    empty = {
        stokes: aperture.empty_means(group.pixel, group.to_sky, observation.beams_of(stokes))
        for stokes in observation.stacks
    }
    channels = np.arange(len(observation.number))
    for chunk in (slice(start, start + _CHANNELS_AT_ONCE) for start in channels[::_CHANNELS_AT_ONCE]):
        part = observation.select(channels[chunk])
        values = dict(zip("QU", part.read_points(y, x), strict=True))
        values |= {"I": part.stacks["I"].read_points(y, x)} if "I" in part.stacks else {}
        for stokes, (means, _) in empty.items():
            values[stokes][:, : int(pixels[0] < 0)] = np.nan  # it stands for all that is off the image
            means.fill(chunk, values[stokes], index)
    return {stokes: means for stokes, (means, _) in empty.items()}, empty["Q"][1]


@lru_cache(1)
def _syntheses(freq_hz: tuple[float, ...], width_hz: tuple[float, ...]) -> Syntheses:
    return Syntheses.of(Band.of(freq_hz, width_hz))


def extract(group: Group) -> list[Extracted]:
    """Reads the group's pixels, and returns each source's spectrum in the cubes' unit."""
    (means, layout), stack = _read_means(group), group.observation.stacks["Q"]
    syntheses = _syntheses(tuple(stack.freq_hz), tuple(stack.width_hz))
    return extract_spectra(group.aperture, layout, means, syntheses, group.gaussians, group.subtract)


def _to_jansky(observation: Observation, stokes: str) -> np.ndarray:
    """The factor (channel, 1) from a point source's peak to its flux density. It is 1 for an unknown unit."""
    factor = jansky_per_beam(observation.unit, observation.beams_of(stokes), observation.freq_hz, observation.grid)
    return factor.astype(np.float32)[:, None]


def as_batch(group: Group, extracted: list[Extracted]) -> Batch:
    """Gathers the group's extracted spectra into a batch, in the cubes' unit."""
    parts = [
        (source.polarisation.real, source.polarisation.imag, source.sigma, source.total, source.sigma_i)
        for source in extracted
    ]
    values = np.array(parts, np.float32).transpose(1, 2, 0)
    if group.observation.whole_band_hz is not None:  # all channels have the same noise, which their mean must keep
        values[4] *= len(values[4]) ** 0.5
    return Batch(group.rows, *(values if "I" in group.observation.stacks else values[:3]))


def in_jansky(batch: Batch, observation: Observation) -> Batch:
    """Converts a batch from the peaks in the cubes' unit to flux densities in Jy."""
    stokes = {"q": "Q", "u": "U", "sigma": "Q"} | ({} if batch.i is None else {"i": "I", "sigma_i": "I"})
    return replace(
        batch, **{name: getattr(batch, name) * _to_jansky(observation, parameter) for name, parameter in stokes.items()}
    )
