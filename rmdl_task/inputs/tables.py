"""Text spectra and PolSpectra tables as a source, with a row for each spectrum."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.coordinates import SkyCoord

from ..errors import InputError
from ..faraday.band import MIN_CHANNELS
from .files import find_files
from .polspectra import read_polspectra, table_format
from .positions import read_positions
from .shared_bands import share_bands
from .source import HeldSource
from .spectrum import Spectrum
from .text import read_columns, remark

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, kw_only=True)
class TableSource(HeldSource):
    spectra: list[Spectrum]
    unit: str = "Jy"

    @property
    def names(self) -> list[str]:
        return [spectrum.name for spectrum in self.spectra]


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


def open_spectra(pattern: str, positions_file: str | None) -> TableSource:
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
    return TableSource(*share_bands(spectra), positions, spectra=spectra)
