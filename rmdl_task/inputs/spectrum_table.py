"""Spectra with their positions and details, before they are gathered into bands; and joining those of one source."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.coordinates import SkyCoord

from ..errors import InputError
from ..imaging.positions import unit_vectors
from .polspectra import DETAILS
from .spectrum import Spectrum
from .spectrum_file import SpectrumFile

log = logging.getLogger(__name__)
_SAME_SOURCE_DEG = 1 / 60  # or the larger beam: lists from two telescopes differ by less
# How the bands' details become those of the source. For the others, that of the lowest band stands.
_COMBINED: dict[str, Callable] = {
    "extraction_flags": np.bitwise_or.reduce,
    "leakage_removed": np.min,  # which is blank unless all bands have one
    **dict.fromkeys(("leakage", "leakage_err", "confusion", "cross_hand_removed"), np.fmax.reduce),
    **dict.fromkeys(("area_ratio", "neighbours", "unlisted_neighbours"), np.fmax.reduce),
    **dict.fromkeys(("telescope", "dataref"), lambda texts: b"+".join(dict.fromkeys(texts))),
}


def joined_details(details: Sequence[dict[str, np.ndarray]], counts: Sequence[int]) -> dict[str, np.ndarray]:
    """Concatenates the details of several tables with so many rows, with blanks where a table lacks one."""
    return {
        name: np.concatenate(
            [table.get(name, np.full(count, blank)) for table, count in zip(details, counts, strict=True)]
        )
        for name, (blank, _) in DETAILS.items()
        if any(name in table for table in details)
    }


@dataclass(frozen=True, eq=False)
class SpectrumTable:
    """Spectra with the position and the details of each row."""

    spectra: SpectrumFile
    position_deg: np.ndarray  # (2, row): ICRS right ascension and declination, or NaN
    details: dict[str, np.ndarray]  # those of `DETAILS` that any row has, with a value for each

    @property
    def on_sky(self) -> bool:
        return bool(np.isfinite(self.position_deg).any())

    def sky(self, rows: np.ndarray | slice) -> SkyCoord:
        """Returns the ICRS positions of these rows; NaN without positions."""
        return SkyCoord(*self.position_deg[:, rows], unit="deg")

    def detail(self, name: str) -> np.ndarray:
        """Returns one of `DETAILS` as (row), with its blank value if the table lacks it."""
        return self.details[name] if name in self.details else np.full(len(self.spectra), DETAILS[name][0])


def concatenated(tables: Sequence[SpectrumTable], scratch: Path) -> SpectrumTable:
    """Concatenates the rows of several tables. They have positions only if all the tables do."""
    if len(tables) == 1:
        return tables[0]
    spectra = SpectrumFile(scratch, [name for table in tables for name in table.spectra.names])
    spectra.put(range(len(spectra)), (spectrum for table in tables for spectrum in table.spectra.each(slice(None))))
    position_deg = np.concatenate([table.position_deg for table in tables], 1)
    details = joined_details([table.details for table in tables], [len(table.spectra) for table in tables])
    return SpectrumTable(spectra, np.where(all(table.on_sky for table in tables), position_deg, np.nan), details)


def _check_one_place(table: SpectrumTable, rows_by_name: dict[str, list[int]]) -> None:
    first = np.array([rows_by_name[name][0] for name in table.spectra.names])
    vectors, beam_deg = unit_vectors(*table.position_deg), table.detail("beam_maj")
    apart_deg = np.degrees(np.linalg.norm(vectors - vectors[first], axis=1))
    if (far := apart_deg > np.fmax(_SAME_SOURCE_DEG, np.fmax(beam_deg, beam_deg[first]))).any():
        raise InputError(
            f"The bands of {table.spectra.names[far.argmax()]!r} lie {apart_deg[far.argmax()]:.3g} degrees apart, so "
            "they are not one source. Spectra are joined by their names: give each source its own, in every band."
        )


def joined_by_name(table: SpectrumTable, scratch: Path) -> SpectrumTable:
    """Joins the spectra that share a name into one row. Raises `InputError` if they lie apart."""
    rows_by_name = defaultdict(list)
    for row, name in enumerate(table.spectra.names):
        rows_by_name[name].append(row)
    _check_one_place(table, rows_by_name)
    entries, beam_deg = table.spectra.entries, np.nan_to_num(table.detail("beam_maj"))
    # The bands that have data, from the lowest in frequency up.
    members = [
        sorted([row for row in rows if entries["channels"][row]] or rows[:1], key=lambda row: -entries["mean_m2"][row])
        for rows in rows_by_name.values()
    ]
    spectra = SpectrumFile(scratch, list(rows_by_name))
    spectra.put(range(len(members)), (Spectrum.joined(list(table.spectra.each(rows))) for rows in members))
    lowest, widest = [rows[0] for rows in members], [max(rows, key=beam_deg.__getitem__) for rows in members]
    details = {}
    for name, values in table.details.items():
        if name in _COMBINED:
            details[name] = np.array([_COMBINED[name](values[rows]) for rows in members])
        else:
            details[name] = values[widest if name.startswith("beam_") else lowest]
    log.info("%d of %d sources have several bands.", sum(len(rows) > 1 for rows in members), len(members))
    return SpectrumTable(spectra, table.position_deg[:, lowest], details)
