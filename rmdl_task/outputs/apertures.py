"""The regions that `apertures` names, on maps: their fluxes, fractions, RMs and structure functions."""

import numpy as np

from ..analysis.apertures import QUFIT_MEANS, Photometer
from ..imaging.screen.structure_function import Resolution, structure_function
from ..inputs.cubes.beams import jansky_per_beam
from ..inputs.cubes.field import Field
from ..inputs.region_areas import Area
from .products import DEPTH, FLUX, PRODUCTS, unit_of
from .screens import Screens, region_table, structure_table, with_errors

_JANSKY = "Jy"
_WITH_ERRORS = {
    **{"pol_int_mean": FLUX, "pol_flux": _JANSKY, "stokes_i_mean": FLUX, "stokes_i_flux": _JANSKY},
    **{"stokes_i_index": "", "frac_pol": "", "rm_mean": DEPTH, "rm_scatter": DEPTH},
}
_PLAIN = {"ra": "deg", "dec": "deg", "n_beams": "", "rm_coverage": "", "rm_scale": "", "pol_int_limit": FLUX}


def _on_the_sky(row: dict[str, float], field: Field) -> dict[str, float]:
    """Adds the region's position to its row, and its flux densities if the images state what those need."""
    if not row["n_pixels"]:
        return row
    observation, where = field.observation, field.grid.position(*np.array([row["x"], row["y"]]))
    radius = 3600 * field.grid.pixel_deg * row["radius"] if field.grid.on_sky else np.nan
    row = row | {"ra": where.ra.deg, "dec": where.dec.deg, "radius": radius}
    if observation.unit and observation.beam is not None and field.grid.on_sky:
        factor = (
            row["n_beams"]
            * jansky_per_beam(observation.unit, observation.beam[None], field.band.reference_hz, field.grid)[0]
        )
        for mean, flux in (("pol_int_mean", "pol_flux"), ("stokes_i_mean", "stokes_i_flux")):
            row |= {flux + end: factor * row[mean + end] for end in ("", "_err") if mean in row}
    return row


def _structure(pixels: dict[str, np.ndarray], photometer: Photometer, field: Field) -> dict[str, np.ndarray]:
    """The structure function of a region's pixels, from `RegionRMs.screen`."""
    lattice, directions = photometer.lattice, field.grid.position(pixels["x"], pixels["y"]).cartesian.xyz.value.T
    beam_arcsec = 3600 * field.grid.pixel_deg * float(np.prod(lattice.beam_pixels)) ** 0.5
    resolution = Resolution(beam_arcsec, lattice.noise_beams, pixels["scale"])
    return structure_function(directions, pixels["residual"], pixels["rm_noise"], resolution)


def measure_apertures(photometer: Photometer, field: Field, areas: list[Area]) -> Screens:
    """Measures a row for each region; and their structure functions, if the images are on the sky."""
    rows, structures, maps, redshift = [], {}, photometer.maps, photometer.setup.redshift
    for number, area in enumerate(areas, 1):
        row, pixels = photometer.measure(area)
        rows.append(_on_the_sky(row, field))
        if pixels and field.grid.on_sky:
            structures[number, area.name] = _structure(pixels, photometer, field)
    measured = _WITH_ERRORS | dict.fromkeys(("galactic_rm", "rm_residual") * ("galactic_rm" in maps), DEPTH)
    fitted = {name: PRODUCTS[name].unit for name in QUFIT_MEANS if name in maps}
    units = _PLAIN | with_errors(measured | fitted) | ({"qufit_coverage": ""} if fitted else {})
    units = {name: unit_of(unit, field.observation.unit) for name, unit in units.items()}
    empty = sum(not row["n_pixels"] for row in rows)
    return Screens(
        region_table(areas, rows, "n_pixels", units, redshift),
        structure_table(structures, redshift) if field.grid.on_sky else None,
        {"Regions": f"{len(areas)} in apertures.fits, {empty or 'none'} of them without data"},
    )
