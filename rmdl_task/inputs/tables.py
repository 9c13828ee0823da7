"""Text spectra and PolSpectra tables as a source, with a row for each spectrum."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from astropy import units
from astropy.coordinates import SkyCoord

from ..errors import InputError
from ..faraday.band import MIN_CHANNELS
from .angles import sky_position
from .calibration import NO_CALIBRATION, Calibration
from .files import find_files
from .polspectra import DETAILS, read_polspectra, table_format
from .positions import read_positions
from .shared_bands import share_bands
from .source import HeldSource
from .spectrum import Spectrum
from .text import read_columns, remark

log = logging.getLogger(__name__)
_NEAR_DEG = 2 / 3600  # the rounding of a typed position


@dataclass(frozen=True, eq=False, kw_only=True)
class TableSource(HeldSource):
    spectra: list[Spectrum]
    unit: str = "Jy"

    @property
    def names(self) -> list[str]:
        return [spectrum.name for spectrum in self.spectra]

    @property
    def sky(self) -> SkyCoord:
        """ICRS, one a row; NaN without positions."""
        return SkyCoord(*self.position_deg, unit="deg")

    @property
    def leakage_was_removed(self) -> bool:
        """From every spectrum that has data, by this run or by the one that wrote their table."""
        usable = (spectrum for spectrum in self.spectra if len(spectrum))
        return all(spectrum.details.get("leakage_removed", np.nan) >= 0 for spectrum in usable)

    def row_of(self, typed: str) -> int:
        """The row with this name, or else the one within a beam of this ICRS position. Raises `InputError`."""
        if typed in (names := self.names):
            return names.index(typed)
        with suppress(ValueError, Warning, units.UnitsError):
            apart_deg = self.sky.separation(sky_position(typed)).deg
            row = int(np.nanargmin(apart_deg))
            if apart_deg[row] <= np.fmax(self.spectra[row].details.get("beam_maj", np.nan), _NEAR_DEG):
                return row
        raise InputError(f"No spectrum is named {typed!r}, or lies there. Give a name such as {names[0]!r}.")

    @cached_property
    def details(self) -> dict[str, np.ndarray]:
        """Those of `DETAILS` that any spectrum has, with a value for each."""
        given = {name for spectrum in self.spectra for name in spectrum.details}
        return {
            name: np.array([spectrum.details.get(name, blank) for spectrum in self.spectra])
            for name, (blank, _) in DETAILS.items()
            if name in given
        }


def _read_file(path: Path) -> tuple[list[Spectrum], SkyCoord | None]:
    return (
        read_polspectra(path) if table_format(path) else ([Spectrum.of(path.stem, read_columns(path), str(path))], None)
    )


def _positions_by_name(file: str, names: list[str]) -> SkyCoord:
    listed, where = read_positions(file)
    rows = {name: row for row, name in enumerate(listed)}
    if len(rows) < len(listed):
        raise InputError(f"positions = {file} lists {Counter(listed).most_common(1)[0][0]!r} twice. Keep one.")
    if missing := [name for name in names if name not in rows]:
        raise InputError(
            f"positions = {file} has no row named {missing[0]!r}. "
            "Its name column must hold each spectrum's name: for a text file, the file's name less its ending."
        )
    return where[[rows[name] for name in names]]


def _check_not_corrected(source: TableSource, calibration: Calibration) -> None:
    for spectrum in source.spectra:
        method = spectrum.details.get("ionosphere", "Unknown")
        if calibration.ionosphere and method.lower() not in ("unknown", "none", "no", "uncorrected"):
            raise InputError(
                f"The spectrum {spectrum.name} is already corrected for the ionosphere ({method}), its table says. "
                "Leave ionosphere out."
            )
        if calibration.leakage and spectrum.details.get("leakage_removed", 0) > 0:
            raise InputError(
                f"The spectrum {spectrum.name} is already corrected for leakage, its table says. "
                "Leave leakage_q and leakage_u out."
            )


def _calibrated(source: TableSource, calibration: Calibration) -> TableSource:
    """The bands are shared anew, because the corrections change the channels' weights."""
    _check_not_corrected(source, calibration)
    spectra, where = list(source.spectra), source.positions
    calibration.check(source.bands[0], where, source.count, source.has_stokes_i)
    for band, batch in zip(source.bands, source.batches, strict=True):
        places = None if where is None else where[batch.row]
        removed, batch = calibration.typical_leakage(band, places, len(batch)), calibration.apply(batch, band, places)
        for place, row in enumerate(batch.row):
            details = spectra[row].details | calibration.details(removed[place])
            spectra[row] = replace(Spectrum.in_batch(spectra[row].name, batch, place, band), details=details)
    if max(map(len, spectra)) < MIN_CHANNELS:
        raise InputError(
            "No spectrum is left once corrected: Stokes I or the leakage is blank wherever Q and U are not."
        )
    return TableSource(*share_bands(spectra), where, spectra=spectra)


def open_spectra(pattern: str, positions_file: str | None, calibration: Calibration = NO_CALIBRATION) -> TableSource:
    """The spectra of the files that `pattern` matches. Positions come from `positions_file`, or else the tables."""
    remark.cache_clear()
    files = [_read_file(path) for path in find_files(pattern, "spectra")]
    spectra = [spectrum for own, _ in files for spectrum in own]
    unusable = [spectrum.name for spectrum in spectra if len(spectrum) < MIN_CHANNELS]
    if len(unusable) == len(spectra):
        raise InputError(
            f"spectra = {pattern} holds no spectrum with {MIN_CHANNELS} valid channels: finite Q and U, with errors "
            "above 0. Check the files."
        )
    if unusable:
        log.info("%d spectra, such as %s, have under %d valid channels.", len(unusable), unusable[0], MIN_CHANNELS)
    positions, given = None, [where for _, where in files if where is not None]
    if positions_file:
        positions = _positions_by_name(positions_file, [spectrum.name for spectrum in spectra])
    elif len(given) == len(files):
        positions = SkyCoord(*np.concatenate([[where.ra.deg, where.dec.deg] for where in given], 1), unit="deg")
    source = TableSource(*share_bands(spectra), positions, spectra=spectra)
    return _calibrated(source, calibration) if calibration else source
