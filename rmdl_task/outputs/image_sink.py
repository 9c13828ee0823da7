"""Writing finished tiles into the staged products, and remembering which are there."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np
from astropy.io import fits

from ..analysis.batch import Results
from ..analysis.resolve import search_of
from ..driver.folder import OutputFolder
from ..driver.plan import Plan, Tile
from .fits_writer import ImageFile
from .headers import product_header

_SYNC_EVERY_S = 0.5
_SYNC_SHARE = 0.05  # of the time, at most, on a slow disk


class StagedImages:
    """One process writes all products, so workers need no write access and no locks."""

    def __init__(self, plan: Plan, folder: OutputFolder, shared: fits.Header) -> None:
        self.plan, self.folder = plan, folder
        for stray in set(folder.stage.iterdir()) - {folder.staged(f"{product.name}.fits") for product in plan.products}:
            stray.unlink()
        intact = all(folder.staged(f"{product.name}.fits").exists() for product in plan.products)
        for tile in [] if intact else plan.tiles:
            self._record(tile).unlink(missing_ok=True)
        self.files = {}
        for product in plan.products:
            shape = (*plan.planes(product), *plan.field.grid.shape)
            header = product_header(product, shared, shape, plan.field.observation.unit, search_of(plan.settings)[1])
            self.files[product.name] = ImageFile(folder.staged(f"{product.name}.fits"), header)
        self._unsynced: list[tuple[Tile, np.ndarray]] = []
        self._sync_due = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._sync()
        finally:
            for file in self.files.values():
                file.close()

    def _record(self, tile: Tile) -> Path:
        return self.folder.work / "tiles" / f"{tile[0].start}_{tile[1].start}.npy"

    def remaining(self) -> list[Tile]:
        return [tile for tile in self.plan.tiles if not self._record(tile).exists()]

    def add(self, tile: Tile, results: Results) -> None:
        for product in self.plan.products:
            self.files[product.name].write(*tile, results.dense(product.name, *self.plan.planes(product)).T)
        self._unsynced.append((tile, results.components))
        if time.monotonic() >= self._sync_due:
            self._sync()

    def _sync(self) -> None:
        """A tile counts as finished only once its pixels are on the disk; its record holds its components."""
        began = time.monotonic()
        for file in self.files.values():
            file.sync()
        for tile, components in self._unsynced:
            draft = self._record(tile).with_suffix(".part")
            with draft.open("wb") as stream:
                np.save(stream, components)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(self._record(tile))
        self._unsynced = []
        self._sync_due = time.monotonic() + max(_SYNC_EVERY_S, (time.monotonic() - began) / _SYNC_SHARE)

    def components(self) -> Iterator[np.ndarray]:
        return (np.load(self._record(tile)) for tile in self.plan.tiles)
