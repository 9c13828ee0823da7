"""A FITS table that is written a block of rows at a time."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from astropy.io import fits

FITS_BLOCK_BYTES = 2880


def primary_bytes(cards: fits.Header) -> bytes:
    """Encodes an empty primary HDU with these cards."""
    return bytes((fits.PrimaryHDU().header + cards).tostring().encode("ascii"))


@contextmanager
def growing_table(path: Path, primary: fits.Header) -> Iterator[Callable[[fits.BinTableHDU], None]]:
    """Gives a function that adds the rows of a table. Each must have the columns of the first, in the same formats."""
    header = fits.Header()

    def add(hdu: fits.BinTableHDU) -> None:
        if not header:
            header.extend(hdu.header.copy(), strip=False)
            header["NAXIS2"] = 0
            file.write(header.tostring().encode("ascii"))
        assert hdu.header["TFORM*"] == header["TFORM*"], "the blocks of a table differ in their formats"
        fits.HDUList([fits.PrimaryHDU(), hdu]).writeto(stored := io.BytesIO())
        data_start = stored.tell() - hdu.size - (-hdu.size % FITS_BLOCK_BYTES)
        file.write(stored.getbuffer()[data_start : data_start + hdu.size])
        header["NAXIS2"] += hdu.header["NAXIS2"]

    with path.open("wb") as file:
        start = file.write(primary_bytes(primary))
        yield add
        file.write(bytes(-file.tell() % FITS_BLOCK_BYTES))
        file.seek(start)
        file.write(header.tostring().encode("ascii"))
