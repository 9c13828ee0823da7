"""Text spectra and PolSpectra tables as a source, with a row for each spectrum."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from astropy import units
from astropy.coordinates import SkyCoord

from ..analysis.batch import Batch
from ..errors import InputError
from ..faraday.band import MIN_CHANNELS, Band
from ..parset.options import Settings
from .angles import sky_position
from .calibration import Calibration, Losses, open_calibration
from .cubes.sky import SkyGrid
from .files import find_files
from .foreground import Foreground, check_cover
from .ionosphere import names_a_method
from .polspectra import DETAILS, Part, read_polspectra
from .positions import distinct_names, is_pixel, pixel_of, read_positions
from .shared_bands import sample_of, share_bands
from .source import HeldTile, KnownLeakage, TileSize
from .spectrum import Spectrum
from .spectrum_file import SpectrumFile, StoredBatch
from .table_file import format_by_ending
from .text import read_columns, remark

log = logging.getLogger(__name__)
_NEAR_DEG = 2 / 3600  # the rounding of a typed position
_VOXELS_AT_ONCE, _POSITIONS_AT_ONCE = 2**18, 2**15


@dataclass(frozen=True, eq=False)
class StoredTile(HeldTile):
    batch: StoredBatch  # type: ignore[assignment]

    def read(self) -> Batch:
        return self.batch.take(slice(None))


@dataclass(frozen=True, eq=False)
class TableSource:
    """The spectra wait in a file, and only a few values of each row are in memory. `x` of a component is its row."""

    bands: list[Band]
    batches: list[StoredBatch]  # one a band, as is `leakage`
    leakage: list[KnownLeakage]
    spectra: SpectrumFile
    position_deg: np.ndarray  # (2, row): ICRS right ascension and declination, or NaN
    details: dict[str, np.ndarray]  # those of `DETAILS` that any row has, with a value for each
    unit: str = "Jy"

    @property
    def names(self) -> list[str]:
        return self.spectra.names

    @property
    def count(self) -> int:
        return len(self.spectra)

    @property
    def has_stokes_i(self) -> bool:
        return any(batch.has_stokes_i for batch in self.batches)

    @property
    def on_sky(self) -> bool:
        return bool(np.isfinite(self.position_deg).any())

    def sky(self, rows: np.ndarray | slice) -> SkyCoord:
        """ICRS; NaN without positions."""
        return SkyCoord(*self.position_deg[:, rows], unit="deg")

    @property
    def leakage_was_removed(self) -> bool:
        """From every spectrum that has data, by this run or by the one that wrote their table."""
        removed = self.details.get("leakage_removed")
        return removed is not None and bool((removed[self.spectra.entries["channels"] > 0] >= 0).all())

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
        """The row with this name, or else the one within a beam of this ICRS position, or of this pixel of `grid`.

        Raises `InputError`.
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


def _parts(settings: Settings) -> Iterator[Part]:
    for path in find_files(str(settings.spectra), "spectra"):
        if kind := format_by_ending(path):
            yield from read_polspectra(path, kind)
        else:
            spectrum = Spectrum.of(path.stem, read_columns(path, settings.columns or ()), str(path))
            yield Part([spectrum], np.full((2, 1), np.nan), {})


def _read_into(spectra: SpectrumFile, settings: Settings) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the `position_deg` and `details` of a source. It has positions only if all its files have them."""
    positions, details = [], []
    for part in _parts(settings):
        spectra.extend(part.spectra)
        positions.append(part.position_deg)
        details.append(part.details)
    located = all(np.isfinite(where).any() for where in positions if where.size)
    return np.where(located, np.concatenate(positions, 1), np.nan), {
        name: np.concatenate(
            [own.get(name, np.full(where.shape[1], blank)) for own, where in zip(details, positions, strict=True)]
        )
        for name, (blank, _) in DETAILS.items()
        if any(name in own for own in details)
    }


def _positions_by_name(settings: Settings, names: list[str]) -> np.ndarray:
    """(2, name), in degrees."""
    listed, where = read_positions(str(settings.positions), columns=settings.columns)
    listed, names = ([unicodedata.normalize("NFKC", name) for name in own] for own in (listed, names))
    rows, counts = {name: row for row, name in enumerate(listed)}, Counter(listed)
    if twice := [name for name in names if counts[name] > 1]:
        raise InputError(f"positions = {settings.positions} lists {twice[0]!r} twice. Keep one.")
    if missing := [name for name in names if name not in rows]:
        raise InputError(
            f"positions = {settings.positions} has no row named {missing[0]!r}. "
            "Its name column must hold each spectrum's name: for a text file, the file's name less its ending."
        )
    return np.stack([where.ra.deg, where.dec.deg])[:, [rows[name] for name in names]]


def _check_not_corrected(source: TableSource, calibration: Calibration) -> None:
    methods = source.details.get("ionosphere", np.zeros(0, bytes))
    if calibration.ionosphere and (done := [name for name in set(methods.tolist()) if names_a_method(name.decode())]):
        raise InputError(
            f"The spectrum {source.names[np.argmax(methods == done[0])]} is already corrected for the ionosphere "
            f"({done[0].decode()}), its table says. Leave ionosphere out."
        )
    if calibration.leakage and (removed := source.details.get("leakage_removed", np.zeros(0)) > 0).any():
        raise InputError(
            f"The spectrum {source.names[removed.argmax()]} is already corrected for leakage, its table says. "
            "Leave leakage_q and leakage_u out."
        )


def _calibrated(source: TableSource, calibration: Calibration) -> TableSource:
    """The bands are shared anew, because the corrections change the channels' weights."""
    _check_not_corrected(source, calibration)
    spectra, losses, found = source.spectra, Losses(), dict[str, np.ndarray]()
    some = sample_of(np.flatnonzero(spectra.usable), source.bands[0])
    calibration.check(source.bands[0], source.sky(some) if source.on_sky else None, len(some), source.has_stokes_i)
    for tile in source.tiles(lambda band, _: max(1, _VOXELS_AT_ONCE // len(band))):
        band, rows = source.bands[tile.band_number], tile.batch.row
        places = source.sky(rows) if source.on_sky else None
        earlier = source.details["ionosphere_rm"][rows] if "ionosphere_rm" in source.details else None
        batch = calibration.apply(tile.read(), band, places, losses, earlier)
        spectra.put(rows, (Spectrum.in_batch("", batch, place, band) for place in range(len(rows))))
        for name, values in calibration.details(band, places, len(rows)).items():
            found.setdefault(name, np.zeros(source.count, values.dtype))[rows] = values
    losses.report()
    if not spectra.usable.any():
        raise InputError(
            "No spectrum is left once corrected: Stokes I or the leakage is blank wherever Q and U are not."
        )
    details = source.details | found
    return TableSource(*share_bands(spectra, details), spectra, source.position_deg, details)


def open_spectra(settings: Settings, scratch: Path) -> TableSource:
    """The spectra of the files that `settings.spectra` matches, corrected, and kept in `scratch`."""
    remark.cache_clear()
    calibration, spectra = open_calibration(settings, scratch), SpectrumFile(scratch)
    position_deg, details = _read_into(spectra, settings)
    if not (usable := spectra.usable).any():
        raise InputError(
            f"spectra = {settings.spectra} holds no spectrum with {MIN_CHANNELS} valid channels: finite Q and U that "
            "are not flagged, with errors above 0. Check the files."
        )
    if not usable.all():
        first = spectra.names[usable.argmin()]
        log.info("%d spectra, such as %s, have under %d valid channels.", (~usable).sum(), first, MIN_CHANNELS)
    if settings.positions:
        position_deg = _positions_by_name(settings, spectra.names)
    spectra.names = distinct_names(spectra.names)
    source = TableSource(*share_bands(spectra, details), spectra, position_deg, details)
    return _calibrated(source, calibration) if calibration else source
