"""Sky coordinates as tables and people write them: decimal, or sexagesimal in hours or degrees."""

import re
import warnings
from typing import Any

import numpy as np
from astropy.coordinates import Angle, IllegalSecondWarning, SkyCoord

from .text_table import as_floats

# The units that titles state, by astropy's names. A frame in their place states none.
_UNITS = {
    "": r"|j?2000(\.0)?|icrs|fk5",
    "deg": r'deg.*|\u00b0|"?d+:?m+:?s+(\.s*)?"?',
    "hourangle": r'h|hrs?|hours?|hourangle|"?h+:?m+:?s+(\.s*)?"?',
    "rad": "rad.*",
}


def cell_text(cell: object) -> str:
    """Returns a cell of any type as text, which is empty for a blank."""
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    return "" if cell is None or cell is np.ma.masked else " ".join(text.split())


def degrees(cells: Any, written_unit: str, is_ra: bool) -> np.ndarray:
    """Converts the cells of one column to degrees, with NaN for blanks.

    Raises `ValueError`, a `Warning` or a `UnitsError`.

    A unit in a cell or in `written_unit` holds. Without one, a right ascension in several parts is in hours, and all
    else in degrees.
    """
    unit = next((name for name, pattern in _UNITS.items() if re.fullmatch(pattern, written_unit.lower())), written_unit)
    try:
        return Angle(as_floats(cells), unit or "deg").deg
    except ValueError:
        texts = [
            cell_text(cell).partition(" #")[0].replace("\u2212", "-").replace("\u2032\u2032", '"') for cell in cells
        ]
    if wrong := [text for text in texts if "," in text]:
        raise ValueError(f"{wrong[0]!r} needs a decimal point")
    # CASA and PyBDSF write a declination as -30.15.2.5.
    texts = [re.sub(r"^([-+]?\d+)\.(\d+)\.(\d)", r"\1:\2:\3", text) for text in texts]
    given = [text for text in texts if re.search(r"\d", text)]
    hours = {is_ra and not unit and bool(re.search(r"\d[:h ]\s*\d", text)) and "d" not in text for text in given}
    if len(hours) > 1:
        raise ValueError("it mixes hours and degrees")
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", IllegalSecondWarning)  # 59.9999 seconds are rounded to 60
        parsed = iter(Angle(given or ["0"], "hourangle" if True in hours else unit or "deg").deg)
    return np.array([next(parsed) if re.search(r"\d", text) else np.nan for text in texts])


def sky_position(position: str) -> SkyCoord:
    """Parses a typed ICRS position such as '90.43d -39.99d'. Raises `ValueError`, a `Warning` or a `UnitsError`."""
    if len(words := position.replace(",", " ").split()) not in (2, 6):
        raise ValueError("it is not two values")
    ra, dec = " ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])
    position_deg = np.r_[degrees([ra], "", is_ra=True), degrees([dec], "", is_ra=False)]
    if not np.isfinite(position_deg).all():
        raise ValueError("it is not two numbers")
    return SkyCoord(*position_deg, unit="deg")
