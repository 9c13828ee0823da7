"""How each product is coloured and labelled on a map."""

import re
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import AsinhNorm, Normalize
from matplotlib.ticker import Locator, MaxNLocator, SymmetricalLogLocator

from ..products import DEPTH, FLUX, PRODUCTS
from .saving import DEPTH_LABEL, flux_scale

# By the first pattern that a product's name matches. Any other is labelled with its name.
_WORDS = {
    "_err$|^d[A-Z]|_noise$|flags$": "",
    "rm_residual_rest$": "Residual RM in the source's frame",
    "rm_residual$": "Residual RM",
    "galactic_rm$": "Galactic RM",
    "rm_mean$|_m1$": "Mean RM",
    "pol_int_total$|_m0$": "Total polarised intensity",
    "_m2$": "Standard deviation in depth",
    "^(FDF|unet).*_tot": "Polarised intensity",
    "fwhm$": "FWHM in Faraday depth",
    "(dispersion|sigma_rm)$": "RM dispersion",
    "_rm$|_rm2$|peakRM$": "RM",
    "frac_pol$": "Fractional polarisation",
    "pol_int$|PI$|PIfitEff$": "Polarised intensity",
    "stokes_i_(mean|model)$": "Stokes I",
    "snr$": "Polarised S/N",
    "p_complex$": "P(Faraday-complex)",
    "pool_scale$": "Resolution, in beams",
}
_FIXED_RANGES = {"cnn_p_complex": (0, 1), "qufit_probability": (0, 1), "pool_scale": (1, 4)}
_LEAST_SECURE = 30
_BACKDROPS = ("stokes_i_mean", "snr")  # they have a value in every pixel, and span decades


@dataclass(frozen=True)
class Layer:
    values: np.ndarray
    label: str
    colours: str
    norm: Normalize
    title: str = ""

    @property
    def clipped(self) -> str:
        """Which ends of the colour bar stand for all beyond them, in matplotlib's words."""
        low, high = (self.values < self.norm.vmin).any(), (self.values > self.norm.vmax).any()
        return ("neither", "min", "max", "both")[low + 2 * high]

    @property
    def ticks(self) -> Locator:
        if isinstance(self.norm, AsinhNorm):
            return SymmetricalLogLocator(subs=(1, 3), linthresh=self.norm.linear_width, base=10)
        return MaxNLocator(8, steps=(1, 2, 5, 10))


def _is_rm(name: str) -> bool:
    """Whether it is a depth, which has a sign, and not a width or an error."""
    return PRODUCTS[name].unit == DEPTH and not re.search("_err$|_noise$|^dPhi|sigma|dispersion|fwhm|FWHM|_m2$", name)


def _rm_range(name: str, known: np.ndarray) -> tuple[float, float]:
    """About 0 for a residual, and else about the median, rounded."""
    middle = 0.0 if "residual" in name else float(np.median(known))
    reach = float(f"{np.percentile(np.abs(known - middle), 97):.2g}") or 1.0
    middle = round(middle, -int(np.floor(np.log10(reach / 2)))) + 0.0
    return middle - reach, middle + reach


def _backdrop_norm(known: np.ndarray, limits: tuple[float, float] | None) -> Normalize:
    """Linear within the noise, and logarithmic above it."""
    low, middle, high = np.percentile(known, [16, 50, 99.9])
    noise = max(middle - low, (high - low) / 300, 1e-30)
    bottom, top = max(known.min(), min(0, middle)), min(known.max(), max(high, middle + 10 * noise))
    return AsinhNorm(3 * noise, *(limits or (bottom, top if top > bottom else bottom + 1)))


def layer_of(
    name: str, values: np.ndarray, secure: np.ndarray, flux_unit: str, limits: tuple[float, float] | None, colours: str
) -> Layer:
    """For the `values` of that product, of which some must be finite.

    Args:
        secure: Where a detection cannot be noise, whose RMs would stretch the range.
        limits: In the product's own unit; by default from the values.
        colours: A colour map, or "" for the product's own.
    """
    unit, known, factor = PRODUCTS[name].unit, values[np.isfinite(values)], 1.0
    words = next((words for pattern, words in _WORDS.items() if re.search(pattern, name)), "") or name
    if unit == FLUX:
        factor, unit = flux_scale(limits[1] if limits else np.percentile(known, 99.9), flux_unit)
        values, known, limits = factor * values, factor * known, limits and (factor * limits[0], factor * limits[1])
    label = f"{words} ({DEPTH_LABEL if unit == DEPTH else unit})" if unit else words
    if _is_rm(name):
        sure = values[secure & np.isfinite(values)]
        low, high = limits or _rm_range(name, sure if len(sure) >= _LEAST_SECURE else known)
        centre = f"{round((low + high) / 2, 6):g}".replace("-", "\u2212")
        return Layer(values, f"{label}, centred on {centre}", colours or "coolwarm", Normalize(low, high))
    if name in _BACKDROPS:
        return Layer(values, label, colours or "Blues", _backdrop_norm(known, limits))
    if PRODUCTS[name].is_angle:
        return Layer(values, label, colours or "twilight", Normalize(*limits or (0, 180)))
    if PRODUCTS[name].axis:
        # Most depths of a cube hold only noise, so its emission is among the few brightest values.
        top, signed = np.percentile(np.abs(known), 99.7) or np.abs(known).max() or 1.0, "_tot" not in name
        return Layer(
            values, label, colours or ("coolwarm" if signed else "magma"), Normalize(*limits or (-top * signed, top))
        )
    low, high = limits or _FIXED_RANGES.get(name) or (min(0, np.percentile(known, 2)), np.percentile(known, 98))
    return Layer(values, label, colours or "viridis", Normalize(low, high if high > low else low + 1))
