"""Positions that the user gives: a table of them, or one typed in the parset."""

import csv
import re
import warnings
from pathlib import Path

import numpy as np
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.table import Table

from ..errors import InputError
from .cubes.sky import SkyGrid
from .text import read_lines

_TITLES = {
    "ra": r"_?ra(j2000|deg|icrs|degcont)?",
    "dec": r"_?dec?(j2000|deg|icrs|degcont)?",
    "name": "name|id|source|sourcename|catid",
}


def _find_columns(titles: list[str]) -> dict[str, int]:
    plain = [re.sub(r"[^a-z0-9]", "", title.lower()) for title in titles]
    found = {
        key: [at for at, title in enumerate(plain) if re.fullmatch(pattern, title)] for key, pattern in _TITLES.items()
    }
    return {key: places[0] for key, places in found.items() if places}


def _text_columns(path: Path) -> dict[str, list]:
    """The row of titles decides the separator, because names may hold any other."""
    lines = [line for line in read_lines(path) if line.strip(" \t,;")]
    for number, line in enumerate(lines):
        separator = next((mark for mark in ";\t|," if mark in line), " ")
        table = (row.strip(" ") for row in (line.lstrip("# "), *lines[number + 1 :]) if not row.startswith("#"))
        reader = csv.reader(table, delimiter=separator, skipinitialspace=True)
        titles = next(reader)
        if {"ra", "dec"} <= set(columns := _find_columns(titles)):
            rows = list(reader)
            if odd := [row for row in rows if len(row) != len(titles)]:
                raise ValueError(f"the row {odd[0]} has not {len(titles)} cells")
            # VizieR puts a row of units and a row of dashes under the titles.
            while (
                rows
                and re.fullmatch(r'[\s(\["-]*(deg\w*|h:m:s)?[)\]"]*', rows[0][columns["ra"]])
                and rows[0][columns["ra"]]
            ):
                rows.pop(0)
            if blank := [row for row in rows if not all(re.search(r"\d", row[columns[key]]) for key in ("ra", "dec"))]:
                raise ValueError(f"the row {blank[0]} has no position")
            return {key: [row[at].strip() for row in rows] for key, at in columns.items()}
    return {}


def _sky(ra: list | units.Quantity, dec: list | units.Quantity) -> SkyCoord:
    """A right ascension in three parts is in hours; a single number is in degrees."""
    hours = {isinstance(value, str) and bool(re.search(r"\d[:h ]\s*\d", value)) for value in ra}
    if len(hours) > 1:
        raise ValueError("it mixes hours and degrees")
    with warnings.catch_warnings(action="error"):
        return SkyCoord(ra, dec, unit=("hourangle" if True in hours else "deg", "deg"))


def read_positions(file: str) -> tuple[list[str], SkyCoord]:
    """Names and ICRS positions."""
    path = Path(file)
    try:
        if path.suffix.lower() in (".fits", ".fit", ".xml", ".vot", ".ecsv"):
            table = Table.read(path)
            table.convert_bytestring_to_unicode()
            found = {key: table.columns[at] for key, at in _find_columns(table.colnames).items()}
            columns = {
                key: column.quantity if column.unit and column.dtype.kind == "f" else column.tolist()
                for key, column in found.items()
            }
        else:
            columns = _text_columns(path)
        if not {"ra", "dec"} <= set(columns) or not len(columns["ra"]):
            raise ValueError("it has no rows under columns named ra and dec")
        positions = _sky(columns["ra"], columns["dec"])
        if not np.isfinite(positions.ra.deg + positions.dec.deg).all():
            raise ValueError("a position is blank")
    except (OSError, ValueError, TypeError, Warning, csv.Error, units.UnitsError) as error:
        raise InputError(
            f"positions = {path} cannot be used: {error}. Give ra and dec in degrees or as hh:mm:ss and dd:mm:ss."
        ) from error
    return [" ".join(str(name).split()) for name in columns.get("name", range(1, len(positions) + 1))], positions


def pixel_of(position: str, grid: SkyGrid) -> tuple[int, int]:
    """(x, y) in the products, of a pixel such as '120 45' or a position such as '90.43d -39.99d'."""
    words = position.replace(",", " ").split()
    try:
        if len(words) != 2:
            raise ValueError("it is not two values")
        if all(word.isdecimal() for word in words):
            x, y = map(int, words)
        elif grid.on_sky:
            x, y = (round(float(value)) for value in grid.wcs.world_to_pixel(_sky([words[0]], [words[1]])[0]))
        else:
            raise ValueError("the images have no sky WCS")
        if not (0 <= x < grid.shape[1] and 0 <= y < grid.shape[0]):
            raise ValueError(f"it is pixel {x} {y}, outside the {grid.shape[1]} x {grid.shape[0]} map")
    except (ValueError, Warning, units.UnitsError) as error:
        raise InputError(
            f"The position {position!r} is refused: {error}. Give a pixel, 120 45, or an ICRS position, 90.43d -39.99d."
        ) from error
    return x, y
