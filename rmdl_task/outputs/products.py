"""The one table of products. It drives the writer, the disk estimate and the manual."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..analysis.corrections import IN_REST_FRAME
from ..analysis.results import COMPONENT_VALUES, Results
from ..faraday.flags import FLAG_DTYPE
from ..parset.options import Settings
from ..parset.values import cube_names

FLUX = "flux"  # stands for the unit of the input
DEPTH = "rad/m2"


@dataclass(frozen=True)
class Product:
    name: str
    unit: str
    meaning: str
    needs: tuple[str, ...] = ()  # stages, and "stokes_i", "galactic", "cubes" or "redshift"
    axis: str = ""  # of a cube: "depth", or "lag" for the RMSF's doubled one
    is_flags: bool = False
    has_standard_bits: bool = False  # those of `Flag`

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(FLAG_DTYPE if self.is_flags else np.float32)

    @property
    def is_angle(self) -> bool:
        return self.unit == "deg" and "_err" not in self.name and not self.name.startswith("dPol")

    def planes(self, depths: int) -> tuple[int, ...]:
        return {"": (), "depth": (depths,), "lag": (2 * depths + 1,)}[self.axis]

    def values(self, results: Results, depths: int) -> np.ndarray:
        """(spectrum, *planes). It is all blank for a batch in which its stage found nothing to measure."""
        if self.name in results.names:
            return results.dense(self.name)
        return np.full((len(results.row), *self.planes(depths)), np.nan, np.float32)

    def bytes_each(self, depths: int) -> int:
        """For one pixel or spectrum."""
        return self.dtype.itemsize * int(np.prod(self.planes(depths)))


def _with_error(name: str, unit: str, meaning: str, *needs: str) -> list[Product]:
    return [Product(name, unit, meaning, needs), Product(f"{name}_err", unit, f"1-sigma error of {name}", needs)]


def _complex_cubes(pattern: str, unit: str, meaning: str, stage: str, axis: str = "depth") -> list[Product]:
    parts = {"real": "real part", "im": "imaginary part", "tot": "modulus"}
    return [
        Product(pattern.format(part), unit, f"{meaning}, {words}", (stage, "cubes"), axis)
        for part, words in parts.items()
    ]


PRODUCTS = {
    product.name: product
    for product in [
        Product("snr", "", "S/N of the best thin component anywhere in the range"),
        Product("noise", FLUX, "Noise of Q or U over the whole band"),
        Product("flags", "", "Warnings, a bit each", is_flags=True, has_standard_bits=True),
        Product("stokes_i_mean", FLUX, "Weighted mean of Stokes I over the band", ("stokes_i",)),
        Product("outlier_freq", "Hz", "Frequency of the worst channel that was rejected as a spike"),
        Product("leakage_frac", "", "Share of Stokes I in a term that is, or could be, leakage", ("stokes_i",)),
        Product("FDF_maxPI", FLUX, "Peak of the dirty Faraday spectrum", ("synthesis",)),
        Product("FDF_peakRM", DEPTH, "Depth of that peak", ("synthesis",)),
        Product("phiPeakPIfit_rm2", DEPTH, "RM of the fitted peak of the cleaned spectrum", ("rmclean",)),
        Product("dPhiPeakPIfit_rm2", DEPTH, "1-sigma error of that RM", ("rmclean",)),
        Product("ampPeakPIfitEff", FLUX, "Polarised intensity of that peak, corrected for noise bias", ("rmclean",)),
        Product("polAngle0Fit_deg", "deg", "Polarisation angle of that peak at zero wavelength", ("rmclean",)),
        Product("dPolAngle0Fit_deg", "deg", "1-sigma error of that angle", ("rmclean",)),
        Product("snrPIfit", "", "S/N of that peak", ("rmclean",)),
        Product("CLEAN_nIter", "", "RMCLEAN iterations", ("rmclean",)),
        Product("rmclean_m0", FLUX, "Zeroth moment of the cleaned spectrum, over the area of the RMSF", ("rmclean",)),
        Product("rmclean_m1", DEPTH, "Its first moment: the intensity-weighted mean depth", ("rmclean",)),
        Product("rmclean_m2", DEPTH, "The root of its second moment: the standard deviation in depth", ("rmclean",)),
        *_with_error("unet_rm", DEPTH, "RM of the brightest component", "unet"),
        *_with_error("unet_pol_int", FLUX, "Its polarised intensity at the reference frequency", "unet"),
        *_with_error("unet_pol_angle", "deg", "Its polarisation angle at zero wavelength", "unet"),
        *_with_error("unet_fwhm", DEPTH, "Its width in Faraday depth, 2.355 times its dispersion", "unet"),
        Product("unet_b_angle", "deg", "Direction of its magnetic field on the sky", ("unet",)),
        *_with_error("unet_frac_pol", "", "Its polarised intensity over the model of Stokes I", "unet", "stokes_i"),
        *_with_error("stokes_i_model", FLUX, "The model of Stokes I at the reference frequency", "unet", "stokes_i"),
        *_with_error("stokes_i_index", "", "Spectral index of that model", "unet", "stokes_i"),
        *_with_error("unet_pol_int_total", FLUX, "Sum of the intensities of all components", "unet"),
        *_with_error("unet_rm_mean", DEPTH, "Intensity-weighted mean RM of all components", "unet"),
        *_with_error("unet_rm_dispersion", DEPTH, "Standard deviation in depth of all components", "unet"),
        Product("unet_n_components", "", "Number of components", ("unet",)),
        Product("unet_chi2", "", "Reduced chi-squared of the model", ("unet",)),
        Product("cnn_p_complex", "", "Probability that the spectrum is Faraday-complex", ("cnn",)),
        Product("cnn_class", "", "1 thin, 2 several thin, 3 thick", ("cnn",)),
        Product("qufit_model", "", "The likeliest model: its place in qufit_models, from 1", ("qufit",)),
        Product("qufit_probability", "", "Its probability among those models", ("qufit",)),
        *_with_error("qufit_p0", "", "Its polarised fraction before depolarisation", "qufit", "stokes_i"),
        *_with_error("qufit_pol_int0", FLUX, "The same as an intensity at the reference frequency", "qufit"),
        *_with_error("qufit_sigma_rm", DEPTH, "Its standard deviation in depth: sigma_RM, for a screen", "qufit"),
        *_with_error("qufit_rm_mean", DEPTH, "The mean RM of what survives of it in the band", "qufit"),
        Product(
            "qufit_flags",
            "",
            "1 not converged, 2 edge of a prior, 4 poor fit, 8 no Stokes I, 16 index freed",
            ("qufit",),
            is_flags=True,
        ),
        *_with_error("pool_rm", DEPTH, "RM, from as many neighbours as the pixel needs", "pool"),
        Product("pool_rm_noise", DEPTH, "The part of pool_rm_err that is noise, and not smoothing", ("pool",)),
        *_with_error("pool_pol_int", FLUX, "Its polarised intensity, free of noise bias", "pool"),
        *_with_error("pool_pol_angle", "deg", "Its polarisation angle at zero wavelength", "pool"),
        Product("pool_b_angle", "deg", "Direction of its magnetic field on the sky", ("pool",)),
        *_with_error("pool_frac_pol", "", "Its polarised fraction", "pool", "stokes_i"),
        Product("pool_snr", "", "Its significance, as the S/N of a single spectrum", ("pool",)),
        Product("pool_scale", "", "The resolution reached, in beams; 1 where the pixel stands alone", ("pool",)),
        Product(
            "pool_flags",
            "",
            "The bits of flags, for the pooled values",
            ("pool",),
            is_flags=True,
            has_standard_bits=True,
        ),
        *_with_error("galactic_rm", DEPTH, "Galactic foreground RM", "galactic"),
        *_with_error("unet_rm_residual", DEPTH, "unet_rm less the foreground", "unet", "galactic"),
        *_with_error("rmclean_rm_residual", DEPTH, "phiPeakPIfit_rm2 less the foreground", "rmclean", "galactic"),
        *_with_error("pool_rm_residual", DEPTH, "pool_rm less the foreground", "pool", "galactic"),
        *_complex_cubes("FDF_{}_dirty", FLUX, "Dirty Faraday spectrum", "synthesis"),
        *_complex_cubes("RMSF_{}", "", "Each pixel's RMSF", "synthesis", "lag"),
        Product("RMSF_FWHM", DEPTH, "Width of each pixel's RMSF", ("synthesis", "cubes")),
        *_complex_cubes("FDF_clean_{}", FLUX, "Cleaned Faraday spectrum", "rmclean"),
        *_complex_cubes("FDF_CC_{}", FLUX, "Clean components", "rmclean"),
        *_complex_cubes("unet_fdf_{}", FLUX, "U-Net model, per depth cell", "unet"),
        Product(
            "unet_restored_tot", FLUX, "U-Net model at the resolution of the RMSF, modulus", ("unet", "cubes"), "depth"
        ),
    ]
}
PRODUCTS |= {
    product.name: product
    for name in IN_REST_FRAME
    for product in _with_error(
        f"{name}_rest", DEPTH, f"{name} in the source's frame", *PRODUCTS[name].needs, "redshift"
    )
}
# Too dear to make for every pixel of an image.
EXTRA_PRODUCTS = {
    product.name: product
    for product in [
        Product("sigmaAddC", "", "Scatter about a thin source beyond the noise, in units of it", ("rmclean",)),
        Product("mom2CCFDF", DEPTH, "Second moment of the clean components", ("rmclean",)),
        Product("pol_int_limit", FLUX, "95% upper limit on the polarised intensity, where there is no RM"),
        Product("frac_pol_limit", "", "The same over the model of Stokes I", ("stokes_i",)),
    ]
}
_COMPONENT_UNITS = {"ra": "deg", "dec": "deg", "sigma": DEPTH, "delta": DEPTH}


def check_declared(names: Iterable[str]) -> None:
    """Raises `KeyError` for a name that is no product's, which would otherwise pass for a blank one."""
    if unknown := [name for name in names if name not in PRODUCTS and name not in EXTRA_PRODUCTS]:
        raise KeyError(f"{', '.join(sorted(unknown))}: not declared in outputs/products.py")


def planned_products(
    settings: Settings, has_stokes_i: bool, has_foreground: bool, extras: tuple[str, ...] = ()
) -> list[Product]:
    """Those that a run makes. `extras` are the names of the dear ones that its sink wants."""
    given = {"stokes_i": has_stokes_i, "galactic": has_foreground, "cubes": True}
    given["redshift"] = settings.redshift is not None
    available = {*settings.stages, *(name for name, present in given.items() if present)}
    wanted = [*PRODUCTS.values(), *(EXTRA_PRODUCTS[name] for name in extras)]
    wanted = [one for one in wanted if "cubes" not in one.needs or one.name in cube_names(settings.write_cubes)]
    return [product for product in wanted if available.issuperset(product.needs)]


def unit_of(unit: str, flux_unit: str) -> str:
    return flux_unit if unit == FLUX else unit


def component_units(flux_unit: str) -> dict[str, str]:
    return _COMPONENT_UNITS | {name: unit_of(PRODUCTS[f"unet_{name}"].unit, flux_unit) for name in COMPONENT_VALUES}


def reference_table() -> str:
    words = {"stokes_i": "Stokes I", "galactic": "a foreground", "cubes": "`write_cubes`"}
    lines = ["| Product | Unit | Needs | Meaning |", "|---|---|---|---|"]
    for product in PRODUCTS.values():
        needs = ", ".join(words.get(need, f"`{need}`") for need in product.needs)
        lines.append(f"| `{product.name}` | {unit_of(product.unit, 'as input')} | {needs} | {product.meaning} |")
    return "\n".join(lines) + "\n"
