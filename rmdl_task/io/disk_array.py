"""An image on disk, read piece by piece in any axis order."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

Index = slice | np.ndarray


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

    def read(self, index: tuple[Index, ...]) -> np.ndarray:
        """Float32 values at all crossings of the indices, one for each axis.

        The map is closed again, to free memory.
        """
        stored = np.memmap(self.path, self.dtype, "r", self.offset, self.shape)
        if any(isinstance(part, np.ndarray) for part in index):
            index = np.ix_(*(np.arange(length)[part] for length, part in zip(self.shape, index, strict=True)))
        raw = np.asarray(stored[index])
        scaled = raw if (self.scale, self.zero) == (1, 0) else raw * self.scale + self.zero
        with np.errstate(over="ignore", invalid="ignore"):
            values = scaled.astype(np.float32)
        if self.blank is not None:
            values[raw == self.blank] = np.nan
        return values
