"""The catalogues of sources and of their components, in the RMTable standard (Van Eck et al. 2023)."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.io import fits
from rmtable import RMTable

from ..analysis.corrections import in_rest_frame
from ..analysis.results import COMPONENT_DTYPE
from ..faraday.band import FWHM_PER_SIGMA, MIN_CHANNELS, SPEED_OF_LIGHT_M_S, SPREADS_PER_RESOLUTION
from ..faraday.flags import FLAG_DTYPE, Flag
from ..inputs.polspectra import DETAILS
from ..inputs.spectrum_file import SpectrumFile
from ..version import VERSION
from .file_sink import Delivery
from .growing_table import growing_table
from .products import EXTRA_PRODUCTS, PRODUCTS, unit_of

Columns = dict[str, np.ndarray]
_FROM_UNET = {
    "rm": "unet_rm",
    "rm_err": "unet_rm_err",
    "derot_polangle": "unet_pol_angle",
    "derot_polangle_err": "unet_pol_angle_err",
    "polint": "unet_pol_int",
    "polint_err": "unet_pol_int_err",
    "fracpol": "unet_frac_pol",
    "fracpol_err": "unet_frac_pol_err",
    "stokesI": "stokes_i_model",
    "stokesI_err": "stokes_i_model_err",
    "spectral_index": "stokes_i_index",
    "spectral_index_err": "stokes_i_index_err",
    "rm_residual": "unet_rm_residual",
    "rm_residual_err": "unet_rm_residual_err",
    "rm_mean": "unet_rm_mean",
    "rm_mean_err": "unet_rm_mean_err",
    "rm_dispersion": "unet_rm_dispersion",
    "rm_dispersion_err": "unet_rm_dispersion_err",
}
_FROM_RMCLEAN = {
    "rm": "phiPeakPIfit_rm2",
    "rm_err": "dPhiPeakPIfit_rm2",
    "derot_polangle": "polAngle0Fit_deg",
    "derot_polangle_err": "dPolAngle0Fit_deg",
    "polint": "ampPeakPIfitEff",
    "polint_err": "noise",
    "rm_residual": "rmclean_rm_residual",
    "rm_residual_err": "rmclean_rm_residual_err",
}
_ALWAYS = {
    "snr": "snr",
    "leakage_frac": "leakage_frac",
    "p_complex": "cnn_p_complex",
    "faraday_class": "cnn_class",
    "galactic_rm": "galactic_rm",
    "galactic_rm_err": "galactic_rm_err",
}
_SAME_FLUX = 0.2  # a mean over the band and a value at its reference frequency differ by less
_LIMITS = {"polint_limit": "pol_int_limit", "fracpol_limit": "frac_pol_limit"}
_FROM_POLSPECTRA = {"integration_time": "int_time", "interval": "obs_interval"}  # where the standards differ
_VOXELS_AT_ONCE = 2**18


@dataclass(frozen=True, eq=False)
class Entries:
    """The sources of a catalogue, or a block of them. Arrays have a value for each."""

    labels: np.ndarray  # their distinct names, in ASCII bytes
    positions: SkyCoord  # ICRS
    x: np.ndarray  # with `y`, as in the table of components
    y: np.ndarray
    value: Callable[[str], np.ndarray]  # gives a product's values by its name; NaN if the run did not make it
    columns: dict  # further columns, each with one value or one for each source
    flux_unit: str
    north_deg: np.ndarray | float = 0.0  # the position angle, from ICRS north, of the north that the products use


def _row_sums(values: np.ndarray) -> np.ndarray:
    """Sums each row in order. The rounding of numpy's pairwise sum would depend on how far the rows are padded."""
    return values.cumsum(1)[:, -1]


def _median_of_valid(values: np.ndarray, count: np.ndarray) -> np.ndarray:
    """The median of each row's `count` values that are not NaN. It is much faster than numpy's nanmedian."""
    middle = np.stack([(count - 1).clip(0) // 2, count // 2], 1)
    return np.take_along_axis(np.sort(values, 1), middle, 1).mean(1)


def band_columns(freq_hz: np.ndarray, width_hz: np.ndarray, sigma: np.ndarray) -> Columns:
    """Computes the standard's columns that follow from each source's unflagged channels.

    Args:
        freq_hz, width_hz: The channels' centres and widths, which broadcast against `sigma`.
        sigma: (source, channel): the rms of Q or U, with NaN for flagged channels.
    """
    valid = sigma > 0
    count, lambda_sq_m2 = valid.sum(1), np.nan_to_num((SPEED_OF_LIGHT_M_S / freq_hz) ** 2)
    with np.errstate(all="ignore"):
        weight = np.where(valid, 1 / np.square(sigma, dtype=float), 0)
        weight /= _row_sums(weight)[:, None]
        mean_m2 = _row_sums(weight * lambda_sq_m2)
        spread_m2 = np.sqrt(_row_sums(weight * lambda_sq_m2**2) - mean_m2**2)
        columns = {
            "minfreq": np.where(valid, freq_hz, np.inf).min(1),
            "maxfreq": np.where(valid, freq_hz, 0).max(1),
            "channelwidth": _median_of_valid(np.where(valid, width_hz, np.nan), count),
            **dict.fromkeys(("reffreq_pol", "reffreq_I"), SPEED_OF_LIGHT_M_S / mean_m2**0.5),
            "rmsf_fwhm": SPREADS_PER_RESOLUTION / spread_m2,
            "noise_chan": _median_of_valid(np.where(valid, sigma, np.nan), count).astype(float),
        }
    columns = {name: np.where(count >= MIN_CHANNELS, values, np.nan) for name, values in columns.items()}
    return columns | {"Nchan": count.astype(np.int32)}


def band_columns_of(spectra: SpectrumFile, rows: slice) -> Columns:
    """Computes `band_columns` for these rows of a table, each of which has its own channels."""
    most, parts = max(1, spectra.entries["channels"][rows].max(initial=0)), []
    wanted, step = np.arange(len(spectra))[rows], 1 + _VOXELS_AT_ONCE // most
    for chunk in (wanted[start : start + step] for start in range(0, len(wanted), step)):
        padded = np.full((3, len(chunk), most), np.nan)
        for place, spectrum in enumerate(spectra.each(chunk)):
            padded[:, place, : len(spectrum)] = spectrum.freq_hz, spectrum.width_hz, spectrum.values[2]
        parts.append(band_columns(*padded))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _components_of(entries: Entries, parts: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sources' components, in their order and then by rank; and the index of each one's source."""

    def keys(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return y.astype(np.int64) * 2**32 + x

    wanted = keys(entries.x, entries.y)
    kept = [part[np.isin(keys(part["x"], part["y"]), wanted)] for part in parts]
    components = np.concatenate([np.zeros(0, COMPONENT_DTYPE), *kept])
    components = components[np.lexsort((components["rank"], components["x"], components["y"]))]
    start, stop = (np.searchsorted(keys(components["x"], components["y"]), wanted, side) for side in ("left", "right"))
    rows = np.concatenate([np.zeros(0, int), *map(np.arange, start, stop)])
    return components[rows], np.repeat(np.arange(len(wanted)), stop - start)


def _only_leakage(entries: Entries, source: np.ndarray, all_source: np.ndarray, from_unet: bool) -> np.ndarray:
    """A mask of the sources of which all that is seen could be leakage. The arrays give each component's source."""
    # `source` leaves out those that were set aside as leakage. A flagged source that has any is more than leakage.
    flagged = np.nan_to_num(entries.value("flags")).astype(int) & Flag.LEAKAGE > 0
    if not from_unet:
        leaked = entries.value("leakage_frac") * entries.value("stokes_i_mean")
        return flagged & (np.abs(entries.value("ampPeakPIfitEff") / leaked - 1) < _SAME_FLUX)
    kept, total = (np.bincount(rows, minlength=len(flagged)) for rows in (source, all_source))
    return flagged & ((kept == 0) | ((kept == 1) & (total == 1)))


def _kind_columns(p_complex: np.ndarray, components: np.ndarray, source: np.ndarray) -> Columns:
    """The columns on complexity. A source is complex by several components, a significant width or the classifier."""

    def count(chosen: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(source, chosen, len(p_complex))

    several, wide = count() > 1, count(components["thin"] == 0) > 0
    by_fit = several | wide | ((count() > 0) & np.isnan(p_complex))
    return {
        "Ncomp": count().clip(1).astype(np.int32),  # 1 is also the standard's blank
        "complex_flag": np.select([several | wide | (p_complex > 0.5), by_fit | (p_complex >= 0)], ["Y", "N"], "U"),
        "complex_test": np.select(
            [by_fit, p_complex >= 0], ["QU-fitting", "Convolutional neural networks - Brown 2019"], "None"
        ),
        "rm_method": np.select(
            [several, count(components["slab"]) > 0, wide, count() > 0],
            ["QUfit - Multiple", "QUfit - Burn slab", "QUfit - Gaussian", "QUfit - Delta function"],
            "QUfit",
        ),
    }


def _width_columns(fwhm: np.ndarray, fwhm_err: np.ndarray, thin: np.ndarray) -> Columns:
    """The standard's `rm_width`. A thin model has the width 0, which is no measurement and has no error."""
    return {
        "rm_width": np.where(thin, 0, fwhm / FWHM_PER_SIGMA),
        "rm_width_err": np.where(thin, np.nan, fwhm_err / FWHM_PER_SIGMA),
    }


def _at_reference(columns: Columns) -> Columns:
    """The angle, Q and U at `reffreq_pol`. They follow from the other columns only for one component of no width."""
    turn_rad = columns["rm"].astype(float) * (SPEED_OF_LIGHT_M_S / columns["reffreq_pol"]) ** 2
    simple = (columns["Ncomp"] == 1) & ~(columns["rm_width"] > 0)
    angle_rad = np.where(simple, np.radians(columns["derot_polangle"]) + turn_rad, np.nan)
    error = np.where(np.isfinite(angle_rad), columns["polint_err"], np.nan)
    at_reference = {
        "polangle": np.degrees(angle_rad) % 180,
        "polangle_err": np.degrees(error / (2 * columns["polint"])),
        "stokesQ": columns["polint"] * np.cos(2 * angle_rad),
        "stokesU": columns["polint"] * np.sin(2 * angle_rad),
    }
    at_reference = {
        name: values.astype(np.float32)
        for name, values in (at_reference | {"stokesQ_err": error, "stokesU_err": error}).items()
    }
    at_reference["polangle"] %= 180
    return at_reference


def _source_columns(
    entries: Entries, products: dict[str, str], kinds: Columns, brightest_is_thin: np.ndarray
) -> Columns:
    value, positions, galactic = entries.value, entries.positions, entries.positions.galactic
    columns = {
        **{"ra": positions.ra.deg, "dec": positions.dec.deg, "l": galactic.l.deg, "b": galactic.b.deg},
        **{column: value(product) for column, product in products.items()},
        "cat_id": entries.labels,
        **_width_columns(value("unet_fwhm"), value("unet_fwhm_err"), brightest_is_thin),
        "flags": np.nan_to_num(value("flags"), nan=1).astype(FLAG_DTYPE),
        "pol_bias": "2012PASA...29..214G",
        "catalog_name": f"rmdl_task {VERSION}",
        **kinds,
        **{_FROM_POLSPECTRA.get(name, name): values for name, values in entries.columns.items()},
    }
    return {name: np.broadcast_to(values, len(entries.labels)) for name, values in columns.items()}


def _component_columns(components: np.ndarray, shared: Columns) -> Columns:
    """The columns in which a component differs from its source, whose own are `shared`."""
    columns = {
        column: components[product.removeprefix("unet_")]
        for column, product in _FROM_UNET.items()
        if product.removeprefix("unet_") in COMPONENT_DTYPE.names  # type: ignore[operator]
    }
    fraction = columns["polint"] / shared["stokesI"]
    return columns | {
        "rank": components["rank"],
        **_width_columns(components["fwhm"], components["fwhm_err"], components["thin"] == 1),
        "fracpol": fraction,
        "fracpol_err": np.hypot(columns["polint_err"], fraction * shared["stokesI_err"]) / np.abs(shared["stokesI"]),
        "rm_residual": columns["rm"] - shared["galactic_rm"],
        "rm_residual_err": np.hypot(columns["rm_err"], shared["galactic_rm_err"]),
    }


def _table(columns: Columns, north_deg: np.ndarray, products: dict[str, str], flux_unit: str) -> fits.BinTableHDU:
    columns = {name: np.array(values) for name, values in columns.items()}
    for name in {"derot_polangle", "beam_pa"} & set(columns):
        columns[name] = ((columns[name] + north_deg) % 180).astype(np.float32) % 180  # rounding can make it 180
    # The standard has no negative Stokes I, which a bowl in an interferometer's image can give.
    for name in {"stokesI", "stokesI_err", "fracpol", "fracpol_err"} & set(columns):
        columns[name] = np.where(columns["stokesI"] > 0, columns[name], np.float32(np.nan))
    table = RMTable(columns | _at_reference(columns))
    table.add_missing_columns()
    for name in table.colnames:
        unit = table.standard_units.get(
            name,
            (PRODUCTS | EXTRA_PRODUCTS)[products[name]].unit if name in products else DETAILS.get(name, ("", ""))[1],
        )
        # The standard's Jy means Jy/beam for a peak value. Data in another unit must not pass for it.
        unit = flux_unit if unit == "Jy" and not flux_unit.startswith("Jy") else unit_of(unit, flux_unit)
        table[name].unit = unit.replace(".m-2", "/m2") or None
    return fits.table_to_hdu(table)


def _tables(delivery: Delivery, entries: Entries, parts: Iterable[np.ndarray]) -> list[fits.BinTableHDU]:
    """Builds the table of the sources, and that of their components."""
    from_unet = "unet" in delivery.settings.stages
    products = (_FROM_UNET if from_unet else _FROM_RMCLEAN) | _ALWAYS
    made = {product.name for product in delivery.products}
    products |= {column: product for column, product in _LIMITS.items() if product in made}
    at_rest = {
        f"{column}_rest{end}": f"{products[column]}_rest{end}"
        for column in ("rm_residual", "rm_dispersion")
        for end in ("", "_err")
        if column in products
    }
    products |= {column: product for column, product in at_rest.items() if product in made}
    all_components, all_source = _components_of(entries, parts)
    components, source = (part[all_components["leakage"] == 0] for part in (all_components, all_source))
    kinds = _kind_columns(entries.value("cnn_p_complex"), components, source)
    if not from_unet:
        kinds["rm_method"] = np.array("RM Synthesis - Pol. Int")
    kinds["only_leakage"] = _only_leakage(entries, source, all_source, from_unet)
    thin = np.zeros(len(entries.labels), bool)
    with_components, first = np.unique(source, return_index=True)
    thin[with_components] = components["thin"][first] == 1
    by_source = _source_columns(entries, products, kinds, thin)
    if not from_unet:
        source = np.flatnonzero(np.isfinite(by_source["rm"]))
    by_component = {name: values[source] for name, values in by_source.items()}
    by_component |= (
        _component_columns(components, by_component) if from_unet else {"rank": np.ones(len(source), np.int16)}
    )
    if "rm_residual_rest" in products:
        by_component |= in_rest_frame(by_component, delivery.settings.redshift, ("rm_residual",))
    north_deg = np.broadcast_to(entries.north_deg, len(entries.labels))
    with warnings.catch_warnings(action="ignore"):
        pairs = (by_source, north_deg), (by_component, north_deg[source])
        return [_table(columns, north, products, entries.flux_unit) for columns, north in pairs]


@contextmanager
def catalogues(delivery: Delivery) -> Iterator[Callable[[Entries, Iterable[np.ndarray]], None]]:
    """Writes catalogue.fits and catalogue_components.fits.

    Gives a function that adds a block of sources, with the pieces of the run's table of components that hold theirs.
    """

    def add(entries: Entries, parts: Iterable[np.ndarray]) -> None:
        for add_rows, hdu in zip((add_sources, add_components), _tables(delivery, entries, parts), strict=True):
            add_rows(hdu)

    with (
        growing_table(delivery.path("catalogue.fits"), delivery.history) as add_sources,
        growing_table(delivery.path("catalogue_components.fits"), delivery.history) as add_components,
    ):
        yield add
