"""Text spectra and PolSpectra tables as a source, with a row for each spectrum."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
from astropy import units

from ..analysis.batch import Batch
from ..errors import InputError
from ..faraday.band import MIN_CHANNELS, Band
from ..parset.bands import split_bands
from ..parset.options import Settings
from .angles import sky_position
from .calibration import open_calibration
from .cubes.sky import SkyGrid
from .field_calibration import SolvedField
from .files import find_files
from .foreground import Foreground, check_cover
from .polspectra import Part, read_polspectra
from .positions import distinct_names, is_pixel, pixel_of, read_positions
from .shared_bands import share_bands
from .source import HeldTile, KnownLeakage, TileSize
from .spectrum import Spectrum
from .spectrum_file import SpectrumFile, StoredBatch
from .spectrum_table import SpectrumTable, concatenated, joined_by_name, joined_details
from .table_calibration import calibrate_table
from .table_file import format_by_ending
from .text import read_columns, remark

log = logging.getLogger(__name__)
_NEAR_DEG = 2 / 3600  # the rounding of a typed position
_POSITIONS_AT_ONCE = 2**15


@dataclass(frozen=True, eq=False)
class StoredTile(HeldTile):
    """A `Tile` whose spectra are read from a `SpectrumFile`."""

    batch: StoredBatch  # type: ignore[assignment]

    def read(self) -> Batch:
        return self.batch.take(slice(None))


@dataclass(frozen=True, eq=False)
class TableSource(SpectrumTable):
    """A table of spectra as a `Source`. `x` of a component is its row.

    The spectra wait in a file, and only a few values of each row are in memory.
    """

    bands: list[Band]
    batches: list[StoredBatch]  # one a band, as is `leakage`
    leakage: list[KnownLeakage]
    unit: str = "Jy"
    solved_fields: tuple[SolvedField, ...] = ()

    @property
    def names(self) -> list[str]:
        """The distinct name of each row."""
        return self.spectra.names

    @property
    def count(self) -> int:
        """The number of rows."""
        return len(self.spectra)

    @property
    def has_stokes_i(self) -> bool:
        return any(batch.has_stokes_i for batch in self.batches)

    def with_foreground(self, foreground: Foreground, scratch: Path) -> Self:
        parts = (slice(start, start + _POSITIONS_AT_ONCE) for start in range(0, self.count, _POSITIONS_AT_ONCE))
        values = np.concatenate([foreground.at(self.sky(rows)).astype(np.float32) for rows in parts], 1)
        check_cover(values)
        return replace(self, batches=[replace(batch, foreground=values[:, batch.row]) for batch in self.batches])

    def tiles(self, size: TileSize) -> list[StoredTile]:
        tiles = []
        for number, (band, batch) in enumerate(zip(self.bands, self.batches, strict=True)):
            step = size(band, len(batch))
            parts = [batch.part(slice(start, start + step)) for start in range(0, len(batch), step)]
            tiles += [StoredTile(number, part, self.position_deg[:, part.row]) for part in parts]
        return tiles

    def row_of(self, typed: str, grid: SkyGrid | None = None) -> int:
        """Finds the row that a user means.

        Args:
            typed: A row's name; or else an ICRS position or a pixel within a beam of it.
            grid: The grid that a pixel refers to.

        Raises:
            InputError: If there is no such row.
        """
        # FITS tables spell other letters than ASCII's as escapes.
        escaped = typed.encode("ascii", "backslashreplace").decode()
        for name in (typed, unicodedata.normalize("NFKC", " ".join(typed.split())), escaped):
            with suppress(ValueError):
                return self.names.index(name)
        with suppress(ValueError, Warning, units.UnitsError):
            where = (
                grid.position(*map(np.array, pixel_of(typed, grid)))
                if grid and is_pixel(typed)
                else sky_position(typed)
            )
            apart_deg = self.sky(slice(None)).separation(where).deg
            row = int(np.nanargmin(apart_deg))
            if apart_deg[row] <= np.fmax(self.details["beam_maj"][row] if "beam_maj" in self.details else 0, _NEAR_DEG):
                return row
        raise InputError(f"No spectrum is named {typed!r}, or lies there. Give a name such as {self.names[0]!r}.")


def _parts(path: Path, settings: Settings) -> Iterator[Part]:
    if kind := format_by_ending(path):
        yield from read_polspectra(path, kind)
    else:
        spectrum = Spectrum.of(path.stem, read_columns(path, settings.columns or ()), str(path))
        yield Part([spectrum], np.full((2, 1), np.nan), {})


def _read(settings: Settings, scratch: Path) -> tuple[SpectrumTable, list[np.ndarray]]:
    """Reads the spectra, which have positions only if all their files do. Also returns the rows of each field."""
    # Each table is taken for a field, and so are all the files of a single spectrum together.
    spectra, positions, details, starts = SpectrumFile(scratch), [], [], [0]
    for path in find_files(str(settings.spectra), "spectra"):
        for part in _parts(path, settings):
            spectra.extend(part.spectra)
            positions.append(part.position_deg)
            details.append(part.details)
        starts.append(len(spectra))
    located = all(np.isfinite(where).any() for where in positions if where.size)
    position_deg = np.where(located, np.concatenate(positions, 1), np.nan)
    if settings.positions:
        position_deg = _positions_by_name(settings, spectra.names)
    files = [np.arange(*ends) for ends in pairwise(starts)]
    fields = [rows for rows in files if len(rows) > 1] + [np.array([rows[0] for rows in files if len(rows) == 1], int)]
    return SpectrumTable(
        spectra, position_deg, joined_details(details, [part_deg.shape[1] for part_deg in positions])
    ), fields


def _positions_by_name(settings: Settings, names: list[str]) -> np.ndarray:
    """Looks up each name's ICRS position in the file `positions`, as (2, name) in degrees."""
    listed, where = read_positions(str(settings.positions), columns=settings.columns)
    listed, names = ([unicodedata.normalize("NFKC", name) for name in texts] for texts in (listed, names))
    rows, counts = {name: row for row, name in enumerate(listed)}, Counter(listed)
    if twice := [name for name in names if counts[name] > 1]:
        raise InputError(f"positions = {settings.positions} lists {twice[0]!r} twice. Keep one.")
    if missing := [name for name in names if name not in rows]:
        raise InputError(
            f"positions = {settings.positions} has no row named {missing[0]!r}. "
            "Its name column must hold each spectrum's name: for a text file, the file's name less its ending."
        )
    return np.stack([where.ra.deg, where.dec.deg])[:, [rows[name] for name in names]]


def _open_band(settings: Settings, scratch: Path) -> tuple[SpectrumTable, list[SolvedField]]:
    """The corrected spectra of one entry of `spectra`, and the solutions of their fields."""
    calibration, (table, fields) = open_calibration(settings, scratch), _read(settings, scratch)
    if not (usable := table.spectra.usable).any():
        raise InputError(
            f"spectra = {settings.spectra} holds no spectrum with {MIN_CHANNELS} valid channels: finite Q and U that "
            "are not flagged, with errors above 0. Check the files."
        )
    if not usable.all():
        first = table.spectra.names[usable.argmin()]
        log.info("%d spectra, such as %s, have under %d valid channels.", (~usable).sum(), first, MIN_CHANNELS)
    return table, calibrate_table(table, fields, calibration, settings)


def open_spectra(settings: Settings, scratch: Path) -> TableSource:
    """Reads, corrects and joins the spectra of the files that `settings.spectra` matches.

    Args:
        settings: The run's parset values.
        scratch: A folder for the spectra, which must last as long as the source.

    Raises:
        InputError: If a file cannot be read, or no spectrum is usable.
    """
    remark.cache_clear()
    tables, solved = zip(*(_open_band(band, scratch) for band in split_bands(settings)), strict=True)
    table = concatenated(tables, scratch)
    table = joined_by_name(table, scratch) if settings.join_bands else table
    spectra, details = table.spectra, table.details
    spectra.names = distinct_names(spectra.names)
    fields = tuple(field for band_fields in solved for field in band_fields)
    return TableSource(spectra, table.position_deg, details, *share_bands(spectra, details), solved_fields=fields)
