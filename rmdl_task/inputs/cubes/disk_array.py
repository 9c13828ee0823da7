"""An image on disk, read piece by piece in any axis order."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

Index = slice | np.ndarray
_MAX_MAPPED_BYTES = 2**26
_LEAST_READ_VALUES, _MOST_READ_VALUES = 2**8, 2**27  # a read costs a microsecond, and ends at 2 GB
_LEAST_ROW_VALUES, _SKIPPED_VALUES = 2**5, 2**11  # copying the second takes as long as a read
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
        """An empty float32 scratch array, to be filled in order with `append`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
        return cls(path, 0, "<f4", shape)

    def append(self, values: np.ndarray) -> None:
        with self.path.open("ab") as file:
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

    def _read_rows(self, spans: list[range]) -> np.ndarray:
        """Rows or long parts of them, by plain reads: mapping the file costs more, and counts as memory."""
        raw, (rows, columns), width = np.empty([len(span) for span in spans], self.dtype), spans[-2:], self.shape[-1]
        # Where little lies between the parts of two rows, it is faster to read that too.
        at_once = len(rows) if width - len(columns) <= _SKIPPED_VALUES else 1
        lines = np.empty((at_once, width), self.dtype) if at_once > 1 and len(columns) < width else None
        with self.path.open("rb", buffering=0) as file:
            for plane, place in zip(raw.reshape(-1, *raw.shape[-2:]), product(*spans[:-2]), strict=True):
                number = 0
                for position, length in zip((*place, rows.start, columns.start), self.shape, strict=True):
                    number = number * length + position
                for row in range(0, len(rows), at_once):
                    part = (
                        plane[row : row + at_once]
                        if lines is None
                        else lines.ravel()[: lines.size - width + len(columns)]
                    )
                    file.seek(self.offset + (number + row * width) * raw.itemsize)
                    if file.readinto(part.data) < part.nbytes:
                        raise OSError(f"{self.path} ends before its data do")
                if lines is not None:
                    plane[:] = lines[:, : len(columns)]
        return self._values(raw)

    def read(self, index: tuple[Index, ...]) -> np.ndarray:
        """Float32 values at all crossings of the indices, one for each axis."""
        spans = [range(length)[part] for length, part in zip(self.shape, index, strict=True) if isinstance(part, slice)]
        if len(spans) == len(index) > 1 and all(spans) and spans[-1].step == spans[-2].step == 1:
            rows, columns = map(len, spans[-2:])
            long = columns >= min(self.shape[-1], _LEAST_ROW_VALUES)
            if long and _LEAST_READ_VALUES <= rows * columns <= _MOST_READ_VALUES:
                return self._read_rows(spans)
        positions = [np.arange(length)[part] for length, part in zip(self.shape, index, strict=True)]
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

    def _values(self, raw: np.ndarray) -> np.ndarray:
        scaled = raw if (self.scale, self.zero) == (1, 0) else raw * self.scale + self.zero
        with np.errstate(over="ignore", invalid="ignore"):
            values = scaled.astype(np.float32)
        if self.blank is not None:
            values[raw == self.blank] = np.nan
        return values
