"""The pixels that the regions of a DS9 or CRTF file cover."""

import logging
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.wcs.utils import wcs_to_celestial_frame

from ..errors import InputError
from ..imaging.blocks import Block
from .cubes.sky import SkyGrid
from .region_file import read_regions, region_format

log = logging.getLogger(__name__)


def _bounds(shape: Any) -> Block:
    box = shape.bounding_box
    return Block(slice(box.iymin, max(box.iymax, box.iymin + 1)), slice(box.ixmin, max(box.ixmax, box.ixmin + 1)))


def _covers(shape: Any, block: Block) -> np.ndarray:
    """The pixels whose centres lie inside. A point, or a shape that is under a pixel, covers the one that it is in."""
    from regions import PixCoord

    found = np.zeros(block.shape, bool)
    if part := _bounds(shape).overlap(block):
        y, x = np.mgrid[part]
        inside = shape.contains(PixCoord(x, y)) if shape.area else np.zeros_like(x, bool)
        if shape.area <= 1 and hasattr(shape, "center"):
            inside |= (np.floor(shape.center.x + 0.5) == x) & (np.floor(shape.center.y + 0.5) == y)
        found[part.within(block)] = inside
    return found


@dataclass(frozen=True, eq=False)
class Area:
    """Pixels are those of the input images."""

    name: str
    shape: Any  # a `PixelRegion`; or None, for one on the far side of the sky
    holes: tuple = ()

    def bounds(self, box: Block) -> Block | None:
        """The part of `box` that it can cover."""
        return None if self.shape is None else _bounds(self.shape).overlap(box)

    def leaves(self, box: Block) -> bool:
        """Whether it reaches beyond `box` by over a pixel."""
        whole = _bounds(self.shape)
        return any(own.start < its.start - 1 or own.stop > its.stop + 1 for own, its in zip(whole, box, strict=True))

    def covers(self, block: Block) -> np.ndarray:
        found = _covers(self.shape, block)
        for hole in self.holes if found.any() else ():
            found &= ~_covers(hole, block)
        return found


def _in_frame_of(grid: SkyGrid, region: Any) -> Any:
    """`regions` counts an angle from the north of the image's frame, whichever frame the region is in."""
    if not hasattr(region, "angle"):
        return region
    north = region.center.directional_offset_by(0 * units.deg, 1 * units.arcsec)
    centre, north = (point.transform_to(wcs_to_celestial_frame(grid.wcs)) for point in (region.center, north))
    return region.copy(center=centre, angle=region.angle + centre.position_angle(north))


def _from_diagonal(box: Any) -> Any:
    """A CRTF box, whose sides follow the coordinates that it is given in."""
    from regions import PixCoord, PixelRegion, PolygonSkyRegion, RectanglePixelRegion

    if isinstance(box, PixelRegion):
        corners = np.array([box.start.xy, box.end.xy])
        return RectanglePixelRegion(PixCoord(*corners.mean(0)), *np.ptp(corners, axis=0))
    ends = SkyCoord([box.start, box.end]).spherical
    return PolygonSkyRegion(SkyCoord(ends.lon[[0, 0, 1, 1]], ends.lat[[0, 1, 1, 0]], frame=box.start.frame))


def _in_pixels(region: Any, grid: SkyGrid) -> Any:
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


def read_areas(path: Path, key: str, grid: SkyGrid) -> list[Area]:
    """The regions that include pixels, less those that exclude them. Raises `InputError`, which names `key`.

    An excluded region cuts into all others in DS9, and into those before it in CRTF. Alone, it cuts the whole image.
    """
    from regions import PixCoord, RectanglePixelRegion

    try:
        marks = read_regions(path, grid, physical_is_image=True)
        kept = [
            (each.meta["label"], each.meta.get("include", True), each)
            for each in marks
            if each.meta.get("type") != "ann"
        ]
        if not kept:
            raise ValueError("it holds only annotations, which have no area")
        names, included, shapes = zip(*((*own, _in_pixels(region, grid)) for *own, region in kept), strict=True)
    except ValueError as error:
        raise InputError(
            f"{key} = {path} cannot be read as a DS9 or CRTF region file: {' '.join(str(error).split())[:300]}. "
            "Save circles, ellipses, boxes, polygons or annuli, in pixels or in a celestial frame."
        ) from error
    if len(kept) < len(marks):
        log.info("%s: %d annotations have no area, and are skipped.", path.name, len(marks) - len(kept))
    holes = [(place, shape) for place, shape in enumerate(shapes) if not included[place] and shape is not None]
    if not any(included):
        whole = RectanglePixelRegion(PixCoord(*(np.array(grid.shape[::-1]) - 1) / 2), *grid.shape[::-1])
        return [Area("1", whole, tuple(hole for _, hole in holes))]
    in_order = region_format(path) == "crtf"
    return [
        Area(
            names[place] or str(number), shapes[place], tuple(hole for at, hole in holes if at > place or not in_order)
        )
        for number, place in enumerate(np.flatnonzero(included), 1)
    ]
