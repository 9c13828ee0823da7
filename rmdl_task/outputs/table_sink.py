"""The tables that take the place of maps and cubes when the input is text spectra."""

from pathlib import Path

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table, vstack

from ..analysis.batch import COMPONENT_DTYPE, Results
from ..analysis.recipe import Setup
from ..driver.folder import OutputFolder
from .fits_writer import write_table
from .headers import ascii_text, provenance
from .products import DEPTH, Product, component_units, planned_products, unit_of
from .summary import model_notes

UNIT = "Jy"
EXTRA_COLUMNS = {
    "ra": "deg",
    "dec": "deg",
    "n_channels": "",
    "lambda0_sq": "m2",
    "resolution": DEPTH,
    "phi_max": DEPTH,
    "threshold": "",
    "sigmaAddC": "",
    "mom2CCFDF": DEPTH,
}


def _table(
    names: list[str], setups: list[Setup], results: list[Results], products: list[Product], where: SkyCoord | None
) -> Table:
    table = Table({"name": [ascii_text(name) for name in names]})
    for product in products:
        if not product.axis:
            table[product.name] = np.concatenate([found.dense(product.name) for found in results])
            table[product.name].unit = unit_of(product.unit, UNIT) or None
    table["ra"], table["dec"] = (np.nan, np.nan) if where is None else (where.ra.deg, where.dec.deg)
    table["n_channels"] = np.array([len(setup.band) for setup in setups], np.int32)
    table["lambda0_sq"], table["resolution"] = np.array(
        [(setup.band.lambda0_sq_m2, setup.band.resolution_radm2) for setup in setups]
    ).T
    table["phi_max"], table["threshold"] = np.array(
        [(setup.settings.phi_max, setup.settings.threshold) for setup in setups]
    ).T
    for name in ("sigmaAddC", "mom2CCFDF") if "rmclean" in setups[0].settings.stages else ():
        table[name] = np.concatenate([found.dense(name) for found in results])
    for name in set(EXTRA_COLUMNS) & set(table.colnames):
        table[name].unit = EXTRA_COLUMNS[name] or None
    return table


def _faraday_table(results: list[Results], products: list[Product]) -> Table:
    """The cubes' counterpart: a row for each spectrum and depth."""
    parts = []
    for row, found in enumerate(results):
        depths = found.everywhere["phi"][0]
        part = Table({"x": np.full(len(depths), row, np.int32), "phi": depths}, units={"phi": DEPTH})
        for product in products:
            if product.axis:
                values = found.dense(product.name, len(depths))[0]
                part[product.name] = values[(len(values) - len(depths)) // 2 :][: len(depths)]
                part[product.name].unit = unit_of(product.unit, UNIT) or None
        parts.append(part)
    return vstack(parts)


def _write(path: Path, table: Table, history: fits.Header) -> None:
    fits.HDUList([fits.PrimaryHDU(header=history), fits.table_to_hdu(table)]).writeto(path)


def write_tables(
    names: list[str], setups: list[Setup], results: list[Results], where: SkyCoord | None, folder: OutputFolder
) -> Table:
    """Returns the main table, with a row for each spectrum."""
    settings, made = folder.settings, {name for found in results for name in found.everywhere}
    products = planned_products(settings, "stokes_i_mean" in made, "galactic_rm" in made)
    table, history = (
        _table(names, setups, results, products, where),
        provenance(settings, model_notes(setups[0].models)),
    )
    _write(folder.staged("spectra.fits"), table, history)
    if settings.write_cubes:
        _write(folder.staged("spectra_faraday.fits"), _faraday_table(results, products), history)
    if "unet" in settings.stages:
        parts = [found.components for found in results]
        for row, part in enumerate(parts):
            part["x"], part["ra"], part["dec"] = row, table["ra"][row], table["dec"][row]
        write_table(folder.staged("unet_components.fits"), COMPONENT_DTYPE, component_units(UNIT), parts, history)
    return table
