"""The positions that a DS9 or CRTF region file marks."""

import re
import warnings
from pathlib import Path

import numpy as np
from astropy.coordinates import SkyCoord

from .cubes.sky import SkyGrid
from .text_table import read_lines

_BY_ENDING = {".reg": "ds9", ".ds9": "ds9", ".crtf": "crtf"}
_BY_FIRST_LINE = {b"# Region file format: DS9": "ds9", b"#CRTF": "crtf"}
_POINT_STYLE = re.compile(r"(?m)(?:^|(?<=;))\s*(?:cross|x|circle|box|boxcircle|diamond|arrow) +(?=point\b)")


def region_format(path: Path) -> str | None:
    """Its name in `regions`, or None if the file is no region file."""
    with path.open("rb") as file:
        first = file.read(100)
    marked = (kind for mark, kind in _BY_FIRST_LINE.items() if mark in first.split(b"\n")[0])
    return next(marked, _BY_ENDING.get(path.suffix.lower()))


def read_region_points(path: Path, grid: SkyGrid | None) -> tuple[list[str], SkyCoord]:
    """The text, or else the number from 1, and the ICRS centre of each region. Pixels are those of `grid`.

    Raises `ValueError`, or the `Warning` with which `regions` would skip a line.
    """
    from regions import PixelRegion, Regions

    # DS9 also takes a point's style before the word, which `regions` does not.
    text = _POINT_STYLE.sub("", "\n".join(read_lines(path)))
    with warnings.catch_warnings(action="error"):
        found = Regions.parse(text, region_format(path))
    if not len(found):
        raise ValueError("it holds no regions")
    centres = []
    for number, region in enumerate(found, 1):
        if not hasattr(region, "center") or not region.meta.get("include", True):
            raise ValueError(f"region {number} is excluded or has no centre, as a point, circle or ellipse has")
        if not isinstance(region, PixelRegion):
            centres.append(region.center)
        elif grid is not None:
            centres.append(grid.wcs.pixel_to_world(*region.center.xy))
        else:
            raise ValueError(f"region {number} is in pixels")
    texts = [getattr(each, "text", "") or each.meta.get("text") or each.meta.get("label") or "" for each in found]
    return [text.strip() or str(number) for number, text in enumerate(texts, 1)], _joined(centres)


def _joined(centres: list[SkyCoord]) -> SkyCoord:
    """Frame by frame, because transforming one position takes as long as thousands."""
    ra_dec_deg, frames = (
        np.empty((2, len(centres))),
        [repr(centre.frame.replicate_without_data()) for centre in centres],
    )
    for frame in set(frames):
        rows = [row for row, own in enumerate(frames) if own == frame]
        angles = np.array([(centres[row].data.lon.deg, centres[row].data.lat.deg) for row in rows]).T
        where = SkyCoord(*angles, unit="deg", frame=centres[rows[0]].frame.replicate_without_data()).icrs
        ra_dec_deg[:, rows] = where.ra.deg, where.dec.deg
    return SkyCoord(*ra_dec_deg, unit="deg")
