"""The pixels that the regions of a DS9 or CRTF file cover."""

import logging
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.wcs import WCS
from astropy.wcs.utils import wcs_to_celestial_frame

from ..errors import InputError
from ..imaging.blocks import Block
from ..imaging.positions import mean_direction_deg
from .cubes.sky import SkyGrid
from .files import find_files
from .region_file import read_regions, region_format
from .region_sectors import Sector

log = logging.getLogger(__name__)


def _bounds(shape: Any) -> Block:
    box = shape.bounding_box
    return Block(slice(box.iymin, max(box.iymax, box.iymin + 1)), slice(box.ixmin, max(box.ixmax, box.ixmin + 1)))


def _covers(shape: Any, block: Block) -> np.ndarray:
    """A mask (y, x) of the pixels whose centres lie inside. A shape under one pixel covers the one that it is in."""
    from regions import PixCoord

    covered = np.zeros(block.shape, bool)
    if part := _bounds(shape).overlap(block):
        y, x = np.mgrid[part]
        inside = shape.contains(PixCoord(x, y)) if shape.area else np.zeros_like(x, bool)
        if shape.area <= 1 and hasattr(shape, "center"):
            inside |= (np.floor(shape.center.x + 0.5) == x) & (np.floor(shape.center.y + 0.5) == y)
        covered[part.within(block)] = inside
    return covered


@dataclass(frozen=True, eq=False)
class Area:
    """One region with its holes, in the pixels of its `grid`: the input images, or for spectra a plane of its own."""

    name: str
    shape: Any  # a `PixelRegion` or a `Sector`; or None, for one on the far side of the sky
    grid: SkyGrid
    holes: tuple = ()

    @property
    def centre(self) -> tuple[float, float]:
        """The pixel x and y about which it was drawn; NaN for a polygon."""
        return self.shape.center.xy if hasattr(self.shape, "center") else (np.nan, np.nan)

    @property
    def position_angle_deg(self) -> float:
        """The direction in which a sector lies from its centre, east of ICRS north; NaN for any other shape."""
        if not (isinstance(self.shape, Sector) and self.grid.on_sky and np.isfinite(self.shape.middle_deg)):
            return np.nan
        angle, (x, y) = np.radians(self.shape.middle_deg), self.centre
        centre, tip = self.grid.position(x + np.array([0, np.cos(angle)]), y + np.array([0, np.sin(angle)]))
        return round(float(centre.position_angle(tip).deg), 2) % 360

    def holds(self, positions: SkyCoord) -> np.ndarray:
        """Returns a mask (position) of the sky positions that lie inside."""
        from regions import PixCoord

        if self.shape is None:
            return np.zeros(len(positions), bool)
        pixels = PixCoord(*self.grid.wcs.world_to_pixel(positions))
        inside = np.isfinite(pixels.x + pixels.y) & self.shape.contains(pixels)
        for hole in self.holes:
            inside &= ~hole.contains(pixels)
        return inside

    def bounds(self, box: Block) -> Block | None:
        """Returns the part of `box` within its bounding box, or None if they do not overlap."""
        return None if self.shape is None else _bounds(self.shape).overlap(box)

    def leaves(self, box: Block) -> bool:
        """Whether it reaches beyond `box` by over a pixel."""
        whole = _bounds(self.shape)
        return any(
            span.start < limit.start - 1 or span.stop > limit.stop + 1 for span, limit in zip(whole, box, strict=True)
        )

    def covers(self, block: Block) -> np.ndarray:
        """Returns a mask (y, x) of the block's pixels that lie inside."""
        inside = _covers(self.shape, block)
        for hole in self.holes if inside.any() else ():
            inside &= ~_covers(hole, block)
        return inside


def _in_frame_of(grid: SkyGrid, region: Any) -> Any:
    """Moves a region to the grid's frame, since `regions` counts every angle from the north of that."""
    if not hasattr(region, "angle"):
        return region
    north = region.center.directional_offset_by(0 * units.deg, 1 * units.arcsec)
    centre, north = (point.transform_to(wcs_to_celestial_frame(grid.wcs)) for point in (region.center, north))
    return region.copy(center=centre, angle=region.angle + centre.position_angle(north))


def _from_diagonal(box: Any) -> Any:
    """Builds a CRTF box from its diagonal. Its sides follow the coordinates that it is given in."""
    from regions import PixCoord, PixelRegion, PolygonSkyRegion, RectanglePixelRegion

    if isinstance(box, PixelRegion):
        corners = np.array([box.start.xy, box.end.xy])
        return RectanglePixelRegion(PixCoord(*corners.mean(0)), *np.ptp(corners, axis=0))
    ends = SkyCoord([box.start, box.end]).spherical
    return PolygonSkyRegion(SkyCoord(ends.lon[[0, 0, 1, 1]], ends.lat[[0, 1, 1, 0]], frame=box.start.frame))


def _plane_at(region: Any) -> SkyGrid:
    """A zenithal equidistant projection about a region's middle, on which a circle of any size is exact."""
    points = next(getattr(region, name) for name in ("center", "vertices", "start") if hasattr(region, name))
    if hasattr(points, "xy"):
        raise ValueError("its regions are in pixels, which spectra have not")
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.cdelt, wcs.wcs.crpix = ["RA---ARC", "DEC--ARC"], [-1 / 3600, 1 / 3600], [1, 1]
    wcs.wcs.crval = mean_direction_deg(points.icrs.cartesian.xyz.value.reshape(3, -1).T)
    return SkyGrid(wcs, (1, 1))


def _in_pixels(region: Any, grid: SkyGrid) -> Any:
    """Converts a region to the `shape` of an `Area`."""
    shape, cut = _whole_in_pixels(region, grid), getattr(region, "cut", None)
    return Sector.of(shape, cut, region.center, grid) if cut and shape is not None else shape


def _whole_in_pixels(region: Any, grid: SkyGrid) -> Any:
    from regions import PixelRegion

    region = _from_diagonal(region) if region.meta.get("type") == "box" else region
    region.meta["include"] = True  # or it would contain all but itself
    if not isinstance(region, PixelRegion):
        if not grid.on_sky:
            raise ValueError("its regions are on the sky, but the images have no sky WCS")
        points = (getattr(region, name) for name in ("center", "vertices") if hasattr(region, name))
        # Far round the sky a projection may have no pixel at all, or fold it back onto the image.
        if any(
            (grid.centre.separation(point.icrs).deg > 90).any() or np.isnan(point.to_pixel(grid.wcs)).any()
            for point in points
        ):
            return None
        with warnings.catch_warnings(action="ignore"):
            region = _in_frame_of(grid, region).to_pixel(grid.wcs)
    return region


def _areas(regions: list[Any], grid: SkyGrid | None, holes_in_order: bool) -> list[Area]:
    from regions import PixCoord, RectanglePixelRegion

    included = [place for place, region in enumerate(regions) if region.meta.get("include", True)]
    excluded = sorted(set(range(len(regions))) - set(included))

    @cache
    def holes(plane: SkyGrid) -> dict[int, Any]:
        return {place: shape for place in excluded if (shape := _in_pixels(regions[place], plane)) is not None}

    if not included:
        if grid is None:
            raise ValueError("it holds only excluded regions")
        whole = RectanglePixelRegion(PixCoord(*(np.array(grid.shape[::-1]) - 1) / 2), *grid.shape[::-1])
        return [Area("1", whole, grid, tuple(holes(grid).values()))]
    areas = []
    for number, place in enumerate(included, 1):
        name, plane = regions[place].meta["label"] or str(number), grid or _plane_at(regions[place])
        cut_out = tuple(hole for at, hole in holes(plane).items() if at > place or not holes_in_order)
        areas.append(Area(name, _in_pixels(regions[place], plane), plane, cut_out))
    return areas


def read_areas(path: Path, key: str, grid: SkyGrid | None) -> list[Area]:
    """Reads the regions that include pixels, less those that exclude them. Raises `InputError`, which names `key`.

    An excluded region cuts into all others in DS9, and into those before it in CRTF. Alone, it cuts the whole image.
    Without a `grid`, they must be on the sky.
    """
    try:
        regions = read_regions(path, grid, physical_is_image=True)
        if not (kept := [region for region in regions if region.meta.get("type") != "ann"]):
            raise ValueError("it holds only annotations, which have no area")
        areas = _areas(kept, grid, region_format(path) == "crtf")
    except ValueError as error:
        raise InputError(
            f"{key} = {path} cannot be read as a DS9 or CRTF region file: {' '.join(str(error).split())[:300]}. "
            f"Save circles, ellipses, boxes, polygons, annuli or pandas, {'in pixels or ' * bool(grid)}in a "
            "celestial frame."
        ) from error
    if len(kept) < len(regions):
        log.info("%s: %d annotations have no area, and are skipped.", path.name, len(regions) - len(kept))
    return areas


def read_apertures(pattern: str, grid: SkyGrid | None) -> list[Area]:
    """Reads the regions of all the files that the key `apertures` names.

    Args:
        pattern: The value of that key.
        grid: That of the input images; or None for spectra, whose regions must be on the sky.

    Raises:
        InputError: If a file cannot be read.
    """
    return [area for path in find_files(pattern, "apertures") for area in read_areas(path, "apertures", grid)]
