"""The table of the regions that `apertures` names: their fluxes, fractions, mean RMs and RM scatters."""

from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table

from ..analysis.apertures import Photometer
from ..analysis.corrections import in_rest_frame
from ..faraday.flags import FLAG_DTYPE
from ..inputs.cubes.beams import jansky_per_beam
from ..inputs.cubes.field import Field
from ..inputs.region_areas import Area
from .headers import ascii_text
from .products import DEPTH, FLUX

_JANSKY = "Jy"
_WITH_ERRORS = {
    **{"pol_int_mean": FLUX, "pol_flux": _JANSKY, "stokes_i_mean": FLUX, "stokes_i_flux": _JANSKY},
    **{"stokes_i_index": "", "frac_pol": "", "rm_mean": DEPTH, "rm_scatter": DEPTH},
}
_PLAIN = {"ra": "deg", "dec": "deg", "n_beams": "", "rm_coverage": "", "rm_scale": "", "pol_int_limit": FLUX}


def _on_the_sky(row: dict[str, float], field: Field) -> dict[str, float]:
    """With the region's position, and its flux densities if the images state what those need."""
    if not row["n_pixels"]:
        return row
    observation, where = field.observation, field.grid.position(*np.array([row["x"], row["y"]]))
    row = row | {"ra": where.ra.deg, "dec": where.dec.deg}
    if observation.unit and observation.beam is not None and field.grid.on_sky:
        factor = (
            row["n_beams"]
            * jansky_per_beam(observation.unit, observation.beam[None], field.band.reference_hz, field.grid)[0]
        )
        for mean, flux in (("pol_int_mean", "pol_flux"), ("stokes_i_mean", "stokes_i_flux")):
            row |= {flux + end: factor * row[mean + end] for end in ("", "_err") if mean in row}
    return row


def aperture_table(photometer: Photometer, field: Field, areas: list[Area]) -> Table:
    """A row for each region, with NaN for what cannot be measured."""
    rows, unit = [_on_the_sky(photometer.measure(area), field) for area in areas], field.observation.unit
    measured = _WITH_ERRORS | dict.fromkeys(("galactic_rm", "rm_residual") * ("galactic_rm" in photometer.maps), DEPTH)
    units = _PLAIN | {name + end: own for name, own in measured.items() for end in ("", "_err")}
    columns = {name: np.array([row.get(name, np.nan) for row in rows], float) for name in units}
    at_rest = in_rest_frame(columns, photometer.setup.redshift, ("rm_residual", "rm_scatter"))
    whole = {
        name: np.array([row[name] for row in rows], kind)
        for name, kind in (("flags", FLAG_DTYPE), ("n_pixels", np.int64))
    }
    return Table(
        {"name": [area.name for area in areas], "number": 1 + np.arange(len(rows), dtype=np.int32)}
        | whole
        | columns
        | at_rest,
        meta={
            "units": {name: unit if own == FLUX else own for name, own in units.items()} | dict.fromkeys(at_rest, DEPTH)
        },
    )


def write_apertures(path: Path, table: Table, primary: fits.Header) -> None:
    plain = Table({**table.columns, "name": [ascii_text(name) for name in table["name"]]})
    extension = fits.table_to_hdu(plain)
    for name, unit in table.meta["units"].items():
        if unit:
            extension.columns[name].unit = unit
    fits.HDUList([fits.PrimaryHDU(header=primary), extension]).writeto(path, overwrite=True)
