"""The tables of a run's regions and of its structure functions, whether they come from maps or from an RM grid."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table

from ..analysis.corrections import in_rest_frame
from ..faraday.flags import FLAG_DTYPE
from ..imaging.screen.structure_function import COLUMNS
from ..inputs.region_areas import Area
from .cosmology import kpc_an_arcsec
from .file_sink import Delivery
from .headers import ascii_text
from .products import DEPTH
from .summary import Summary

SCREEN_FILES = ("apertures.fits", "structure_function.fits")
_DEPTH_SQ = "rad2/m4"


def with_errors(units: dict[str, str]) -> dict[str, str]:
    """Adds after each column's unit the same unit for its `_err` column."""
    return {name + end: unit for name, unit in units.items() for end in ("", "_err")}


def region_table(
    areas: list[Area], rows: list[dict[str, float]], count: str, units: dict[str, str], redshift: float | None
) -> Table:
    """Builds a row for each region: its flags, the column `count`, and those of `units`, with NaN for what it lacks."""
    units = units | {"radius": "arcsec", "position_angle": "deg"}
    columns = {name: np.array([row.get(name, np.nan) for row in rows], float) for name in units}
    columns["position_angle"] = np.array([area.position_angle_deg for area in areas])
    at_rest = in_rest_frame(columns, redshift, ("rm_residual", "rm_scatter", "qufit_sigma_rm"))
    units |= dict.fromkeys(at_rest, DEPTH)
    if redshift:
        at_rest["radius_kpc"], units["radius_kpc"] = columns["radius"] * kpc_an_arcsec(redshift), "kpc"
    integers = {
        name: np.array([row[name] for row in rows], kind) for name, kind in (("flags", FLAG_DTYPE), (count, np.int64))
    }
    names = {"name": [area.name for area in areas], "number": 1 + np.arange(len(rows), dtype=np.int32)}
    # Regions that were drawn about one point, and lie in one direction from it, make a profile.
    centres = [area.grid.position(*np.array(area.centre)).to_string(precision=5) for area in areas]
    return Table(names | integers | columns | at_rest, meta={"units": units, "centres": centres})


def structure_table(measured: dict[tuple[int, str], dict[str, np.ndarray]], redshift: float | None) -> Table:
    """Builds one table from the results of `structure_function`, keyed by their regions' numbers and names."""
    counts = [len(bins["value"]) for bins in measured.values()]
    columns = {
        "name": np.repeat(np.array([name for _, name in measured], str), counts),
        "number": np.repeat([number for number, _ in measured], counts).astype(np.int32),
    }
    columns |= {name: np.concatenate([[], *(bins[name] for bins in measured.values())]) for name in COLUMNS}
    columns["n_pairs"] = columns["n_pairs"].astype(np.int64)
    units = {"separation": "arcsec"} | dict.fromkeys(("value", "value_err", "noise", "smoothed_away"), _DEPTH_SQ)
    if redshift:
        columns["separation_kpc"], units["separation_kpc"] = columns["separation"] * kpc_an_arcsec(redshift), "kpc"
    for end in ("", "_err") if redshift is not None else ():
        columns[f"value_rest{end}"], units[f"value_rest{end}"] = columns[f"value{end}"] * (1 + redshift) ** 4, _DEPTH_SQ  # type: ignore[operator]
    return Table(columns, meta={"units": units})


def _write(path: Path, table: Table, primary: fits.Header) -> None:
    names = np.array([ascii_text(name) for name in table["name"]], bytes)
    extension = fits.table_to_hdu(Table({**table.columns, "name": names}))
    for name, unit in table.meta["units"].items():
        if unit:
            extension.columns[name].unit = unit
    fits.HDUList([fits.PrimaryHDU(header=primary), extension]).writeto(path, overwrite=True)


@dataclass(frozen=True)
class Screens:
    """A run's measures of its regions and its structure functions, ready to be written."""

    regions: Table | None  # the rows of apertures.fits
    structure: Table | None  # those of structure_function.fits
    facts: dict[str, str]  # for the summary

    def write(self, delivery: Delivery, summary: Summary, cards: dict) -> None:
        """Writes the tables, with these further cards, and adds them to the run's summary."""
        for name, table in zip(SCREEN_FILES, (self.regions, self.structure), strict=True):
            if table is not None:
                _write(delivery.path(name), table, fits.Header(cards) + delivery.history)
        summary.regions, summary.structure = self.regions, self.structure
        summary.facts |= self.facts
