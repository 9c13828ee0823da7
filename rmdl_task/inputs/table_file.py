"""A table in any format that astropy reads, or in plain text, a part at a time."""

import csv
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.io.registry import IORegistryError
from astropy.table import Table

from ..errors import InputError
from .text_table import KindOf, Rows, each_line, read_lines, read_text_table
from .titles import retitled, with_renamed

_BY_ENDING = {
    **dict.fromkeys((".fits", ".fit", ".fts"), "fits"),
    **dict.fromkeys((".xml", ".vot", ".votable"), "votable"),
    **dict.fromkeys((".hdf5", ".h5"), "hdf5"),
    ".ipac": "ascii.ipac",
}
# Text formats that describe themselves, with what their first lines hold. Journals' tables are in CDS's format.
_BY_CONTENT = {
    "ascii.ecsv": r"\A# %ECSV",
    "ascii.cds": r"(?im)^Byte-by-byte Description",
    "ascii.ipac": r"(?m)^\|.*\|\s*\n(\|[\s-]*(char|int(eger)?|long|double|float|real|date|[cildfr])[\s-]*)+\|\s*$",
}
_PART_BYTES = 5_000_000  # of a FITS table


def format_by_ending(path: Path) -> str | None:
    """Returns astropy's name for the format that the file's ending stands for, or None."""
    return _BY_ENDING.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _fits_parts(path: Path) -> Iterator[Table]:
    """Yields a FITS table in parts. It is opened anew for each, since a mapped file stays in memory until closed."""
    start, count = 0, 1
    while start < count:
        with fits.open(path, character_as_bytes=True) as file, warnings.catch_warnings(action="ignore"):
            if (hdu := next((hdu for hdu in file if isinstance(hdu, fits.BinTableHDU | fits.TableHDU)), None)) is None:
                raise ValueError("it holds no table")
            count = hdu.header["NAXIS2"]
            step = count if path.suffix == ".gz" else int(_PART_BYTES * count / max(1, hdu.size))
            hdu.__dict__["data"] = hdu.data[start : (start := start + max(1, step))]  # its setter would read every row
            table = Table.read(hdu, mask_invalid=False).copy()
        yield table


def astropy_parts(path: Path, kind: str) -> Iterator[Table]:
    """Yields a table in the format that astropy calls `kind`. Only plain FITS comes in more than one part."""
    if kind == "fits":
        yield from _fits_parts(path)
        return
    source: Path | list[str] = path
    if kind == "ascii.ecsv":
        # ECSV's own comments have a space after the #, and astropy would skip a row whose name starts with one.
        source = [re.sub(r"^#[^\s,#][^\s,]*", r'"\g<0>"', line) for line in read_lines(path)]
    # Selavy's columns have an ID as well as a name.
    options = {"votable": {"use_names_over_ids": True, "table_id": 0}, "hdf5": {}}.get(kind, {"guess": False})
    with warnings.catch_warnings(action="ignore"):
        table = Table.read(source, format=kind, **options)
    yield table


def _as_rows(path: Path, table: Table, start: int) -> Rows:
    for name in [name for name in table.colnames if isinstance(table[name], SkyCoord)]:
        where = table.columns.pop(name).icrs
        table.add_columns([where.ra, where.dec], names=["ra_icrs", "dec_icrs"], rename_duplicate=True)
    described = [column.info for column in table.itercols()]
    titles = [f"{info.name} ({info.unit})" if str(getattr(info, "unit", "") or "") else info.name for info in described]
    notes = [f"{(info.meta or {}).get('ucd', '')} {info.description or ''}" for info in described]
    remarks = [*table.meta.get("comments", ()), str(table.meta.get("EXTNAME", ""))]
    return Rows(path, titles, list(table.itercols()), range(start, start + len(table)), remarks, notes)


def _parts(path: Path, kind_of: KindOf, rows_at_once: int) -> Iterator[Rows]:
    head = "" if (kind := format_by_ending(path)) else "\n".join(line[:1000] for line in islice(each_line(path), 300))
    if not (kind := kind or next((name for name, mark in _BY_CONTENT.items() if re.search(mark, head)), None)):
        yield from read_text_table(path, kind_of, rows_at_once)
        return
    start = 1
    for table in astropy_parts(path, kind):
        yield _as_rows(path, table, start)
        start += len(table)


def read_table(path: Path, kind_of: KindOf, rows_at_once: int, columns: Sequence[str] = ()) -> Iterator[Rows]:
    """Yields the parts of a table, of which there is at least one. Raises `InputError`.

    Args:
        path: The file.
        kind_of: What a title stands for in this kind of table, or "". In plain text, that finds the line of titles.
        rows_at_once: The most lines of plain text in a part.
        columns: The `columns` key, which changes the titles.
    """
    try:
        for rows in _parts(path, with_renamed(kind_of, columns), rows_at_once):
            yield replace(rows, titles=retitled(rows.titles, columns, kind_of, f"{path} has {rows.listing()}"))
    except (OSError, ValueError, TypeError, LookupError, ImportError, IORegistryError, csv.Error) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(f"{path} cannot be read as a table: {cause}. Is it the right file?") from error
