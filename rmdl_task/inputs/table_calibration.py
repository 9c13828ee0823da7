"""Correcting the spectra of a table in place: for what the settings name, and for what each field's sources show."""

from dataclasses import replace

import numpy as np

from ..errors import InputError
from ..faraday.band import Band
from ..faraday.flags import Flag
from ..imaging.field_calibration.calibrators import LEAST_SNR, choose_calibrators
from ..imaging.field_calibration.solution import MIN_CALIBRATORS
from ..parset.options import Settings
from .calibration import Calibration, Losses
from .field_calibration import SolvedField, grid_around, solve_on_grid
from .ionosphere import names_a_method
from .shared_bands import on_grids, sample_of
from .spectrum import Spectrum
from .spectrum_file import StoredBatch
from .spectrum_table import SpectrumTable

_MOST_AREA_RATIO = 1.7  # of a compact source over the beam: it is then 1.3 beams wide
_VOXELS_AT_ONCE = 2**18
# Nearer sources may be the lobes or knots of one, whose angles are not independent.
_LEAST_APART_BEAMS, _LEAST_APART_DEG = 5, 0.5 / 60


def _check_not_corrected(table: SpectrumTable, calibration: Calibration) -> None:
    methods, names = table.details.get("ionosphere", np.zeros(0, bytes)), table.spectra.names
    if calibration.ionosphere and (done := [name for name in set(methods.tolist()) if names_a_method(name.decode())]):
        raise InputError(
            f"The spectrum {names[np.argmax(methods == done[0])]} is already corrected for the ionosphere "
            f"({done[0].decode()}), its table says. Leave ionosphere out."
        )
    if calibration.leakage and (removed := table.detail("leakage_removed") > 0).any():
        raise InputError(
            f"The spectrum {names[removed.argmax()]} is already corrected for leakage, its table says. "
            "Leave leakage_q and leakage_u out."
        )


def _awaits_solution(table: SpectrumTable, rows: np.ndarray) -> np.ndarray:
    """A mask (row) of the sources that have a position, and whose field was not solved before."""
    return np.isnan(table.detail("cross_hand_removed")[rows]) & np.isfinite(table.position_deg[:, rows]).all(0)


def _could_calibrate(table: SpectrumTable, rows: np.ndarray) -> np.ndarray:
    """A mask (row) of the sources that are bright, compact and alone, and whose field was not solved before."""
    clear = table.detail("extraction_flags")[rows] & (Flag.EDGE | Flag.BLENDED) == 0
    clear &= ~(table.detail("area_ratio")[rows] > _MOST_AREA_RATIO) & ~(table.detail("neighbours")[rows] > 0)
    return clear & _awaits_solution(table, rows) & (table.spectra.entries["snr_i"][rows] >= LEAST_SNR)


def _solved(
    table: SpectrumTable, stored: StoredBatch, band: Band, calibration: Calibration, settings: Settings
) -> SolvedField | None:
    """Solves one field from its calibrators; None if it has too few."""
    stored = stored.part(_could_calibrate(table, stored.row))
    if len(stored) < MIN_CALIBRATORS or not (grid := grid_around(*table.position_deg[:, stored.row])):
        return None
    x, y = grid.wcs.wcs_world2pix(*table.position_deg[:, stored.row], 0)
    apart_deg = max(
        _LEAST_APART_DEG, _LEAST_APART_BEAMS * np.median(np.nan_to_num(table.detail("beam_maj")[stored.row]))
    )
    chosen = choose_calibrators(position := x + 1j * y, stored.entries["snr_i"], apart_deg / grid.pixel_deg)
    rows = stored.row[chosen]
    removed_rm = table.detail("ionosphere_rm")[rows]
    batch = calibration.without_given_leakage(stored.take(chosen), band, table.sky(rows), removed_rm)
    with_leakage = calibration.leakage is None and np.isnan(table.detail("leakage_removed")[rows]).all()
    return solve_on_grid(batch, band, grid, position[chosen], settings, removed_rm, with_leakage)


def _apply(table: SpectrumTable, stored: StoredBatch, band: Band, calibration: Calibration, losses: Losses) -> None:
    """Corrects these rows of the table in place, and records that in their details."""
    step = max(1, _VOXELS_AT_ONCE // len(band))
    for part in (stored.part(slice(start, start + step)) for start in range(0, len(stored), step)):
        rows, places = part.row, table.sky(part.row) if table.on_sky else None
        if calibration:
            batch = calibration.apply(part.take(slice(None)), band, places, losses, table.detail("ionosphere_rm")[rows])
            table.spectra.put(rows, (Spectrum.in_batch("", batch, place, band) for place in range(len(rows))))
        for name, values in calibration.details(band, places, len(rows)).items():
            column = table.detail(name)
            table.details[name] = column.astype(np.result_type(column, values), copy=False)
            table.details[name][rows] = values


def calibrate_table(
    table: SpectrumTable, fields: list[np.ndarray], calibration: Calibration, settings: Settings
) -> list[SolvedField]:
    """Corrects the table in place, and returns the solutions. `fields` holds the rows of each field to solve."""
    _check_not_corrected(table, calibration)
    usable, losses, solved = table.spectra.usable, Losses(), []
    checked = not calibration
    for rows in (rows[usable[rows]] for rows in fields):
        solvable = settings.field_calibration != "none" and _could_calibrate(table, rows).sum() >= MIN_CALIBRATORS
        solvable = solvable and grid_around(*table.position_deg[:, rows[_could_calibrate(table, rows)]]) is not None
        for band, stored in on_grids(table.spectra, rows) if calibration or solvable else ():
            if not checked:
                sample, checked = sample_of(np.flatnonzero(usable), band), True
                has_stokes_i = bool(table.spectra.entries["has_i"].any())
                calibration.check(band, table.sky(sample) if table.on_sky else None, len(sample), has_stokes_i)
            field = _solved(table, stored, band, calibration, settings) if solvable else None
            # The solution is not known for a row without a position, and a row that was solved before has had its own.
            awaiting = _awaits_solution(table, stored.row)
            _apply(table, stored.part(awaiting), band, replace(calibration, field=field), losses)
            _apply(table, stored.part(~awaiting), band, calibration, losses)
            solved += [field] if field else []
    losses.report()
    if not table.spectra.usable.any():
        raise InputError(
            "No spectrum is left once corrected: Stokes I or the leakage is blank wherever Q and U are not."
        )
    return solved
