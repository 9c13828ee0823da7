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
from ...imaging.extraction.aperture import CLEAR_BEAMS, OUTER_BEAMS, Aperture
from ...imaging.extraction.gaussians import GAUSSIAN, bounded, packed, without_empty_slots
from ...parset.options import Settings
from ..cubes.beams import beam_text
from ..cubes.mask import open_mask
from ..cubes.observation import Observation, region_box
from ..positions import distinct_names, read_positions
from .extraction import Group
from .shapes import ShapeColumns, Shapes

log = logging.getLogger(__name__)
# A group takes 3 kB for each source and channel, and up to 0.3 kB for each pixel that its means take.
_GROUP_SOURCES, _GROUP_CHANNELS, _GROUP_PIXELS = 256, 2**15, 2**19
_MOST_NEIGHBOURS = 32
LEAST_BEAM_PIXELS = 0.5  # with a smaller beam, the ring of 2 to 4 beams holds hardly a pixel


@dataclass(frozen=True, eq=False)
class ListedSources:
    """A source list placed on its cubes. Arrays have an entry for each row of the list."""

    observation: Observation
    names: list[str]
    positions: SkyCoord  # ICRS
    pixel: np.ndarray  # (row, 2): x and y from 0, or NaN beyond the projection
    wanted: np.ndarray  # whether it is on the image, and within `region` and `mask`
    subtract: bool  # the background
    shapes: Shapes | None = None  # without them, every source starts as a point

    @cached_property
    def aperture(self) -> Aperture:
        """The pattern of places and pixels that is read round each source."""
        observation = self.observation
        beams = np.concatenate([observation.beams_of(stokes) for stokes in observation.stacks])
        return Aperture.of(np.asarray(observation.beam), beams, observation.grid.east_north_deg())

    @cached_property
    def _tree(self) -> tuple[KDTree, np.ndarray]:
        """Positions in beam widths, and their rows. A source just off the image is a neighbour too."""
        rows = np.flatnonzero(np.isfinite(self.pixel).all(1))
        return KDTree(self.pixel[rows] @ self.aperture.to_beams.T), rows

    def flags(self) -> np.ndarray:
        """Returns the flags (row) that follow from the positions alone: `EDGE` for those off the image."""
        return np.where(self.observation.grid.holds(*self.pixel.T), 0, int(Flag.EDGE))

    def _gaussians(self, rows: np.ndarray, to_sky: np.ndarray) -> np.ndarray:
        """The Gaussians (source, slot): each of these rows, then the listed sources near its ring, nearest first."""
        (tree, tree_rows), aperture = self._tree, self.aperture
        where = self.pixel[rows] @ aperture.to_beams.T
        apart, nearest = tree.query(where, _MOST_NEIGHBOURS, distance_upper_bound=OUTER_BEAMS + CLEAR_BEAMS)
        others = tree_rows[nearest.clip(max=len(tree_rows) - 1)]
        members = np.c_[rows, others]
        gaussians = np.zeros(members.shape, GAUSSIAN)
        gaussians["present"] = np.c_[np.ones(len(rows), bool), np.isfinite(apart) & (others != rows[:, None])]
        offsets = (self.pixel[members] - self.pixel[rows, None]) @ (aperture.sky_to_beams @ to_sky).mT
        gaussians["centre"] = gaussians["listed_centre"] = offsets * gaussians["present"][..., None]
        if self.shapes:
            shape = aperture.sky_to_beams @ self.shapes.covariance_deg2[members] @ aperture.sky_to_beams.T
            gaussians["has_size"], gaussians["trusted"] = np.isfinite(shape[..., 0, 0]), self.shapes.trusted[members]
            gaussians["shape"] = bounded(packed(np.nan_to_num(shape)), 0)
        return without_empty_slots(gaussians)

    def group(self, rows: np.ndarray) -> Group:
        """Returns the group of these rows, which must all be `wanted`."""
        to_sky = self.observation.grid.east_north_deg(*self.pixel[rows].T)
        gaussians = self._gaussians(rows, to_sky)
        return Group(self.observation, self.aperture, self.subtract, rows, self.pixel[rows], to_sky, gaussians)

    def groups(self) -> list[Group]:
        """Splits the wanted rows into groups by y, since sources on the same rows share pages of the files."""
        rows = np.flatnonzero(self.wanted)
        rows = rows[np.argsort(self.pixel[rows, 1], kind="stable")]
        pixels = len(self.aperture.places) * len(self.aperture.footprint)
        size = max(1, min(_GROUP_SOURCES, _GROUP_CHANNELS // len(self.observation.number), _GROUP_PIXELS // pixels))
        return [self.group(rows[start : start + size]) for start in range(0, len(rows), size)]


def open_listed(settings: Settings, observation: Observation, scratch: Path) -> ListedSources:
    """Reads the list, and places it on an `observation` that has been through `choose_beam`. Raises `InputError`."""
    grid, label = observation.grid, f"sources = {settings.sources}"
    if not grid.on_sky or observation.beam is None:
        missing = "beam. Add BMAJ, BMIN and BPA to their headers" if grid.on_sky else "sky WCS. Give them one"
        raise InputError(f"{label} cannot be extracted, because the cubes have no {missing}.")
    if observation.beam[:2].min() < LEAST_BEAM_PIXELS * grid.pixel_deg:
        raise InputError(
            f"{label} cannot be extracted, because the beam of {beam_text(observation.beam)} is under "
            f"{LEAST_BEAM_PIXELS:g} pixels wide. Check that BMAJ and BMIN are in degrees, or use positions instead."
        )
    sizes = ShapeColumns()
    names, positions = read_positions(str(settings.sources), "sources", grid, settings.columns, sizes.add)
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
    subtract, shapes = settings.background == "annulus", sizes.shapes(observation, positions)
    return ListedSources(observation, distinct_names(names), positions, pixel, wanted, subtract, shapes)


def nearest_pixels(pixel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rounds x and y (source, 2) to the nearest rows and columns, each (source)."""
    x, y = np.floor(pixel + 0.5).astype(int).T
    return y, x
