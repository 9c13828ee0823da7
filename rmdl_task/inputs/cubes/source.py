"""Cubes as a source: tiles of whole rows where those fit, because they lie together in the files."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from ...analysis.batch import Batch
from ...faraday.band import Band
from ...imaging.coarse_grid import CoarseGrid
from ..field_calibration import SolvedField
from ..foreground import Foreground, check_cover
from ..source import KnownLeakage, TileSize
from .field import Field
from .image import scratch_file


@dataclass(frozen=True, eq=False)
class CubeTile:
    """A rectangle of the cubes, as a `Tile`. Rows and columns are those of the products."""

    source: "CubeSource"
    ys: slice
    xs: slice
    band_number: int = 0

    @property
    def key(self) -> str:
        return f"{self.ys.start}-{self.ys.stop}_{self.xs.start}-{self.xs.stop}"

    def read(self) -> Batch:
        batch = self.source.field.read(self.ys, self.xs)
        if self.source.foreground is None:
            return batch
        path, step = self.source.foreground
        values = CoarseGrid(np.load(path, "r"), step).at(np.r_[self.ys], np.r_[self.xs])
        return replace(batch, foreground=values.reshape(2, -1))

    def pieces(self, spectra: int) -> list["CubeTile"]:
        ys, xs = self.ys, self.xs
        height, width = max(1, spectra // (xs.stop - xs.start)), min(xs.stop - xs.start, spectra)
        return [
            CubeTile(self.source, slice(y, min(y + height, ys.stop)), slice(x, min(x + width, xs.stop)))
            for y in range(ys.start, ys.stop, height)
            for x in range(xs.start, xs.stop, width)
        ]

    def locate(self, places: np.ndarray) -> dict[str, np.ndarray]:
        y, x = np.divmod(places, self.xs.stop - self.xs.start)
        y, x = y + self.ys.start, x + self.xs.start
        position = self.source.field.grid.position(x, y)
        return {"x": x, "y": y, "ra": position.ra.deg, "dec": position.dec.deg}


@dataclass(frozen=True, eq=False)
class CubeSource:
    """Cubes as a `Source`, which describes its methods. Each pixel is a spectrum."""

    field: Field
    foreground: tuple[Path, int] | None = None  # the file of a coarse grid, which is too large to travel, and its step

    @property
    def bands(self) -> list[Band]:
        return [self.field.band]

    @property
    def leakage(self) -> list[KnownLeakage]:
        return [replace(self.field.calibration.known_leakage(self.field.band), mirror_limit=self.field.mirror_limit)]

    @property
    def solved_fields(self) -> tuple[SolvedField, ...]:
        return self.field.calibration.solved_fields

    @property
    def has_stokes_i(self) -> bool:
        return self.field.total_excess is not None

    @property
    def whole_band_err(self) -> float | None:
        return self.field.whole_band_err

    @property
    def on_sky(self) -> bool:
        return self.field.grid.on_sky

    def with_foreground(self, foreground: Foreground, scratch: Path) -> Self:
        coarse, path = foreground.on_grid(self.field.grid), scratch_file(scratch)
        check_cover(coarse.values)
        with path.open("wb") as file:
            np.save(file, coarse.values)
        return replace(self, foreground=(path, coarse.step))

    def tiles(self, size: TileSize) -> list[CubeTile]:
        rows, columns = self.field.grid.shape
        return CubeTile(self, slice(0, rows), slice(0, columns)).pieces(size(self.field.band, rows * columns))
