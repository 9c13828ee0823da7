"""Tables of spectra in the PolSpectra standard (Van Eck et al. 2023), as FITS or VOTable."""

import logging
import math
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.table import Column, Table

from ..errors import InputError
from .spectrum import Spectrum

log = logging.getLogger(__name__)
_FORMATS = {
    ".fits": "fits",
    ".fit": "fits",
    ".fts": "fits",
    ".xml": "votable",
    ".vot": "votable",
    ".votable": "votable",
}
_REQUIRED = {"freq": "freq", "q": "stokesq", "u": "stokesu", "dq": "stokesq_error", "du": "stokesu_error"}
_OPTIONAL = {"i": "stokesi", "di": "stokesi_error", "width": "channel_width"}
# What a row may say of how it was made, each with its blank and its unit. The last four are beyond the standard.
DETAILS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("beam_maj", "beam_min", "beam_pa", "aperture"), (np.nan, "deg")),
    **dict.fromkeys(("flux_type", "ionosphere", "telescope"), ("Unknown", "")),
    "epoch": (np.nan, "d"),
    "beamdist": (np.nan, "deg"),
    "leakage_removed": (np.nan, ""),
    "confusion": (np.nan, ""),
    "extraction_flags": (0, ""),
}


def table_format(path: Path) -> str | None:
    """astropy's name for the format that the file's ending stands for, or None for a text spectrum."""
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _scale(column: Column, target: str) -> float:
    """To `target`, which a column without a unit is taken to be in. A peak value per beam counts as a flux."""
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


def _names(columns: dict[str, Column], count: int) -> list[str]:
    numbers = columns.get("source_number", range(count))
    given = columns.get("cat_id", [""] * count)
    return [
        ("" if name is np.ma.masked else str(name).strip()) or str(number)
        for name, number in zip(given, numbers, strict=True)
    ]


def _detail(column: Column, blank: Any, unit: str) -> list:
    """A value a row. A beam that differs between channels has none."""
    if isinstance(blank, str):
        return [("" if cell is np.ma.masked else str(cell).strip()) or blank for cell in column.data]
    try:
        cells = [cell.tolist() for cell in _arrays(column, unit)]
    except ValueError:  # a column of that name with another meaning, such as an epoch of J2000
        return [blank] * len(column)
    return [type(blank)(cell[0]) if len(set(cell)) == 1 and math.isfinite(cell[0]) else blank for cell in cells]


def _positions(columns: dict[str, Column]) -> SkyCoord | None:
    if not {"ra", "dec"} <= set(columns):
        return None
    ra, dec = (
        np.ma.filled(columns[key].data.astype(float), np.nan) * (columns[key].unit or units.deg)
        for key in ("ra", "dec")
    )
    return SkyCoord(ra, dec) if np.isfinite(ra + dec).any() else None


def read_polspectra(path: Path) -> tuple[list[Spectrum], SkyCoord | None]:
    """Each row's spectrum, named by its `cat_id` or else its `source_number`; and their ICRS positions, if given."""
    try:
        with warnings.catch_warnings(action="ignore"):
            table = Table.read(path, format=table_format(path))
        table.convert_bytestring_to_unicode()
        columns = {name.lower(): column for name, column in table.columns.items()}
        if missing := [name for name in _REQUIRED.values() if name not in columns]:
            raise ValueError(f"it has no column {missing[0]}")
        arrays = {
            key: _arrays(columns[name], "Hz" if key in ("freq", "width") else "Jy")
            for key, name in (_REQUIRED | _OPTIONAL).items()
            if name in columns
        }
        details = {name: _detail(columns[name], *DETAILS[name]) for name in DETAILS if name in columns}
        if "quality" in columns:
            log.warning(
                "Warning: the column quality of %s is not used. To flag a channel, set its Q to NaN.", path.name
            )
        spectra = []
        for row, name in enumerate(_names(columns, len(table))):
            freq_hz = arrays["freq"][row]
            if odd := [key for key, values in arrays.items() if values[row].size not in (1, freq_hz.size)]:
                raise ValueError(f"in row {row}, {(_REQUIRED | _OPTIONAL)[odd[0]]} and freq differ in length")
            # Tables of fixed length pad their shorter rows.
            listed = np.isfinite(freq_hz) & (freq_hz != 0)
            own = {key: values[row] for key, values in arrays.items()}
            if not listed.all():
                own = {key: np.broadcast_to(values, listed.shape)[listed] for key, values in own.items()}
            spectra.append(spectrum := Spectrum.of(name, own, f"{path}, row {row}"))
            spectrum.details.update({key: values[row] for key, values in details.items()})
        return spectra, _positions(columns)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"spectra = {path} cannot be read as a PolSpectra table: {str(error).rstrip('.')}. It needs the columns "
            "freq, stokesQ, stokesU, stokesQ_error and stokesU_error. Give cubes as stokes_q and stokes_u, or as cube."
        ) from error
