"""Positions that the user gives: a table of them, or one typed in the parset."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units
from astropy.coordinates import Angle, SkyCoord
from astropy.io.registry import IORegistryError
from astropy.table import Column, Table

from ..errors import InputError
from . import region_file, region_points
from .cubes.sky import SkyGrid
from .text_table import MAX_HEADINGS, read_lines, separator_of, split_lines, without_comment_mark
from .titles import cells_of, split_unit

_FORMATS = {
    **dict.fromkeys((".fits", ".fit"), "fits"),
    **dict.fromkeys((".xml", ".vot", ".votable"), "votable"),
    ".ecsv": "ascii.ecsv",
    **dict.fromkeys((".hdf5", ".h5"), "hdf5"),
    ".ipac": "ascii.ipac",
    ".mrt": "ascii.mrt",
}
# Longitude, latitude and frame, as patterns of titles without their punctuation. The first that a table has is used.
_COORDINATES = (
    (r"ra(j2000|icrs)?(deg(cont)?)?|rightascension", r"dec?(j2000|icrs)?(deg(cont)?)?|declination", "icrs"),
    (r"ra(hms(cont)?|str)", r"dec?(dms(cont)?|str)", "icrs"),
    (r"alpha(j2000|icrs)?|ra(peak|centre|center|mean)", r"delta(j2000|icrs)?|dec(peak|centre|center|mean)", "icrs"),
    (r"(glon|l)(deg)?", r"(glat|b)(deg)?", "galactic"),
)
# Selavy's, PyBDSF's (Source_id repeats in its list of Gaussians) and Aegean's.
# The first that tells all rows apart is used.
_IDENTIFIERS = (
    *(("componentid",), ("componentname",), ("sourcename",), ("catid",), ("sourceid",), ("gausid",), ("uuid",)),
    *(("island", "source"), ("islandid",), ("id",), ("source",), ("sourcenumber",), ("objectid",), ("object",)),
)
_UNIT_CELL = re.compile(r'[\s(\["-]*(deg\w*|rad\w*|hours?|h|h:m:s|d:m:s)?[)\]"]*')


def _plain(title: str) -> str:
    return re.sub(r"^col_|[^a-z0-9]", "", split_unit(title)[0].lower())


def _coordinate_places(titles: list[str]) -> tuple[int, int, str] | None:
    plain = list(map(_plain, titles))
    for *patterns, frame in _COORDINATES:
        places = [[at for at, title in enumerate(plain) if re.fullmatch(pattern, title)] for pattern in patterns]
        if all(places):
            return places[0][0], places[1][0], frame
    return None


def _places_by_ucd(table: Table) -> tuple[int, int, str] | None:
    """A VOTable says what its columns mean, whatever they are called."""
    meanings = [str(column.info.meta.get("ucd", "")).lower() for column in table.itercols()]
    for ending in (";meta.main", ""):
        if {f"pos.eq.ra{ending}", f"pos.eq.dec{ending}"} <= set(meanings):
            return meanings.index(f"pos.eq.ra{ending}"), meanings.index(f"pos.eq.dec{ending}"), "icrs"
    return None


def _text_table(path: Path) -> Table:
    """All cells as text, so that a name such as 007 stays as it is. The titles decide the separator."""
    lines = read_lines(path)
    headings = {number: cells_of(path, line[:10_000]) for number, line in enumerate(lines[:MAX_HEADINGS], 1)}
    found = [(number, places) for number, titles in headings.items() if (places := _coordinate_places(titles))]
    if not found:
        return Table()
    # A remark above the titles may mention ra and dec too; titles that are repeated below belong to joined files.
    start, (longitude, latitude, _) = next(entry for entry in found if headings[entry[0]] == headings[found[-1][0]])
    titles, separator = headings[start], separator_of(without_comment_mark(lines[start - 1]))
    below = {
        number: line
        for number, line in enumerate(lines[start:], start + 1)
        if line.strip(' \t,;"') and not line.lstrip().startswith("#") and line != lines[start - 1]
    }
    rows = dict(zip(below, split_lines(path, list(below.values()), separator), strict=True))
    if _plain(titles[-1]) == "comment" and separator == " ":  # Selavy's last column is blank, or free text
        titles, rows = titles[:-1], {number: cells[: len(titles) - 1] for number, cells in rows.items()}
    stated = {at: split_unit(titles[at])[1] for at in (longitude, latitude)}
    kept: list[list[str]] = []
    for number, cells in rows.items():
        if len(cells) != len(titles):
            raise ValueError(f"line {number} has {len(cells)} cells under {len(titles)} titles")
        # VizieR puts a row of units and a row of dashes under the titles.
        if not kept and cells[longitude] and (unit := _UNIT_CELL.fullmatch(cells[longitude])):
            stated = {at: stated[at] or (cells[at].strip('()[]"') if unit[1] else "") for at in stated}
        elif not all(re.search(r"\d", cells[at]) for at in stated):
            raise ValueError(f"line {number} has no position")
        else:
            kept.append(cells)
    table = Table()
    for at, title in enumerate(titles):
        if title and title not in table.colnames:
            table[title] = Column([cells[at] for cells in kept], dtype=object, meta={"unit": stated.get(at, "")})
    return table


def _angles(values: Any, unit: str, is_ra: bool) -> Angle:
    """A right ascension in three parts is in hours. A single number is in `unit`, or without one in degrees."""
    if np.ma.is_masked(values):
        raise ValueError("a position is blank")
    unit = unit.lower()
    unit = "hourangle" if re.fullmatch(r"h|hr|hours?", unit) else "rad" if unit.startswith("rad") else unit
    if not unit or re.fullmatch(r'deg.*|j2000|icrs|"?[hd]+:?m+:?s+"?', unit):
        unit = "deg"
    try:
        return Angle(np.asarray(values, float), unit)
    except ValueError:
        texts = [_text(value).replace("\u2212", "-") for value in values]
    if wrong := [text for text in texts if "," in text]:
        raise ValueError(f"{wrong[0]!r} needs a decimal point")
    # CASA writes a declination as -30.15.20.5.
    texts = [re.sub(r"^([-+]?\d+)\.(\d\d)\.(\d\d)", r"\1:\2:\3", text) for text in texts]
    hours = {is_ra and bool(re.search(r"\d[:h ]\s*\d", text)) and "d" not in text for text in texts}
    if len(hours) > 1:
        raise ValueError("it mixes hours and degrees")
    with warnings.catch_warnings(action="error"):
        return Angle(texts, "hourangle" if True in hours else unit)


def _positions(table: Table) -> SkyCoord:
    if stored := [column for column in table.itercols() if isinstance(column, SkyCoord)]:
        return stored[0].icrs
    if not len(table) or not (places := _coordinate_places(table.colnames) or _places_by_ucd(table)):
        raise ValueError("it has no rows under columns named ra and dec")
    *columns, frame = table.columns[places[0]], table.columns[places[1]], places[2]
    longitude, latitude = (
        _angles(column, str(column.unit or column.meta.get("unit", "")), frame == "icrs" and column is columns[0])
        for column in columns
    )
    if not np.isfinite(longitude.deg + latitude.deg).all():
        raise ValueError("a position is blank")
    if (np.abs(longitude.deg) > 360).any():
        raise ValueError(f"{np.abs(longitude.deg).max():g} degrees is more than a full circle")
    return SkyCoord(longitude, latitude, frame=frame).icrs


def _text(cell: object) -> str:
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else "" if cell is None else str(cell)
    return " ".join(text.split())


def _names(table: Table) -> list[str]:
    columns = {_plain(title): table[title] for title in reversed(table.colnames)}

    def joined(titles: tuple[str, ...]) -> list[str]:
        rows = zip(*([*map(_text, columns[title].tolist())] for title in titles), strict=True)
        return ["_".join(row) for row in rows]

    if "name" in columns:
        return joined(("name",))
    candidates = [joined(titles) for titles in _IDENTIFIERS if set(titles) <= set(columns)]
    distinct = [names for names in candidates if len(set(names) - {""}) == len(names)]
    return [*distinct, *candidates, [str(number) for number in range(1, len(table) + 1)]][0]


def _read_table(path: Path) -> Table:
    kind = _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
    # That ending is IPAC's, but people give it to any table.
    if path.suffix.lower() == ".tbl" and read_lines(path)[0].startswith(("\\", "|")):
        kind = "ascii.ipac"
    if not kind:
        return _text_table(path)
    with warnings.catch_warnings(action="ignore"):
        # Selavy's columns have an ID as well as a name.
        return Table.read(
            path, format=kind, **({"use_names_over_ids": True, "table_id": 0} if kind == "votable" else {})
        )


def read_positions(file: str, key: str = "positions", grid: SkyGrid | None = None) -> tuple[list[str], SkyCoord]:
    """The name and the ICRS position of each row of a table, or each region of a region file, in its order.

    Names come from a column called name, or else from a source finder's identifiers, or else count from 1.
    `key` names the file in messages, and `grid` is that of regions in pixels.
    """
    path = Path(file)
    try:
        if region_file.region_format(path):
            return region_points.read_region_points(path, grid)
        positions = _positions(table := _read_table(path))
    except (OSError, ValueError, TypeError, Warning, IORegistryError, units.UnitsError) as error:
        raise InputError(
            f"{key} = {path} cannot be used: {str(error).rstrip('.')}. "
            "Give ra and dec in degrees or as hh:mm:ss and dd:mm:ss."
        ) from error
    return _names(table), positions


def sky_position(position: str) -> SkyCoord:
    """Of a typed ICRS position such as '90.43d -39.99d'. Raises `ValueError`, a `Warning` or a `UnitsError`."""
    if len(words := position.replace(",", " ").split()) != 2:
        raise ValueError("it is not two values")
    return SkyCoord(_angles(words[:1], "", is_ra=True), _angles(words[1:], "", is_ra=False))[0]


def pixel_of(position: str, grid: SkyGrid) -> tuple[int, int]:
    """(x, y) in the products, of a pixel such as '120 45' or a position such as '90.43d -39.99d'."""
    words = position.replace(",", " ").split()
    try:
        if len(words) == 2 and all(word.isdecimal() for word in words):
            x, y = map(int, words)
        elif grid.on_sky:
            x, y = (round(float(value)) for value in grid.wcs.world_to_pixel(sky_position(position)))
        else:
            raise ValueError("the images have no sky WCS")
        if not (0 <= x < grid.shape[1] and 0 <= y < grid.shape[0]):
            raise ValueError(f"it is pixel {x} {y}, outside the {grid.shape[1]} x {grid.shape[0]} map")
    except (ValueError, Warning, units.UnitsError) as error:
        raise InputError(
            f"The position {position!r} is refused: {error}. Give a pixel, 120 45, or an ICRS position, 90.43d -39.99d."
        ) from error
    return x, y
