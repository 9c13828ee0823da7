"""The table of the regions that `apertures` names: their fluxes, fractions, mean RMs and RM scatters."""

from pathlib import Path

import numpy as np
import torch
from astropy.io import fits
from astropy.table import Table

from ..analysis.corrections import in_rest_frame
from ..faraday.flags import FLAG_DTYPE, Flag
from ..faraday.stokes_i import MIN_SNR
from ..imaging.blocks import Block
from ..inputs.cubes.beams import jansky_per_beam
from ..inputs.region_areas import Area
from .aperture_flux import Photometer
from .aperture_rm import RegionRMs
from .headers import ascii_text
from .products import DEPTH, FLUX

_JANSKY = "Jy"
_WITH_ERRORS = {
    **{"pol_int_mean": FLUX, "pol_flux": _JANSKY, "stokes_i_mean": FLUX, "stokes_i_flux": _JANSKY},
    **{"stokes_i_index": "", "frac_pol": "", "rm_mean": DEPTH, "rm_scatter": DEPTH},
}
_PLAIN = {"ra": "deg", "dec": "deg", "n_beams": "", "rm_coverage": "", "rm_scale": "", "pol_int_limit": FLUX}
_PASSED_ON = (Flag.FEW_CHANNELS, Flag.POOR_FIT, Flag.BEYOND_RANGE, Flag.AMBIGUOUS_RM, Flag.LEAKAGE, Flag.UNPHYSICAL)
_NOTABLE_SHARE = 0.1  # of the pixels that have an RM or a flag, from which a flag of theirs is the row's
_COUNTED_SIDE_PIXELS = 500
_GUIDING_COVERAGE = 0.05  # with RMs in less of a region, its pixels together say better where the rest lie


def _row(photometer: Photometer, area: Area) -> dict[str, float]:
    pooling, rms = photometer.pooling, RegionRMs.of(photometer, area)
    field, observation, box = pooling.field, pooling.field.observation, Block(*pooling.field.box)
    if not rms.pixels or not (bounds := area.bounds(box)):
        return {
            "n_pixels": 0,
            "n_beams": 0,
            "flags": Flag.NO_DATA | Flag.EDGE * (area.shape is None or area.leaves(box)),
        }
    where = field.grid.position(*(rms.centre[::-1] / rms.pixels))
    row = {"ra": where.ra.deg, "dec": where.dec.deg, "n_pixels": rms.pixels, **rms.columns(pooling.ladder.threshold)}
    row["n_beams"] = rms.pixels / pooling.ladder.lattice.beam_area_pixels
    guided = row["rm_coverage"] > _GUIDING_COVERAGE
    row |= photometer.means(area, float(np.median(rms.sample["pool_rm"])) if guided else None)

    notable = _NOTABLE_SHARE * max(rms.telling, _GUIDING_COVERAGE * rms.pixels)
    flags: int = sum(flag for flag in _PASSED_ON if rms.flags[flag] > notable)
    flags |= Flag.AMBIGUOUS_RM * ("rm_mean" in row and rms.marginal(pooling.ladder.threshold))
    drawn = sum(int(area.covers(part).sum()) for part in bounds.split(_COUNTED_SIDE_PIXELS))
    flags |= Flag.EDGE * (area.leaves(box) or rms.pixels < drawn)
    if "stokes_i_mean" in row and row["stokes_i_mean"] > MIN_SNR * row["stokes_i_mean_err"]:
        row["frac_pol"] = row["pol_int_mean"] / row["stokes_i_mean"]
        row["frac_pol_err"] = (
            np.hypot(row["pol_int_mean_err"], row["frac_pol"] * row["stokes_i_mean_err"]) / row["stokes_i_mean"]
        )
        flags |= Flag.UNPHYSICAL * bool(row["frac_pol"] > 1 + 2 * row["frac_pol_err"])
    elif field.total_excess is not None:
        flags |= Flag.FAINT_STOKES_I
    if observation.unit and observation.beam is not None and field.grid.on_sky:
        factor = (
            row["n_beams"]
            * jansky_per_beam(observation.unit, observation.beam[None], field.band.reference_hz, field.grid)[0]
        )
        for mean, flux in (("pol_int_mean", "pol_flux"), ("stokes_i_mean", "stokes_i_flux")):
            row |= {flux + end: factor * row[mean + end] for end in ("", "_err") if mean in row}
    return row | {"flags": flags}


@torch.inference_mode()
def measure_apertures(photometer: Photometer, areas: list[Area]) -> Table:
    """A row for each region, with NaN for what cannot be measured."""
    rows, unit = [_row(photometer, area) for area in areas], photometer.pooling.field.observation.unit
    measured = _WITH_ERRORS | dict.fromkeys(("galactic_rm", "rm_residual") * ("galactic_rm" in photometer.maps), DEPTH)
    units = _PLAIN | {name + end: own for name, own in measured.items() for end in ("", "_err")}
    columns = {name: np.array([row.get(name, np.nan) for row in rows], float) for name in units}
    at_rest = in_rest_frame(columns, photometer.pooling.setup.redshift, ("rm_residual", "rm_scatter"))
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
