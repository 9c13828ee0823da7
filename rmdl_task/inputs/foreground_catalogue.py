"""A catalogue of RMs as the Galactic foreground."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.coordinates import SkyCoord

from ..errors import InputError
from ..imaging.coarse_grid import CoarseGrid
from ..imaging.kriging import SAME_SOURCE_RAD, KrigedSky
from ..imaging.positions import unit_vectors
from .angles import cell_text
from .cubes.sky import SkyGrid
from .positions import is_position_title, read_positions
from .table_file import read_table
from .text_table import Rows
from .titles import plain

log = logging.getLogger(__name__)
_RM_TITLES, _ERROR_TITLES = ("rm",), ("rmerr", "rmerror", "erm", "drm", "errrm", "sigmarm")
_ROWS_AT_ONCE = 50_000
# The foreground of an image is computed at nodes. It has no structure finer than the spacing of the sources.
_MOST_NODES_A_SIDE, _NODES_A_SPACING = 128, 3


@dataclass(frozen=True)
class CatalogueForeground:
    """A `Foreground` that is interpolated between the RMs of a catalogue."""

    sky: KrigedSky
    origin: str

    def at(self, positions: SkyCoord, left_out_rad: float = SAME_SOURCE_RAD) -> np.ndarray:
        return self.sky.at(unit_vectors(positions.icrs.ra.deg, positions.icrs.dec.deg), left_out_rad)

    def on_grid(self, grid: SkyGrid) -> CoarseGrid:
        pixel_rad = np.radians(grid.pixel_deg)
        apart_rad = max(
            SAME_SOURCE_RAD / 2,
            self.sky.spacing_rad(unit_vectors(grid.centre.ra.deg, grid.centre.dec.deg)) / _NODES_A_SPACING,
        )
        step = max(1, min(int(apart_rad / pixel_rad), max(grid.shape) // 4), max(grid.shape) // _MOST_NODES_A_SIDE)
        # A source must be left out of all four nodes around it.
        left_out_rad = max(SAME_SOURCE_RAD, 1.5 * step * pixel_rad)
        return CoarseGrid.of(lambda x, y: self.at(grid.position(x, y), left_out_rad), grid.shape, step)


def _kind_of(title: str) -> str:
    return "rm" if plain(title) in _RM_TITLES + _ERROR_TITLES else "position" * is_position_title(title)


def _rm_columns(rows: Rows) -> np.ndarray:
    """Reads the RM and its error, (2, row)."""
    # The RM is NaN for pulsars and leakage, which do not probe the whole Galaxy.
    columns = {plain(title): column for column, title in enumerate(rows.titles)}
    places = [
        next((columns[title] for title in titles if title in columns), -1) for titles in (_RM_TITLES, _ERROR_TITLES)
    ]
    if -1 in places:
        raise InputError(f"galactic_rm = {rows.path} has {rows.listing()}, but a catalogue needs rm and rm_err.")
    rm_and_error = np.stack([rows.numbers(column) for column in places])
    for title, words in (("type", ("pulsar",)), ("onlyleakage", ("true", "1"))):
        if title in columns:
            rm_and_error[0, [cell_text(cell).lower() in words for cell in rows.columns[columns[title]]]] = np.nan
    return rm_and_error


def read_catalogues(paths: list[Path], origin: str) -> CatalogueForeground:
    """Fits the foreground to the RMs in these tables. Raises `InputError` or `ValueError`."""
    parts = [rows for path in paths for rows in map(_rm_columns, read_table(path, _kind_of, _ROWS_AT_ONCE))]
    rm, error = np.concatenate(parts, 1)
    positions = [read_positions(str(path), "galactic_rm")[1] for path in paths]
    vectors = np.concatenate([unit_vectors(where.ra.deg, where.dec.deg) for where in positions])
    used = np.isfinite(rm) & np.isfinite(error) & (error >= 0)
    sky = KrigedSky.fit(vectors[used], rm[used], error[used])
    log.info(
        "The Galactic RM is interpolated between %d RMs. They scatter about it by %.2g rad/m2 beyond their errors.",
        sky.tree.n,
        sky.extragalactic_radm2,
    )
    return CatalogueForeground(sky, origin)
