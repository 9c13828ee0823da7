"""Positions that the user gives: a table of them, or one typed in the parset."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.wcs.utils import wcs_to_celestial_frame

from ..errors import InputError
from . import region_file, region_points
from .angles import cell_text, degrees, sky_position
from .cubes.sky import SkyGrid
from .table_file import read_table
from .text_table import Rows
from .titles import plain, shape_column, split_unit

_FRAME = "(j?2000|icrs)?"
# Pairs of `plain` titles, with their rank and frame. Only a whole pair counts, and the lowest rank that a table has.
_PAIRS = (
    (1, rf"ra{_FRAME}(deg(cont)?)?|rightascension", rf"dec?{_FRAME}(deg(cont)?)?|declination", "icrs"),
    (1, "rah", "de(c)?d", "icrs"),  # with RAm, RAs, DE-, DEm and DEs, as journals split them
    (3, "ra(hms(cont)?|str)", "dec?(dms(cont)?|str)", "icrs"),
    (3, "alpha(j2000|icrs)", "delta(j2000|icrs)", "icrs"),
    *((4, f"ra{word}", f"dec?{word}", "icrs") for word in ("peak", "cent(re|er|roid)", "mean")),
    (5, "glon(deg)?", "glat(deg)?", "galactic"),
    (5, "lon", "lat", "aegean"),  # which is Galactic in its tables
    (5, "xwcs", "ywcs", "image"),  # Caesar's, in the frame of the image
    (7, "alpha", "delta", "icrs"),
    (7, "l(deg)?", "b(deg)?", "galactic"),
)
_UCD_RANKS, _LOOSE_RANK = {";meta.main": 2, "": 6}, 7
_UCDS = (("pos.eq.ra", "pos.eq.dec", "icrs"), ("pos.galactic.lon", "pos.galactic.lat", "galactic"))
_SAME_PLACE_DEG = 2 / 3600  # the rounding of a printed position
# Your own, Selavy's, PyBDSF's (Source_id repeats in its list of Gaussians) and Aegean's.
_IDENTIFIERS = (
    *(("name",), ("componentid",), ("componentname",), ("sourcename",), ("catid",), ("sourceid",), ("gausid",)),
    *(("uuid",), ("island", "source"), ("islandid",), ("id",), ("source",), ("sourcenumber",), ("objectid",)),
    ("object",),
)
_SIGN = re.compile(r"(?i)dec?([-_]|_?sign)")
_ROWS_AT_ONCE = 5000
_HOW_TO_CHOOSE = "Say which they are, as in columns = [name=1, ra=my_ra, dec=my_dec], or with glon and glat."
Pair = tuple[int, int, str]  # the columns of longitude and latitude, and their frame


@lru_cache(1024)
def _kind_of(title: str) -> str:
    for _, *patterns, _ in _PAIRS:
        for kind, pattern in zip(("longitude", "latitude"), patterns, strict=True):
            if re.fullmatch(pattern, plain(title)):
                return kind
    return "name" if (plain(title),) in _IDENTIFIERS else shape_column(title)[0]


def _best_pairs(rows: Rows, grid: SkyGrid | None) -> list[Pair]:
    """Finds all pairs of position columns of the best rank. Raises `InputError` if there are none."""
    titles, ranked = list(map(plain, rows.titles)), []
    frames = {"aegean": "galactic" if {"island", "source"} <= set(titles) else None}
    frames["image"] = wcs_to_celestial_frame(grid.wcs).name if grid and grid.on_sky else None
    for rank, *patterns, frame in _PAIRS:
        places = ([at for at, title in enumerate(titles) if re.fullmatch(pattern, title)] for pattern in patterns)
        # Titles such as alpha and b have other uses, so they do not count beside an RA that is not understood.
        doubted = rank == _LOOSE_RANK and any(re.match(r"(?i)ra(?![a-z])", title) for title in rows.titles)
        if (known_frame := frames.get(frame, frame)) and not doubted:
            ranked += [(rank, (lon, lat, known_frame)) for lon, lat in zip(*places, strict=False)]
    ucds = [note.partition(" ")[0].lower() for note in rows.notes]
    for lon, lat, frame in _UCDS:
        for end, rank in _UCD_RANKS.items():
            places = ([at for at, ucd in enumerate(ucds) if ucd == name + end] for name in (lon, lat))
            ranked += [(rank, (*pair, frame)) for pair in zip(*places, strict=False)]  # type: ignore[misc]
    if not ranked:
        raise InputError(f"{rows.path} has {rows.listing()}, so no pair such as ra and dec is found. {_HOW_TO_CHOOSE}")
    return [pair for rank, pair in ranked if rank == min(ranked)[0]]


def _joined_parts(rows: Rows, at: int) -> list[str]:
    """The cells of RAh or DEd with their minutes, seconds and sign, as in -0:18:00.0."""
    stem, titles = plain(rows.titles[at])[:-1], list(map(plain, rows.titles))
    parts = [rows.columns[titles.index(stem + end)] for end in "ms" if stem + end in titles]
    signs = [rows.columns[column] for column, title in enumerate(rows.titles) if _SIGN.fullmatch(split_unit(title)[0])]
    texts = [":".join(filter(None, map(cell_text, cells))) for cells in zip(rows.columns[at], *parts, strict=True)]
    if stem == "ra":
        return texts
    if parts and not signs and any(cell == 0 for cell in rows.columns[at]):
        raise ValueError("a declination of 0 degrees has no sign, and there is no column DE-")
    return [cell_text(sign) + text for sign, text in zip(signs[0], texts, strict=True)] if signs else texts


def _icrs_deg(rows: Rows, pair: Pair) -> np.ndarray:
    """Reads one pair of columns as ICRS right ascension and declination, (2, row)."""
    *places, frame = pair
    lon_lat_deg = []
    for at in places:
        title, unit, cells = plain(rows.titles[at]), split_unit(rows.titles[at])[1], rows.columns[at]
        if re.fullmatch("rah|dec?d", title):
            cells, unit = _joined_parts(rows, at), "h" if title == "rah" else "deg"
        unit = unit or ("deg" if "deg" in title else "h" if "hms" in title else "")
        lon_lat_deg.append(degrees(cells, unit, is_ra=at == places[0] and frame != "galactic"))
    if (blank := ~np.isfinite(lon_lat_deg).all(0)).any():
        raise ValueError(f"{rows.place(int(blank.argmax()))} has no position")
    if (np.abs(lon_lat_deg[0]) > 360).any():
        raise ValueError(f"{np.abs(lon_lat_deg[0]).max():g} degrees is more than a full circle")
    if frame == "icrs" and rows.notes and re.search(r"\bB?1950\b", rows.notes[places[0]]):
        frame = "fk4"
    where = SkyCoord(*lon_lat_deg, unit="deg", frame=frame).icrs
    return np.stack([where.ra.deg, where.dec.deg])


def _positions_deg(rows: Rows, pairs: list[Pair]) -> np.ndarray:
    """Reads the positions (2, row) from the first pair. Raises `InputError` if another pair disagrees."""
    for line, cells in rows.commented.items():
        if re.match(r"#[^\s#]", cells[0]) and all(at and re.match(r"[-+]?\d", cells[at]) for at in pairs[0][:2]):
            raise InputError(
                f"{rows.path}, line {line} may be a comment, or the row of {cells[0]!r}. "
                "Put that name in double quotes, or a space after the #."
            )
    first, *others = (_icrs_deg(rows, pair) for pair in pairs)
    for pair, other in zip(pairs[1:], others, strict=True):
        if (SkyCoord(*first, unit="deg").separation(SkyCoord(*other, unit="deg")).deg > _SAME_PLACE_DEG).any():
            both = " and in ".join(f"{rows.titles[lon]}, {rows.titles[lat]}" for lon, lat, _ in (pairs[0], pair))
            raise InputError(f"{rows.path} has different positions in {both}. {_HOW_TO_CHOOSE}")
    return first


def _identifiers(rows: Rows) -> list[np.ndarray]:
    """Each column, or pair of columns, that could name the rows, as UTF-8; a column called name stands alone."""
    columns = {plain(title): cells for title, cells in zip(rows.titles[::-1], rows.columns[::-1], strict=True)}
    return [
        np.array(["_".join(map(cell_text, row)).encode() for row in zip(*map(columns.get, titles), strict=True)], bytes)
        for titles in (_IDENTIFIERS[:1] if "name" in columns else _IDENTIFIERS)
        if set(titles) <= set(columns)
    ]


def read_positions(
    file: str,
    key: str = "positions",
    grid: SkyGrid | None = None,
    columns: Sequence[str] | None = None,
    each_part: Callable[[Rows, str], None] = lambda rows, frame: None,
) -> tuple[list[str], SkyCoord]:
    """Reads the name and the position of each row of a table, or of each region of a region file.

    Names come from a column called name, or else from the first identifier that tells all rows apart, or else count
    from 1. They may be blank or repeat: see `distinct_names`.

    Args:
        file: The path.
        key: The parset key, which names the file in messages.
        grid: The pixels that regions or columns in the image's frame refer to.
        columns: The value of the `columns` key.
        each_part: It is called with each part of a table and the frame of its positions, to read other columns.

    Returns:
        The names, and the ICRS positions (row), in the file's order.

    Raises:
        InputError: If the positions cannot be read.
    """
    path, parts_deg, identifiers = Path(file), [], []
    try:
        if region_file.region_format(path):
            return region_points.read_region_points(path, grid)
        stated = "longitude" in {_kind_of(entry.partition("=")[0]) for entry in columns or ()}
        for rows in read_table(path, _kind_of, _ROWS_AT_ONCE, columns or ()):
            pairs = _best_pairs(replace(rows, notes=[]) if stated else rows, grid)
            parts_deg.append(_positions_deg(rows, pairs))
            each_part(rows, pairs[0][2])
            identifiers.append(_identifiers(rows))
        position_deg = np.concatenate(parts_deg, 1)
        if not (count := position_deg.shape[1]):
            raise ValueError("it has no rows")
    except (OSError, ValueError, TypeError, Warning, units.UnitsError) as error:
        raise InputError(
            f"{key} = {path} cannot be used: {str(error).rstrip('.')}. "
            "Give ra and dec in degrees or as hh:mm:ss and dd:mm:ss."
        ) from error
    candidates = [np.concatenate(parts) for parts in zip(*identifiers, strict=True)]
    distinct = (names for names in candidates if len(np.unique(names)) == count and b"" not in names)
    names = next(chain(distinct, candidates, [np.arange(1, count + 1).astype(bytes)]))
    return [name.decode() for name in names], SkyCoord(*position_deg, unit="deg")


def distinct_names(names: Sequence[str]) -> list[str]:
    """Makes names distinct. A blank one becomes its row's number, from 1, and a repeat gains _2, _3, ..."""
    taken, counts, distinct = set(names), Counter[str](), []
    if len(taken) == len(names) and "" not in taken:
        return list(names)
    unused = taken - {""}
    for number, name in enumerate(names, 1):
        candidate = stem = name or str(number)
        while candidate in taken and name not in unused:
            counts[stem] += 1
            candidate = f"{stem}_{counts[stem] + 1}"
        unused.discard(name)
        taken.add(candidate)
        distinct.append(candidate)
    return distinct


def is_pixel(position: str) -> bool:
    """Whether a typed position is two whole numbers."""
    return bool(re.fullmatch(r"\s*\d+[\s,]+\d+\s*", position))


def pixel_of(position: str, grid: SkyGrid) -> tuple[int, int]:
    """Converts a typed position to the pixel (x, y) of the products.

    Args:
        position: A pixel such as '120 45', or an ICRS position such as '90.43d -39.99d'.
        grid: That of the products.

    Raises:
        InputError: If it cannot be read, or is off the map.
    """
    try:
        if is_pixel(position):
            x, y = map(int, position.replace(",", " ").split())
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


def is_position_title(title: str) -> bool:
    """Whether a column with this title may hold a longitude or a latitude."""
    return _kind_of(title) in ("longitude", "latitude")
