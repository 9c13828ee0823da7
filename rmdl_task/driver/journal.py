"""Which tiles are finished, kept on disk so that an interrupted run can go on from them."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np

from ..outputs.sink import Record, Sink

_SYNC_EVERY_S = 0.5
_SYNC_SHARE = 0.05  # of the time, at most, on a slow disk


class Keyed(Protocol):
    @property
    def key(self) -> str: ...


Tile = TypeVar("Tile", bound=Keyed)  # of a source, or a block of a stage on maps


class Journal(Generic[Tile]):
    """Keeps a file in `folder` for each finished tile, with the record that the sink made of it."""

    def __init__(self, folder: Path, tiles: Sequence[Tile], sink: Sink, check_inputs: Callable[[], None]) -> None:
        self.folder, self.tiles, self.sink, self.check_inputs = folder, tiles, sink, check_inputs
        self._unsynced: list[tuple[Tile, Record]] = []
        self._sync_due = time.monotonic()

    def _path(self, tile: Tile) -> Path:
        return self.folder / f"{tile.key}.npz"

    def forget(self) -> None:
        """Marks every tile as unfinished."""
        for tile in self.tiles:
            self._path(tile).unlink(missing_ok=True)

    def remaining(self) -> list[Tile]:
        """Lists the tiles that are not finished."""
        return [tile for tile in self.tiles if not self._path(tile).exists()]

    def add(self, tile: Tile, record: Record) -> None:
        """Notes that a tile is finished. It reaches the disk at the next `sync`."""
        self._unsynced.append((tile, record))
        if time.monotonic() >= self._sync_due:
            self.sync()

    def sync(self) -> None:
        """Flushes the sink, and only then marks the added tiles as finished on the disk."""
        began = time.monotonic()
        self.check_inputs()  # a tile read from a changed file must never be resumed
        self.sink.sync()
        for tile, record in self._unsynced:
            draft = self._path(tile).with_suffix(".part")
            with draft.open("wb") as stream:
                np.savez(stream, **record)  # type: ignore[arg-type]
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(self._path(tile))
        self._unsynced = []
        self._sync_due = time.monotonic() + max(_SYNC_EVERY_S, (time.monotonic() - began) / _SYNC_SHARE)

    def records(self) -> Iterator[Record]:
        """Yields the records of all tiles in their order, reading one at a time."""
        for tile in self.tiles:
            with np.load(self._path(tile)) as stored:
                yield stored
