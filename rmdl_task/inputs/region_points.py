"""The positions that a DS9 or CRTF region file marks."""

from pathlib import Path

import numpy as np
from astropy.coordinates import SkyCoord

from .cubes.sky import SkyGrid
from .region_file import read_regions


def read_region_points(path: Path, grid: SkyGrid | None) -> tuple[list[str], SkyCoord]:
    """Reads the text, or else the number from 1, and the ICRS centre of each region. Pixels are those of `grid`.

    Raises `ValueError`.
    """
    from regions import PixelRegion

    regions = read_regions(path, grid)
    centres = []
    for number, region in enumerate(regions, 1):
        if region.meta.get("type") == "box":
            start, end = region.start, region.end
            on_sky = not isinstance(region, PixelRegion)
            region.center = _midpoint(start, end) if on_sky else type(start)(*np.mean([start.xy, end.xy], 0))
        if not hasattr(region, "center") or not region.meta.get("include", True) or getattr(region, "cut", None):
            raise ValueError(
                f"region {number} is excluded, is a sector, or has no centre as a point, circle or ellipse has"
            )
        if not isinstance(region, PixelRegion):
            centres.append(region.center)
        elif grid is not None:
            centres.append(grid.wcs.pixel_to_world(*region.center.xy))
        else:
            raise ValueError(f"region {number} is in pixels")
    return [region.meta["label"] or str(number) for number, region in enumerate(regions, 1)], _joined(centres)


def _midpoint(start: SkyCoord, end: SkyCoord) -> SkyCoord:
    return start.directional_offset_by(start.position_angle(end), start.separation(end) / 2)


def _joined(centres: list[SkyCoord]) -> SkyCoord:
    """Converts positions to ICRS frame by frame, because transforming one takes as long as thousands."""
    ra_dec_deg = np.empty((2, len(centres)))
    frames = [repr(centre.frame.replicate_without_data()) for centre in centres]
    for frame in set(frames):
        rows = [row for row, row_frame in enumerate(frames) if row_frame == frame]
        angles = np.array([(centres[row].data.lon.deg, centres[row].data.lat.deg) for row in rows]).T
        where = SkyCoord(*angles, unit="deg", frame=centres[rows[0]].frame.replicate_without_data()).icrs
        ra_dec_deg[:, rows] = where.ra.deg, where.dec.deg
    return SkyCoord(*ra_dec_deg, unit="deg")
