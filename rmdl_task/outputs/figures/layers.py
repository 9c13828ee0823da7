"""How each product is coloured and labelled on a map."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import AsinhNorm, Colormap, ListedColormap, Normalize
from matplotlib.ticker import AutoLocator, FixedLocator, Locator

from ...analysis.qu_fitting.table import QUFlag
from ...faraday.flags import Flag
from ..maps import CLASSES
from ..products import DEPTH, FLUX, PRODUCTS
from .saving import DEPTH_LABEL, flux_scale

# By the first pattern that a product's name matches. Any other is labelled with its meaning.
_WORDS = {
    "flags$": "Flags",
    "^noise$": "Noise of Q or U",
    "rm_noise$": "Noise of the RM",
    "^dPhi": "Error of the RM",
    "^dPol": "Error of the polarisation angle",
    "rm_residual$": "Residual RM",
    "galactic_rm$": "Galactic RM",
    "rm_mean$|_m1$": "Mean RM",
    "pol_int_total$|_m0$": "Total polarised intensity",
    "_m2$": "Standard deviation in depth",
    "^RMSF_FWHM$": "FWHM of the RMSF",
    "^(FDF|unet).*_tot": "Polarised intensity",
    "fwhm$": "FWHM in Faraday depth",
    "(dispersion|sigma_rm)$": "RM dispersion",
    "_rm$|_rm2$|peakRM$": "RM",
    "frac_pol$": "Fractional polarisation",
    "_p0$": "Intrinsic polarised fraction",
    "pol_int0$": "Intrinsic polarised intensity",
    "pol_int$|PI$|PIfitEff$": "Polarised intensity",
    "pol_angle$|^polAngle": "Intrinsic polarisation angle",
    "b_angle$": "Direction of the magnetic field",
    "stokes_i_(mean|model)$": "Stokes I",
    "stokes_i_index$": "Spectral index of Stokes I",
    "snr$|^snrPI": "Polarised S/N",
    "p_complex$": "P(Faraday-complex)",
    "cnn_class$": "Faraday class",
    "qufit_model$": "Likeliest model",
    "qufit_probability$": "Probability of the likeliest model",
    "chi2$": "Reduced \u03c7\u00b2",
    "outlier_freq$": "Frequency of the worst spike",
    "leakage_frac$": "Share of I that is, or could be, leakage",
    "pool_scale$": "Resolution, in beams",
}
_CNN_CLASSES = ("thin", "several thin", "thick")
_MOST_CLASSES = 10  # the colours of matplotlib's tab10
_FIXED_RANGES = {"cnn_p_complex": (0, 1), "qufit_probability": (0, 1), "pool_scale": (1, 4)}
_LEAST_SECURE = 30
_BACKDROPS = ("stokes_i_mean", "snr")  # they have a value in every pixel, and span decades


@dataclass(frozen=True)
class Layer:
    values: np.ndarray
    label: str
    colours: str | Colormap
    norm: Normalize
    title: str = ""
    names: tuple[str, ...] = ()  # of a map of classes, whose values then count them from 0

    @property
    def names_inch(self) -> float:
        """About how much wider its names are than numbers."""
        return 0.09 * max([0, *(len(line) - 3 for name in self.names for line in name.splitlines())])

    @property
    def clipped(self) -> str:
        """Which ends of the colour bar stand for all beyond them, in matplotlib's words."""
        low, high = (self.values < self.norm.vmin).any(), (self.values > self.norm.vmax).any()
        return ("neither", "min", "max", "both")[low + 2 * high]

    @property
    def ticks(self) -> Locator:
        """Round numbers for the colour bar, of which there are always several."""
        if not isinstance(self.norm, AsinhNorm):
            return AutoLocator()
        # Evenly along the bar, and then rounded to as few digits as keep them apart.
        even = np.asarray(self.norm.inverse(np.linspace(0.04, 0.96, 6)))
        rounded = ({float(f"{value:.{digits}g}") for value in even} for digits in range(1, 8))
        return FixedLocator(sorted(next((values for values in rounded if len(values) > 4), set(even))))


def words_for(name: str) -> str:
    """Returns what a product is called on a colour bar."""
    if name.endswith("_err"):
        words = words_for(name.removesuffix("_err"))
        keeps_capital = words.startswith(("RM", "FWHM", "Stokes", "Galactic"))
        return f"Error of {words if keeps_capital else words[0].lower() + words[1:]}"
    if name.endswith("_rest"):
        return f"{words_for(name.removesuffix('_rest'))} in the source's frame"
    return next((words for pattern, words in _WORDS.items() if re.search(pattern, name)), PRODUCTS[name].meaning)


def _class_layer(name: str, values: np.ndarray, models: Sequence[str], colours: str) -> Layer:
    """A colour and a name for each class, model or set of flags that occurs. The rarest of many share a colour."""
    found, counts = np.unique(values[np.isfinite(values)].astype(int), return_counts=True)
    shown = np.sort(found[np.argsort(-counts, kind="stable")[: _MOST_CLASSES - (len(found) > _MOST_CLASSES)]])
    if PRODUCTS[name].is_flags:
        kind = QUFlag if name == "qufit_flags" else Flag
        names = ["\n".join(str(flag.name) for flag in kind(int(bits))) or "none" for bits in shown]
    else:
        known = dict(enumerate({"cnn_class": _CNN_CLASSES, "qufit_model": models}.get(name, ()), 1))
        names = [known.get(number, str(number)) for number in shown]
    names += ["others"] * (len(found) > len(shown))
    place = np.where(np.isin(values, shown), np.searchsorted(shown, values), len(shown))
    palette = colormaps[colours].resampled(len(names)) if colours else colormaps["tab10"]
    return Layer(
        np.where(np.isfinite(values), place, np.nan),
        words_for(name),
        ListedColormap(palette(np.arange(len(names)))),
        Normalize(-0.5, len(names) - 0.5),
        names=tuple(names),
    )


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
    name: str,
    values: np.ndarray,
    secure: np.ndarray,
    flux_unit: str,
    limits: tuple[float, float] | None,
    colours: str,
    models: Sequence[str] = (),
) -> Layer:
    """Chooses the colours and the label for `values` (y, x) of the product `name`, of which some must be finite.

    Args:
        secure: Where a detection cannot be noise, whose RMs would stretch the range.
        limits: In the product's own unit; by default from the values.
        colours: A colour map, or "" for the product's own.
        models: The names of the run's QU models.
    """
    if name in CLASSES or PRODUCTS[name].is_flags:
        return _class_layer(name, values, models, colours)
    unit, known, factor = PRODUCTS[name].unit, values[np.isfinite(values)], 1.0
    words = words_for(name)
    if unit == "Hz":
        values, known, unit, limits = values / 1e6, known / 1e6, "MHz", limits and (limits[0] / 1e6, limits[1] / 1e6)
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
