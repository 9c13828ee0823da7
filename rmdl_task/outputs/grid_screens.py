"""The statistics of an RM grid, from spectra.fits: the structure function, and the sources in each region."""

from pathlib import Path

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.io import fits

from ..analysis.apertures import QUFIT_MEANS
from ..errors import InputError
from ..faraday.flags import Flag
from ..imaging.photometry.means import shared_error
from ..imaging.positions import mean_direction_deg
from ..imaging.screen.scatter import SURE_MARGIN, is_doubtful, mean_with_error, source_scatter, without_false_detections
from ..imaging.screen.structure_function import structure_function
from ..inputs.region_areas import Area, read_apertures
from ..inputs.source_list.source import ListSource
from ..inputs.tables import TableSource
from .file_sink import Delivery
from .products import DEPTH, PRODUCTS
from .screens import Screens, region_table, structure_table, with_errors

Columns = dict[str, np.ndarray]
_RMS = {"unet_rm": "unet_rm_err", "phiPeakPIfit_rm2": "dPhiPeakPIfit_rm2"}  # the first that a run has is used
_OPTIONAL = with_errors({"galactic_rm": DEPTH} | {name: PRODUCTS[name].unit for name in QUFIT_MEANS})


def _usable_sources(path: Path, threshold: float) -> tuple[Columns, int]:
    """Reads the sources whose RMs are not in doubt, each once. Also returns how many rows have an RM."""
    with fits.open(path) as file:
        table, names = file[1].data, file[1].columns.names
        rm, error = next(pair for pair in _RMS.items() if pair[0] in names)
        wanted = {"rm": rm, "noise": error} | {name: name for name in ("ra", "dec", "snr", *_OPTIONAL) if name in names}
        columns = {name: np.array(table[column], float) for name, column in wanted.items()}
        usable = ~is_doubtful(np.array(table["flags"]), columns["rm"] / table["resolution"])
        usable &= np.array(table["primary"], bool) if "primary" in names else True
    columns["residual"] = columns["rm"] - columns.get("galactic_rm", 0.0)
    usable &= np.isfinite(columns["residual"] + columns["noise"] + columns["ra"] + columns["dec"]) & (
        columns["snr"] >= threshold
    )
    columns["sure"] = columns["snr"] > threshold + SURE_MARGIN
    return {name: values[usable] for name, values in columns.items()}, int(np.isfinite(columns["rm"]).sum())


def _counted(sources: Columns, inside: np.ndarray) -> Columns:
    """The sources in the mask `inside`, without the false detections."""
    rows = np.flatnonzero(inside)
    rows = rows[without_false_detections(*(sources[name][rows] for name in ("residual", "noise", "sure")))]
    return {name: values[rows] for name, values in sources.items()}


def _sky(sources: Columns) -> SkyCoord:
    return SkyCoord(sources["ra"], sources["dec"], unit="deg")


def _row(sources: Columns, area: Area) -> dict[str, float]:
    """The columns of apertures.fits, for the sources that count in one region."""
    if not len(sources["rm"]):
        return {"n_sources": 0, "flags": Flag.NO_DATA}
    where, noise = _sky(sources), sources["noise"]
    ra_deg, dec_deg = mean_direction_deg(where.cartesian.xyz.value.T)
    row = {"n_sources": len(noise), "flags": 0, "ra": ra_deg, "dec": dec_deg} | source_scatter(
        sources["residual"], noise
    )
    row["radius"] = area.grid.position(*np.array(area.centre)).separation(where).arcsec.mean()
    row["rm_mean"], row["rm_mean_err"] = mean_with_error(sources["rm"], noise)
    if "galactic_rm" in sources:
        # The foreground's error is common to a whole region.
        row |= {name: sources[name].mean() for name in ("galactic_rm", "galactic_rm_err")}
        row["rm_residual"], error = mean_with_error(sources["residual"], noise)
        row["rm_residual_err"] = np.hypot(error, row["galactic_rm_err"])
    for name in sources.keys() & QUFIT_MEANS:
        if (fitted := np.isfinite(sources[name] + sources[f"{name}_err"])).any():
            values, errors = sources[name][fitted], sources[f"{name}_err"][fitted]
            row[name], error = mean_with_error(values, errors)
            row[f"{name}_err"] = np.hypot(error, shared_error(values, errors).mean())
    return row


def _structure(sources: Columns) -> Columns:
    # Repeated observations of one position would all be paired with each other.
    _, once = np.unique(sources["ra"] + 1j * sources["dec"], return_index=True)
    return structure_function(
        _sky(sources).cartesian.xyz.value.T[once], sources["residual"][once], sources["noise"][once]
    )


def grid_areas(delivery: Delivery, source: TableSource) -> list[Area]:
    """Reads the regions of `apertures`, if it is set. Raises `InputError` if they cannot be read or measured."""
    if not (pattern := delivery.settings.apertures):
        return []
    if not source.on_sky:
        raise InputError("apertures needs the positions of the spectra. Give positions, or leave it out.")
    if not delivery.has_rms:
        raise InputError("apertures needs the RMs of the sources. Add unet or rmclean to stages, or leave it out.")
    return read_apertures(pattern, source.listed.observation.grid if isinstance(source, ListSource) else None)


def measure_grid(delivery: Delivery, areas: list[Area]) -> Screens:
    """Computes the structure function of all the sources, and of those in each region; and a row for each region."""
    redshift, threshold = delivery.settings.redshift, max(setup.secure_threshold for setup in delivery.setups)
    sources, with_rm = _usable_sources(delivery.path("spectra.fits"), threshold)
    counted, where, rows = _counted(sources, np.ones(len(sources["rm"]), bool)), _sky(sources), []
    structures = {(0, "all"): _structure(counted)}
    for number, area in enumerate(areas, 1):
        rows.append(_row(inside := _counted(sources, area.holds(where)), area))
        structures[number, area.name] = _structure(inside)
    facts = {"Statistics": f"from {len(counted['rm'])} of the {with_rm} RMs; the rest are in doubt, or repeats"}
    if not areas:
        return Screens(None, structure_table(structures, redshift), facts)
    empty = sum(not row["n_sources"] for row in rows)
    facts["Regions"] = f"{len(areas)} in apertures.fits, {empty or 'none'} of them without sources"
    measured = dict.fromkeys(("rm_mean", "rm_scatter", *["rm_residual"] * ("galactic_rm" in sources)), DEPTH)
    units = (
        {"ra": "deg", "dec": "deg"}
        | with_errors(measured)
        | {name: unit for name, unit in _OPTIONAL.items() if name in sources}
    )
    return Screens(
        region_table(areas, rows, "n_sources", units, redshift), structure_table(structures, redshift), facts
    )
