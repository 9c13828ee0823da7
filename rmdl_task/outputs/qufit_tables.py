"""The files of QU-fitting: the table of every spectrum and model, and one spectrum's posterior samples."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table

from ..analysis.qu_fitting.choices import QUChoices
from ..analysis.qu_fitting.table import blank_rows, table_dtype
from .fits_writer import write_table
from .headers import ascii_text
from .posterior_view import PosteriorView
from .products import DEPTH


def parameter_unit(column: str, flux_unit: str) -> str:
    """That of a column such as `rm_2_lo`; or none."""
    units = {"pol_int0": flux_unit, "angle": "deg", "rm": DEPTH, "sigma": DEPTH, "delta": DEPTH}
    return units.get(re.sub(r"_(\d|screen)(_lo|_hi)?$", "", column), "")


def write_qufit_table(
    path: Path,
    choices: QUChoices,
    parts: Iterable[np.ndarray],
    names: list[str] | None,
    flux_unit: str,
    history: fits.Header,
) -> None:
    """From the tiles' rows, which are those of detections. With `names`, every spectrum gets its rows, in order."""
    dtype = table_dtype(choices)
    columns = list(dtype.names or ())
    if names is not None:
        rows, labels = blank_rows(choices, len(names)), np.array(names, bytes)
        for part in parts:
            part = part.reshape(-1, len(choices.models))
            rows[part["x"][:, 0]] = part
        rows["x"], dtype = np.arange(len(names))[:, None], np.dtype([("name", labels.dtype), *dtype.descr])
        named = np.empty(rows.shape, dtype)
        named["name"], named[columns] = labels[:, None], rows
        parts = [named.ravel()]
    write_table(path, dtype, {name: parameter_unit(name, flux_unit) for name in columns}, parts, history)


def write_samples(path: Path, view: PosteriorView, history: fits.Header) -> None:
    """An extension for each model, the likeliest first, with a column for each parameter and a row for each draw."""
    hdus = [fits.PrimaryHDU(header=history)]
    hdus[0].header["OBJECT"] = ascii_text(view.title)
    for model in view.models:
        units = {name: unit for name in model.samples if (unit := parameter_unit(name, view.flux_unit))}
        hdus.append(hdu := fits.BinTableHDU(Table(model.samples).as_array(), name=model.name))
        for name, unit in units.items():
            hdu.columns[name].unit = unit
        cards = {"LNZ": "ln_evidence", "LNZERR": "ln_evidence_err", "PROB": "probability", "NEFF": "effective_samples"}
        hdu.header.update({key: (float(np.nan_to_num(model.row[name])), name) for key, name in cards.items()})
        hdu.header["QUFLAGS"] = int(model.row["flags"]), "flags, as in qufit.fits"
    fits.HDUList(hdus).writeto(path, overwrite=True)
