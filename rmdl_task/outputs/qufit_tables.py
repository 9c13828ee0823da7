"""The files of QU-fitting: the table of every spectrum and model, and one spectrum's posterior samples."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table

from ..analysis.qu_fitting.choices import QUChoices
from ..analysis.qu_fitting.table import blank_rows, table_dtype
from .growing_table import write_table
from .headers import ascii_text
from .posterior_view import PosteriorView
from .products import DEPTH

_SPECTRA_AT_ONCE = 5000  # whose rows take about 30 MB for the default models


def parameter_unit(column: str, flux_unit: str) -> str:
    """Returns the unit of a column such as `rm_2_lo`, or an empty string."""
    units = {"pol_int0": flux_unit, "angle": "deg", "rm": DEPTH, "sigma": DEPTH, "delta": DEPTH}
    return units.get(re.sub(r"_(\d|screen)(_lo|_hi)?$", "", column), "")


def _for_every_spectrum(
    choices: QUChoices, parts: Callable[[], Iterable[np.ndarray]], names: np.ndarray, dtype: np.dtype
) -> Iterator[np.ndarray]:
    """Blocks of rows in the order of the spectra, with blank ones for those that were not detected."""
    for first in range(0, len(names), _SPECTRA_AT_ONCE):
        block_names = names[first : first + _SPECTRA_AT_ONCE]
        rows = blank_rows(choices, len(block_names))
        for part in parts():
            part = part[(first <= part["x"]) & (part["x"] < first + len(block_names))].reshape(-1, len(choices.models))
            rows[part["x"][:, 0] - first] = part
        rows["x"], named = first + np.arange(len(block_names))[:, None], np.empty(rows.shape, dtype)
        named["name"], named[list(rows.dtype.names or ())] = block_names[:, None], rows
        yield named.ravel()


def write_qufit_table(
    path: Path,
    choices: QUChoices,
    parts: Callable[[], Iterable[np.ndarray]],
    names: np.ndarray | None,
    flux_unit: str,
    history: fits.Header,
) -> None:
    """Writes qufit.fits, with a row for each spectrum and model.

    Each call of `parts` gives the tiles' rows, which are those of detections. With `names`, which are bytes, every
    spectrum gets its rows, in order.
    """
    dtype = table_dtype(choices)
    units = {name: parameter_unit(name, flux_unit) for name in dtype.names or ()}
    if names is None:
        write_table(path, dtype, units, parts(), history)
    else:
        dtype = np.dtype([("name", names.dtype), *dtype.descr])
        write_table(path, dtype, units, _for_every_spectrum(choices, parts, names, dtype), history)


def write_samples(path: Path, view: PosteriorView, history: fits.Header) -> None:
    """Writes one spectrum's posterior samples as FITS tables.

    Each model gets an extension, the likeliest first, with a column for each parameter and a row for each draw.

    Args:
        path: The file, which is replaced.
        view: The spectrum's fits.
        history: The cards of the primary header.
    """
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
