"""A source list on its cubes: where each source lies, and the groups in which they are read."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from astropy.coordinates import SkyCoord
from scipy.spatial import KDTree

from ...errors import InputError
from ...faraday.flags import Flag
from ...imaging.extraction.aperture import CLEAR_BEAMS, Aperture
from ...parset.options import Settings
from ..cubes.beams import beam_text
from ..cubes.mask import open_mask
from ..cubes.observation import Observation, region_box
from ..positions import distinct_names, read_positions
from .extraction import Group

log = logging.getLogger(__name__)
# Sources in one strip of rows share pages of the files. A group's means take 2 kB for each source and channel.
_STRIP_ROWS, _GROUP_SOURCES, _GROUP_CHANNELS = 256, 32, 2**15
LEAST_BEAM_PIXELS = 0.5  # with a smaller beam, the ring of 2 to 5 beams holds hardly a pixel


@dataclass(frozen=True, eq=False)
class ListedSources:
    """Arrays have an entry for each row of the list."""

    observation: Observation
    names: list[str]
    positions: SkyCoord  # ICRS
    pixel: np.ndarray  # (row, 2): x and y from 0, or NaN beyond the projection
    wanted: np.ndarray  # whether it is on the image, and within `region` and `mask`
    subtract: bool  # the background

    @cached_property
    def aperture(self) -> Aperture:
        observation = self.observation
        return Aperture.of(np.asarray(observation.beam), observation.beams_of("Q"), observation.grid.east_north_deg())

    @cached_property
    def _neighbours(self) -> KDTree:
        """In beam widths. A source just off the image is a neighbour too."""
        return KDTree(self.pixel[np.isfinite(self.pixel).all(1)] @ self.aperture.to_beams.T)

    def flags(self) -> np.ndarray:
        """Those that follow from the positions alone."""
        flags = np.where(self.observation.grid.holds(*self.pixel.T), 0, int(Flag.EDGE))
        nearest_beams = self._neighbours.query(self.pixel[self.wanted] @ self.aperture.to_beams.T, 2)[0][:, 1]
        flags[self.wanted] |= int(Flag.BLENDED) * (nearest_beams < CLEAR_BEAMS)
        return flags

    def group(self, rows: np.ndarray) -> Group:
        """These rows, which must be wanted."""
        aperture, pixel = self.aperture, self.pixel[rows]
        clearance = self._neighbours.query((pixel[:, None] + aperture.probes) @ aperture.to_beams.T)[0]
        to_sky = self.observation.grid.east_north_deg(*pixel.T)
        return Group(self.observation, aperture, self.subtract, rows, pixel, to_sky, clearance)

    def groups(self) -> list[Group]:
        """They hold each wanted row once."""
        rows = np.flatnonzero(self.wanted)
        rows = rows[np.argsort(self.pixel[rows, 1], kind="stable")]
        size = int(np.clip(_GROUP_CHANNELS // len(self.observation.number), 1, _GROUP_SOURCES))
        strips = np.split(rows, np.flatnonzero(np.diff(self.pixel[rows, 1] // _STRIP_ROWS)) + 1)
        return [self.group(strip[start : start + size]) for strip in strips for start in range(0, len(strip), size)]


def open_listed(settings: Settings, observation: Observation, scratch: Path) -> ListedSources:
    """`observation` has had its beam chosen. Raises `InputError` if no source can be extracted."""
    grid, label = observation.grid, f"sources = {settings.sources}"
    if not grid.on_sky or observation.beam is None:
        missing = "beam. Add BMAJ, BMIN and BPA to their headers" if grid.on_sky else "sky WCS. Give them one"
        raise InputError(f"{label} cannot be extracted, because the cubes have no {missing}.")
    if observation.beam[:2].min() < LEAST_BEAM_PIXELS * grid.pixel_deg:
        raise InputError(
            f"{label} cannot be extracted, because the beam of {beam_text(observation.beam)} is under "
            f"{LEAST_BEAM_PIXELS:g} pixels wide. Check that BMAJ and BMIN are in degrees, or use positions instead."
        )
    names, positions = read_positions(str(settings.sources), "sources", grid, settings.columns)
    pixel = np.stack(grid.wcs.world_to_pixel(positions), -1)
    ys, xs = region_box(settings, grid.shape)
    wanted = grid.cut(ys, xs).holds(pixel[:, 0] - xs.start, pixel[:, 1] - ys.start)
    if settings.mask and wanted.any():
        mask = open_mask(settings.mask, grid, scratch)
        wanted[wanted] = np.abs(mask.read_points(np.zeros(1, int), *nearest_pixels(pixel[wanted]))[0]) > 0
    if not wanted.any():
        centre = grid.centre.to_string("decimal", precision=3)
        raise InputError(
            f"{label} has no position on the cubes, within any region and mask. Their centre is at {centre}, and the "
            f"first source at {positions[0].to_string('decimal', precision=3)} (ICRS, degrees). Give this field's "
            "list, and say in columns if its positions are Galactic, as in columns = [glon=RA, glat=DEC]."
        )
    if not wanted.all():
        log.info("%d of %d sources are off the image, or outside region or mask.", (~wanted).sum(), len(wanted))
    return ListedSources(observation, distinct_names(names), positions, pixel, wanted, settings.background == "annulus")


def nearest_pixels(pixel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns, from x and y as (source, 2)."""
    x, y = np.floor(pixel + 0.5).astype(int).T
    return y, x
