"""What every source of spectra provides, and the source whose spectra are all in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

import numpy as np
from astropy.coordinates import SkyCoord

from ..analysis.batch import Batch
from ..faraday.band import Band
from ..faraday.terms.cross_hand import MIRROR_LIMIT
from .field_calibration import SolvedField
from .foreground import Foreground

# Given a band and how many spectra it has, how many of them a tile should hold.
TileSize = Callable[[Band, int], int]


@dataclass(frozen=True)
class KnownLeakage:
    """What the input itself says of the leakage of Stokes I, and of mirror images, in one band."""

    rm_radm2: float = 0.0  # where it lies: at minus the ionosphere's RM, once that is removed
    share: float = 0.0  # of Stokes I, as a table estimates it; 0 without an estimate
    removed: bool = False  # whether a map or a solution of it has been subtracted
    mirror_limit: float = MIRROR_LIMIT  # the largest share of a source that a cross-hand phase may put in its image


class Tile(Protocol):
    """A part of a source on one band. It travels to a worker, which reads it."""

    @property
    def key(self) -> str:
        """A name that tells it from the other tiles of its source, and can be a file's."""

    @property
    def band_number(self) -> int:
        """The index of its band in `Source.bands`."""

    def read(self) -> Batch:
        """Reads its spectra."""

    def pieces(self, spectra: int) -> Sequence["Tile"]:
        """Splits it into parts, in order, of which none takes more memory to read than so many `spectra`."""

    def locate(self, places: np.ndarray) -> dict[str, np.ndarray]:
        """Returns `x`, `y`, and ICRS `ra` and `dec` in degrees, each (place), for these indices into its batch."""


class Source(Protocol):
    """Spectra on one band or several, which can be read tile by tile."""

    @property
    def bands(self) -> Sequence[Band]:
        """The sets of channels that its spectra have."""

    @property
    def leakage(self) -> Sequence[KnownLeakage]:
        """What is known of the leakage in each band."""

    @property
    def solved_fields(self) -> Sequence[SolvedField]:
        """What field calibration has found, for each field and band that had enough sources."""

    @property
    def has_stokes_i(self) -> bool:
        """Whether any of its spectra have Stokes I."""

    @property
    def on_sky(self) -> bool:
        """Whether its spectra have sky positions."""

    def with_foreground(self, foreground: Foreground, scratch: Path) -> Self:
        """Returns the same source, whose batches carry the Galactic RM.

        Args:
            foreground: The model of that RM.
            scratch: A folder for a map of it that is too large to send to the workers.
        """

    def tiles(self, size: TileSize) -> Sequence[Tile]:
        """Cuts it into tiles that cover it once, each of as many spectra as `size` says."""


@dataclass(frozen=True, eq=False)
class HeldTile:
    """A `Tile` whose spectra are in memory."""

    band_number: int
    batch: Batch
    position_deg: np.ndarray  # (2, spectrum)

    @property
    def key(self) -> str:
        return str(self.batch.row[0])

    def read(self) -> Batch:
        return self.batch

    def pieces(self, spectra: int) -> list[Self]:
        return [self]

    def locate(self, places: np.ndarray) -> dict[str, np.ndarray]:
        ra, dec = self.position_deg[:, places]
        return {"x": self.batch.row[places], "y": np.zeros_like(places), "ra": ra, "dec": dec}


@dataclass(frozen=True, eq=False)
class HeldSource:
    """A `Source` whose spectra are in memory: arrays, or an injection. `x` of a component is its row."""

    bands: list[Band]
    batches: list[Batch]  # one a band
    leakage: Sequence[KnownLeakage] = (KnownLeakage(),)
    solved_fields: Sequence[SolvedField] = ()

    @property
    def count(self) -> int:
        """The number of its spectra."""
        return sum(map(len, self.batches))

    @property
    def has_stokes_i(self) -> bool:
        return any(batch.i is not None for batch in self.batches)

    @property
    def on_sky(self) -> bool:
        return False

    def with_foreground(self, foreground: Foreground, scratch: Path) -> Self:
        values = foreground.at(SkyCoord(*np.full((2, self.count), np.nan), unit="deg")).astype(np.float32)
        return replace(self, batches=[replace(batch, foreground=values[:, batch.row]) for batch in self.batches])

    def tiles(self, size: TileSize) -> list[HeldTile]:
        tiles = []
        for number, (band, batch) in enumerate(zip(self.bands, self.batches, strict=True)):
            step = size(band, len(batch))
            parts = [batch.take(slice(start, start + step)) for start in range(0, len(batch), step)]
            tiles += [HeldTile(number, part, np.full((2, len(part)), np.nan)) for part in parts]
        return tiles
