"""FITS images written piece by piece, so that no product has to fit in memory."""

import os
from pathlib import Path

import numpy as np
from astropy.io import fits

from ..inputs.cubes.disk_array import DiskArray
from .growing_table import FITS_BLOCK_BYTES


def stored_dtype(header: fits.Header) -> str:
    """Returns the numpy type of an image's values in its file."""
    return np.dtype(fits.BITPIX2DTYPE[header["BITPIX"]]).newbyteorder(">").str


class ImageFile:
    """An image whose header is known in advance. Opening it again keeps what was written."""

    def __init__(self, path: Path, header: fits.Header) -> None:
        """Creates the file at its full size, or opens it again.

        Args:
            path: The file.
            header: The whole primary header, with BITPIX and the NAXIS cards.
        """
        text = header.tostring().encode("ascii")
        shape = tuple(header[f"NAXIS{number}"] for number in range(header["NAXIS"], 0, -1))
        self.array = DiskArray(path, len(text), stored_dtype(header), shape)
        path.touch()
        self._file = path.open("r+b")
        self._file.write(text)
        data_bytes = abs(header["BITPIX"]) // 8 * int(np.prod(shape))
        self._file.truncate(len(text) + data_bytes + -data_bytes % FITS_BLOCK_BYTES)

    def write(self, ys: slice, xs: slice, values: np.ndarray) -> None:
        """Writes a rectangle. These are plain writes, because a full disk kills a process that maps the file.

        Args:
            ys, xs: Its rows and columns.
            values: (y, x), or (plane, y, x) for a cube.
        """
        rows, columns = self.array.shape[-2:]
        values = np.ascontiguousarray(values, self.array.dtype).reshape(-1, ys.stop - ys.start, xs.stop - xs.start)
        for plane, part in enumerate(values):
            for row, run in enumerate([part] if part.shape[1] == columns else part, ys.start):
                self._file.seek(self.array.offset + ((plane * rows + row) * columns + xs.start) * values.itemsize)
                self._file.write(run.data)

    def sync(self) -> None:
        """Returns once all that was written is on the disk."""
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """Closes the file."""
        self._file.close()
