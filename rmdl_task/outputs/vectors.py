"""Magnetic-field vectors: choosing them, and writing them as DS9 and CRTF line regions."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy import units
from astropy.coordinates import SkyCoord

from .maps import Maps

MAX_VECTORS = 5000
MAX_ANGLE_ERR_DEG = 20.0
# A map of angles, that of their errors, and the turn in degrees from them to the field.
_ANGLES = (
    ("pool_b_angle", "pool_pol_angle_err", 0),
    ("unet_b_angle", "unet_pol_angle_err", 0),
    ("polAngle0Fit_deg", "dPolAngle0Fit_deg", 90),
)


@dataclass(frozen=True)
class Vectors:
    """The two ends of each line, in ICRS. Being on the sky, they are right for any rotation of the image."""

    start: SkyCoord
    end: SkyCoord


def has_angles(maps: Maps) -> bool:
    """Whether the run made a map of angles from which field vectors can be drawn."""
    return any(name in maps for name, *_ in _ANGLES)


def field_vectors(maps: Maps, spacing_pixels: int) -> Vectors:
    """Chooses the vectors, from the first of `_ANGLES` that the run made. Too many are spaced more widely."""
    name, error, turn_deg = next(angles for angles in _ANGLES if angles[0] in maps)
    side = max(1, min(2000, max(maps.shape) // spacing_pixels))
    while (good := maps.overview(error, side) < MAX_ANGLE_ERR_DEG).sum() > MAX_VECTORS:
        side = int(0.8 * side)
    step, grid = maps.step_for(side), maps.grid
    y, x = np.nonzero(good)
    # Angles are measured from the north of the image's own frame, so the ends are found in that frame.
    centre = grid.wcs.pixel_to_world(step * x, step * y)
    angle = (maps.overview(name, side)[good].astype(float) + turn_deg) * units.deg
    half = 0.45 * step * grid.pixel_deg * units.deg
    return Vectors(
        *(centre.directional_offset_by(angle + turn, half).icrs for turn in (0 * units.deg, 180 * units.deg))
    )


def write_regions(vectors: Vectors, ds9_path: Path, crtf_path: Path) -> None:
    """Writes a line region for each vector, in ICRS, for DS9 and for CASA and CARTA."""
    # The library `regions` takes over 2 ms a line, which would be half the time of a large run. The tests read with it.
    rows = np.transpose([angle.deg for end in (vectors.start, vectors.end) for angle in (end.ra, end.dec)]).tolist()
    ds9 = ["# Region file format: DS9", "global color=white", "icrs"]
    ds9 += ["line({:.7f},{:.7f},{:.7f},{:.7f})".format(*row) for row in rows]
    crtf = ["#CRTFv0", "global coord=ICRS"]
    crtf += ["line[[{:.7f}deg, {:.7f}deg], [{:.7f}deg, {:.7f}deg]], color=white".format(*row) for row in rows]
    for path, lines in ((ds9_path, ds9), (crtf_path, crtf)):
        path.write_text("\n".join(lines) + "\n", encoding="ascii")
