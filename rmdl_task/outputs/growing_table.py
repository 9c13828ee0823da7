"""A FITS table that is written a block of rows at a time."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from astropy.io import fits

FITS_BLOCK_BYTES = 2880


def primary_bytes(cards: fits.Header) -> bytes:
    """Encodes an empty primary HDU with these cards."""
    return bytes((fits.PrimaryHDU().header + cards).tostring().encode("ascii"))


@contextmanager
def _table_file(path: Path, primary: fits.Header) -> Iterator[Callable[[fits.Header, bytes | memoryview], None]]:
    """Gives a function that adds rows, as FITS stores them, with their table's header. The first header is written."""
    header = fits.Header()

    def add(own_header: fits.Header, rows: bytes | memoryview) -> None:
        if not header:
            header.extend(own_header.copy(), strip=False)
            header["NAXIS2"] = 0
            file.write(header.tostring().encode("ascii"))
        header["NAXIS2"] += file.write(rows) // header["NAXIS1"]

    with path.open("wb") as file:
        start = file.write(primary_bytes(primary))
        yield add
        file.write(bytes(-file.tell() % FITS_BLOCK_BYTES))
        file.seek(start)
        file.write(header.tostring().encode("ascii"))


@contextmanager
def growing_table(path: Path, primary: fits.Header) -> Iterator[Callable[[fits.BinTableHDU], None]]:
    """Gives a function that adds the rows of a table. Each must have the columns of the first, in the same formats."""
    formats = set()

    def add(hdu: fits.BinTableHDU) -> None:
        formats.add(tuple(hdu.header["TFORM*"].values()))
        assert len(formats) == 1, "the blocks of a table differ in their formats"
        fits.HDUList([fits.PrimaryHDU(), hdu]).writeto(stored := io.BytesIO())
        data_start = stored.tell() - hdu.size - (-hdu.size % FITS_BLOCK_BYTES)
        add_rows(hdu.header, stored.getbuffer()[data_start : data_start + hdu.size])

    with _table_file(path, primary) as add_rows:
        yield add


def write_table(
    path: Path, dtype: np.dtype, units: dict[str, str], parts: Iterable[np.ndarray], primary: fits.Header
) -> None:
    """Writes a binary table of numbers, from structured arrays of `dtype` that arrive one at a time."""
    header = fits.BinTableHDU(np.zeros(0, dtype)).header
    for number, name in enumerate(dtype.names or (), 1):
        if units.get(name):
            header[f"TUNIT{number}"] = units[name]
    with _table_file(path, primary) as add_rows:
        add_rows(header, b"")  # so that a table without rows has its columns too
        for part in parts:
            add_rows(header, part.astype(dtype.newbyteorder(">")).tobytes())
