"""Tables of spectra in the PolSpectra standard (Van Eck et al. 2023), as FITS or VOTable."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from astropy import units
from astropy.coordinates import Latitude, Longitude
from astropy.io import fits
from astropy.table import Column, Table

from ..errors import InputError
from .angles import cell_text
from .quick_median import quick_median
from .spectrum import Spectrum
from .table_file import astropy_parts
from .text import remark
from .text_table import as_floats

_REQUIRED = {"freq": "freq", "q": "stokesq", "u": "stokesu", "dq": "stokesq_error", "du": "stokesu_error"}
_OPTIONAL = {"i": "stokesi", "di": "stokesi_error", "width": "channel_width", "quality": "quality"}
_OPTIONAL["receiver"] = "receiver"  # beyond the standard: see `Spectrum`
# What a row may say of how it was made, each with its blank and its unit. Those after leakage are our own.
DETAILS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("beam_maj", "beam_min", "beam_pa", "aperture"), (np.nan, "deg")),
    **dict.fromkeys(("flux_type", "ionosphere", "telescope"), (b"Unknown", "")),
    "dataref": (b"", ""),
    **dict.fromkeys(("epoch", "interval"), (np.nan, "d")),
    "integration_time": (np.nan, "s"),
    "leakage": (np.nan, ""),  # an estimate of what is left, as a share of Stokes I
    "beamdist": (np.nan, "deg"),
    "leakage_removed": (np.nan, ""),
    "leakage_err": (np.nan, ""),  # see `Batch`
    "cross_hand_removed": (np.nan, ""),  # the mean mirror image. Blank unless the row's field has been solved
    "ionosphere_rm": (np.nan, "rad/m2"),  # the mean of what was removed
    **dict.fromkeys(("confusion", "area_ratio"), (np.nan, "")),
    **dict.fromkeys(("neighbours", "unlisted_neighbours"), (0, "")),
    "extraction_flags": (0, ""),
}


class Part(NamedTuple):
    """Consecutive rows of a table of spectra."""

    spectra: list[Spectrum]
    position_deg: np.ndarray  # (2, row): ICRS right ascension and declination, or NaN
    details: dict[str, np.ndarray]  # any of `DETAILS`, with a value a row; text is in ASCII bytes


def _scale(column: Column, target: str) -> float:
    """The factor to the unit `target`, which a column without a unit is in. A peak value per beam counts as a flux."""
    unit = units.Unit(str(column.unit or "") or target)
    return float((unit * units.beam if unit.is_equivalent("Jy/beam") else unit).to(target))


def _numbers(cell: Any) -> np.ndarray:
    if isinstance(cell, str):  # the polspectra package writes a list into a VOTable as its text
        return np.array(re.findall(r"[^][\s,]+", re.sub(r"np\.\w+\(|\)", "", cell)), float)
    return (
        np.ma.filled(cell.astype(float), np.nan) if isinstance(cell, np.ma.MaskedArray) else np.asarray(cell, float)
    ).ravel()


def _arrays(column: Column, target: str) -> list[np.ndarray]:
    scale = _scale(column, target)
    arrays = list(map(_numbers, column.data))
    return arrays if scale == 1 else [scale * values for values in arrays]


def _names(columns: dict[str, Column], rows: range) -> list[str]:
    given = zip(columns.get("cat_id", [""] * len(rows)), columns.get("source_number", rows), strict=True)
    return [cell_text(name) or cell_text(number) for name, number in given]


def _detail(column: Column, name: str) -> np.ndarray:
    """Reads one of `DETAILS` as (row). A beam that differs between channels is blank, and leakage is its median."""
    blank, unit = DETAILS[name]
    if isinstance(blank, bytes):
        return np.array([cell_text(cell).encode("ascii", "backslashreplace") or blank for cell in column], bytes)
    try:
        cells = [cell[np.isfinite(cell)] for cell in _arrays(column, unit)]
    except ValueError:  # a column of that name with another meaning, such as an epoch of J2000
        return np.full(len(column), blank)
    if name == "leakage":
        return np.array([quick_median(np.abs(cell)) if len(cell) else blank for cell in cells])
    return np.array([cell[0] if len(set(cell.tolist())) == 1 else blank for cell in cells], type(blank))


def _spectrum(name: str, cells: dict[str, np.ndarray], origin: str) -> Spectrum:
    freq_hz = cells["freq"]
    if odd := [key for key, values in cells.items() if values.size not in (1, freq_hz.size)]:
        raise ValueError(f"in {origin}, {(_REQUIRED | _OPTIONAL)[odd[0]]} and freq differ in length")
    if not freq_hz.size:
        cells = dict.fromkeys(cells, freq_hz)
    if not (listed := np.isfinite(freq_hz) & (freq_hz != 0)).all():  # tables of fixed length pad their shorter rows
        cells = {key: np.broadcast_to(values, listed.shape)[listed] for key, values in cells.items()}
    if "quality" in cells:
        cells["q"] = np.where(np.nan_to_num(cells["quality"]) == 0, cells["q"], np.nan)
    return Spectrum.of(name, cells, origin)


def _part(table: Table, rows: range, path: Path) -> Part:
    table.convert_bytestring_to_unicode()
    columns = {name.lower(): column for name, column in table.columns.items()}
    if missing := [name for name in _REQUIRED.values() if name not in columns]:
        raise ValueError(f"it has no column {missing[0]}")
    arrays = {
        key: _arrays(columns[name], {"freq": "Hz", "width": "Hz", "quality": "", "receiver": ""}.get(key, "Jy"))
        for key, name in (_REQUIRED | _OPTIONAL).items()
        if name in columns
    }
    if "quality" in arrays:
        remark(f"Channels are flagged where the column quality of {path.name} is not 0.")
    spectra = [
        _spectrum(name, {key: values[place] for key, values in arrays.items()}, f"{path}, row {rows[place]}")
        for place, name in enumerate(_names(columns, rows))
    ]
    position_deg = np.full((2, len(rows)), np.nan)
    if {"ra", "dec"} <= set(columns):
        ra, dec = (as_floats(columns[key].data) * (columns[key].unit or units.deg) for key in ("ra", "dec"))
        position_deg = np.stack([Longitude(ra).deg, Latitude(dec).deg])
    return Part(spectra, position_deg, {name: _detail(columns[name], name) for name in DETAILS if name in columns})


def read_polspectra(path: Path, kind: str) -> Iterator[Part]:
    """Yields the rows in parts, each named by its `cat_id` or else its `source_number`. `kind` is astropy's format."""
    try:
        # Earlier releases gave the RM of a constant ionosphere only in the header.
        start, removed = 0, fits.getheader(path).get("IONO_RM") if kind == "fits" else None
        for table in astropy_parts(path, kind):
            part = _part(table, range(start, start := start + len(table)), path)
            if isinstance(removed, float):
                part.details.setdefault("ionosphere_rm", np.full(len(table), removed))
            yield part
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"spectra = {path} cannot be read as a PolSpectra table: {str(error).rstrip('.')}. It needs the columns "
            "freq, stokesQ, stokesU, stokesQ_error and stokesU_error. Give cubes as stokes_q and stokes_u, or as cube."
        ) from error
