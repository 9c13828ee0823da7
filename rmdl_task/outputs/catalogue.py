"""The source catalogue, in the RMTable standard (Van Eck et al. 2023)."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from astropy.coordinates import SkyCoord
from rmtable import RMTable

from ..faraday.band import FWHM_PER_SIGMA, Band
from ..version import VERSION
from .headers import ascii_text
from .products import PRODUCTS, unit_of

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
    "p_complex": "cnn_p_complex",
    "faraday_class": "cnn_class",
    "galactic_rm": "galactic_rm",
    "galactic_rm_err": "galactic_rm_err",
}


def survey_columns(band: Band) -> dict:
    """The standard's columns that follow from the band alone."""
    return {
        "minfreq": band.freq_hz[0],
        "maxfreq": band.freq_hz[-1],
        "channelwidth": np.median(band.width_hz),
        "Nchan": len(band),
        "reffreq_pol": band.reference_hz,
        "reffreq_I": band.reference_hz,
        "rmsf_fwhm": band.resolution_radm2,
    }


def write_catalogue(
    path: Path,
    names: list[str],
    positions: SkyCoord,
    value: Callable[[str], np.ndarray],
    survey: dict,
    from_unet: bool,
    flux_unit: str,
) -> None:
    """`value` gives a product at each position, and `survey` further columns, each one value or one a row."""
    count, sources = len(names), {**(_FROM_UNET if from_unet else _FROM_RMCLEAN), **_ALWAYS}
    p_complex, galactic = value("cnn_p_complex"), positions.galactic
    columns = {"ra": positions.ra.deg, "dec": positions.dec.deg, "l": galactic.l.deg, "b": galactic.b.deg}
    columns |= {column: value(product) for column, product in sources.items()}
    columns |= {
        "cat_id": np.array([ascii_text(name) for name in names], str),
        "rm_width": value("unet_fwhm") / FWHM_PER_SIGMA,
        "rm_width_err": value("unet_fwhm_err") / FWHM_PER_SIGMA,
        "Ncomp": np.nan_to_num(value("unet_n_components") if from_unet else np.isfinite(columns["rm"])).astype(
            np.int32
        ),
        "flags": np.nan_to_num(value("flags"), nan=1).astype(np.int16),
        "complex_flag": np.where(np.isnan(p_complex), "U", np.where(p_complex > 0.5, "Y", "N")),
        "complex_test": np.where(np.isnan(p_complex), "None", "Convolutional neural networks - Brown 2019"),
        "rm_method": "QUfit - Multiple" if from_unet else "RM Synthesis - Pol. Int",
        "pol_bias": "2012PASA...29..214G",
        "flux_type": "Peak",
        "catalog_name": f"rmdl_task {VERSION}",
        **survey,
    }
    with warnings.catch_warnings(action="ignore"):
        table = RMTable({name: np.array(np.broadcast_to(values, count)) for name, values in columns.items()})
        table.add_missing_columns()
        for name in table.colnames:
            unit = table.standard_units.get(name, PRODUCTS[sources[name]].unit if name in sources else "")
            # The standard's Jy means Jy/beam for a peak value. Data in another unit must not pass for it.
            table[name].unit = (
                flux_unit if unit == "Jy" and not flux_unit.startswith("Jy") else unit_of(unit, flux_unit)
            ).replace(".m-2", "/m2") or None
        table.write(path, format="fits")
