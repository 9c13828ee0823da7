"""An image on disk, read piece by piece in any axis order."""

import os
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

Index = slice | np.ndarray
_MAX_MAPPED_BYTES = 2**26
_LEAST_READ_VALUES, _MOST_READ_VALUES = 2**8, 2**27  # a read costs a microsecond, and ends at 2 GB
_LEAST_ROW_VALUES, _SKIPPED_VALUES = 2**5, 2**11  # copying the second takes as long as a read
_CACHED_VALUES = 2**16  # that are read before they are converted
_PAGE_GROUP_BYTES = 2**21  # touching one page can map this many bytes around it


@dataclass(frozen=True)
class DiskArray:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    scale: float = 1.0
    zero: float = 0.0
    blank: int | None = None

    @classmethod
    def create(cls, path: Path, shape: tuple[int, ...]) -> "DiskArray":
        """An empty float32 scratch array, to be filled in order with `append`, or in any order with `write`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
        return cls(path, 0, "<f4", shape)

    def append(self, values: np.ndarray) -> None:
        with self.path.open("ab") as file:
            file.write(np.ascontiguousarray(values, self.dtype).data)

    def write(self, values: np.ndarray, plane: int, first_row: int = 0) -> None:
        """Writes whole rows (y, x) into one plane. Several threads may do so at once."""
        with self.path.open("r+b") as file:
            file.seek((plane * self.shape[-2] + first_row) * self.shape[-1] * np.dtype(self.dtype).itemsize)
            file.write(np.ascontiguousarray(values, self.dtype).data)

    @property
    def is_integer(self) -> bool:
        return np.dtype(self.dtype).kind in "iu"

    def _mapped_bytes(self, positions: list[np.ndarray]) -> int:
        """About how much of the file the system maps to read these elements. It counts as the process's memory."""
        mapped = stride = np.dtype(self.dtype).itemsize
        for length, wanted in zip(reversed(self.shape), reversed(positions), strict=True):
            span = int(np.ptp(wanted)) * stride + mapped if len(wanted) else 0
            mapped, stride = min(span, len(wanted) * (mapped + _PAGE_GROUP_BYTES)), stride * length
        return mapped

    def _read_rows(self, positions: list[np.ndarray]) -> np.ndarray:
        """By plain reads of rows or long parts of them: mapping the file costs more, and counts as memory."""
        (*outer, rows, columns), width = positions, self.shape[-1]
        first, span = int(columns.min()), int(np.ptp(columns)) + 1
        # Where little lies between the parts of two neighbouring rows, it is faster to read that too.
        joins_rows = width - span <= _SKIPPED_VALUES
        ends = [0, *np.flatnonzero((np.diff(rows) != 1) | (not joins_rows)) + 1, len(rows)]
        line, size = width if joins_rows else span, np.dtype(self.dtype).itemsize
        # For each read in a plane: where it begins in the file and in the buffer, and its length, in bytes.
        reads = [
            ((int(rows[start]) * width + first) * size, start * line * size, ((stop - start - 1) * width + span) * size)
            for start, stop in pairwise(map(int, ends))
        ]
        planes = np.ravel_multi_index(np.ix_(*outer), self.shape[:-2]).ravel().tolist() if outer else [0]
        lines = np.empty((min(len(planes), 1 + _CACHED_VALUES // (len(rows) * line)), len(rows), line), self.dtype)
        buffer, in_a_row = lines.view(np.uint8).ravel().data, (np.diff(columns) == 1).all()
        values = np.empty((len(planes), len(rows), len(columns)), np.float32)
        with self.path.open("rb", buffering=0) as file:
            descriptor = file.fileno()
            for done in range(0, len(planes), len(lines)):
                for number, plane in enumerate(some := planes[done : done + len(lines)]):
                    start, target = (
                        self.offset + plane * self.shape[-2] * width * size,
                        number * len(rows) * line * size,
                    )
                    for in_file, in_buffer, length in reads:
                        into = buffer[target + in_buffer : target + in_buffer + length]
                        if os.preadv(descriptor, [into], start + in_file) < length:
                            raise OSError(f"{self.path} ends before its data do")
                raw = lines[: len(some), :, :span] if in_a_row else lines[: len(some)].take(columns - first, 2)
                self._values(raw, values[done : done + len(some)])
        return values.reshape([len(part) for part in positions])

    def _suits_plain_reads(self, positions: list[np.ndarray]) -> bool:
        """Whether the reads would be long, and hold little that is not wanted."""
        if len(positions) < 2 or not all(map(len, positions)):
            return False
        span = int(np.ptp(positions[-1])) + 1
        long = span >= min(self.shape[-1], _LEAST_ROW_VALUES) and span <= _SKIPPED_VALUES + 4 * len(positions[-1])
        return long and _LEAST_READ_VALUES <= len(positions[-2]) * span <= _MOST_READ_VALUES

    def read(self, index: tuple[Index, ...]) -> np.ndarray:
        """Float32 values at all crossings of the indices, one for each axis."""
        positions = [np.arange(length)[part] for length, part in zip(self.shape, index, strict=True)]
        if self._suits_plain_reads(positions):
            return self._read_rows(positions)
        if (pieces := -(-self._mapped_bytes(positions) // _MAX_MAPPED_BYTES)) > 1:
            axis = next(axis for axis, wanted in enumerate(positions) if len(wanted) > 1)
            whole, parts = index[axis], np.array_split(positions[axis], min(pieces, len(positions[axis])))
            cuts = [slice(part[0], part[-1] + 1, whole.step) if isinstance(whole, slice) else part for part in parts]
            return np.concatenate([self.read((*index[:axis], cut, *index[axis + 1 :])) for cut in cuts], axis)

        stored = np.memmap(self.path, self.dtype, "r", self.offset, self.shape)
        raw = np.asarray(stored[np.ix_(*positions) if any(isinstance(part, np.ndarray) for part in index) else index])
        return self._values(raw)

    def gather(self, starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Float32 values (start, offset) of the flattened array, at each of `starts` plus each of `offsets`."""
        raw = np.empty((len(starts), len(offsets)), self.dtype)
        span_bytes = int(np.ptp(offsets) + 1) * raw.itemsize
        each_bytes = min(span_bytes + _PAGE_GROUP_BYTES, (int(np.ptp(starts)) * raw.itemsize) // len(starts) + 1)
        at_once = max(1, _MAX_MAPPED_BYTES // each_bytes)
        for first in range(0, len(starts), at_once):
            stored = np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.shape)).ravel()
            for row, start in enumerate(starts[first : first + at_once], first):
                stored[start:].take(offsets, out=raw[row], mode="clip")  # any other mode copies `out`
        return self._values(raw)

    def _values(self, raw: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        values = np.empty_like(raw, np.float32) if out is None else out
        scaled = raw if (self.scale, self.zero) == (1, 0) else raw * self.scale + self.zero
        with np.errstate(over="ignore", invalid="ignore"):
            values[...] = scaled
        if self.blank is not None:
            values[raw == self.blank] = np.nan
        return values
