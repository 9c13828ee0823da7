"""The corner plot of one model's posterior."""

import re

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import ndimage

from ...analysis.qu_fitting.table import ENDS, QUFlag
from ..posterior_view import ModelView, PosteriorView
from ..products import DEPTH
from ..qufit_tables import parameter_unit
from .saving import DEPTH_LABEL, UNET, new_figure

_BINS = 30
_ENCLOSED = (0.95, 0.68)
_PANEL_INCH, _MARGIN_INCH = 1.45, 1.15
_WORDS = {
    "p0": "Intrinsic fraction",
    "pol_int0": "Intrinsic intensity",
    "angle": "Intrinsic angle",
    "rm": "RM",
    "sigma": "RM dispersion",
    "delta": "Faraday thickness",
    "index": "Spectral index",
    "sigma_screen": "Screen's dispersion",
}
_WARNINGS = {QUFlag.NOT_CONVERGED: "not converged", QUFlag.PRIOR_EDGE: "prior's edge", QUFlag.POOR_FIT: "poor fit"}


def warnings_text(model: ModelView) -> str:
    return "".join(f"; {words}" for flag, words in _WARNINGS.items() if model.row["flags"] & flag.value)


def parameter_words(name: str, names: list[str]) -> str:
    """Returns the words for a column of qufit.fits, with its component's number if the model's `names` have several."""
    kind, number = re.fullmatch(r"(.+?)(?:_(\d+))?", name).groups()  # type: ignore[union-attr]
    return _WORDS[kind] + f" {number}" * bool(number and any(other.endswith("_2") for other in names))


def title_of(view: PosteriorView) -> str:
    return view.title + ", not detected" * (not view.detected)


def _edges(draws: np.ndarray) -> np.ndarray:
    low, high = np.percentile(draws, (0.1, 99.9))
    return np.linspace(low, max(high, low + 1e-6 * (1 + abs(low))), _BINS + 1)


def _draw_contours(axes: Axes, x: np.ndarray, y: np.ndarray) -> None:
    counts, *edges = np.histogram2d(x, y, (_edges(x), _edges(y)))
    counts = ndimage.gaussian_filter(counts, 0.8)
    falling = np.sort(counts, None)[::-1]
    levels = np.unique([*falling[np.searchsorted(falling.cumsum(), np.multiply(_ENCLOSED, falling.sum()))], np.inf])
    axes.contourf(*((ends[1:] + ends[:-1]) / 2 for ends in edges), counts.T, levels, colors=("#a6cee8", UNET))


def _quoted(middle: float, low: float, high: float) -> str:
    digits = int(np.clip(1 - np.floor(np.log10(max(high - low, 1e-12) / 2)), 0, 9))
    return f"{middle:.{digits}f} +{high - middle:.{digits}f} \u2212{middle - low:.{digits}f}"


def corner_figure(view: PosteriorView, model: ModelView) -> Figure:
    """Draws the posterior of each free parameter of one model, and of each pair of them."""
    names, count = list(model.samples), len(model.samples)
    side = _PANEL_INCH * count + 2 * _MARGIN_INCH
    figure, margin = new_figure(side, side), _MARGIN_INCH / side
    step = _PANEL_INCH / side
    units = {name: parameter_unit(name, view.flux_unit).replace(DEPTH, DEPTH_LABEL) for name in names}
    for row, column in zip(*np.tril_indices(count), strict=True):
        axes = figure.add_axes((margin + column * step, margin + (count - 1 - row) * step, 0.95 * step, 0.95 * step))
        across, up = names[column], names[row]
        edges = _edges(model.samples[across])
        if row == column:
            axes.stairs(np.histogram(model.samples[across], edges)[0], edges, color=UNET, lw=1.2)
            marks = [float(model.row[f"{across}{end}"]) for end in ENDS]
            for mark, style in zip(marks, ("-", ":", ":"), strict=True):
                axes.axvline(mark, color="black", lw=0.7, ls=style)
            axes.set_title(f"{parameter_words(across, names)}\n{_quoted(*marks)}", fontsize=7.5)
        else:
            _draw_contours(axes, model.samples[across], model.samples[up])
            axes.set_ylim(*_edges(model.samples[up])[[0, -1]])
        axes.set_xlim(*edges[[0, -1]])
        for axis, name, outer in ((axes.xaxis, across, row == count - 1), (axes.yaxis, up, row and not column)):
            if not outer:
                axis.set_ticks([])
                continue
            axis.set_major_locator(MaxNLocator(4, prune="both"))
            axis.set_major_formatter("{x:.7g}")
            axis.set_tick_params(labelsize=7, rotation=45)
            axis.set_label_text(parameter_words(name, names) + f"\n({units[name]})" * bool(units[name]), fontsize=9)
    title = f"{title_of(view)}\n{model.name}: probability {model.row['probability']:.2g}{warnings_text(model)}"
    title += "\n68% and 95% regions"
    figure.text(1 - 0.1 * margin, 1 - 0.1 * margin, title, ha="right", va="top", parse_math=False)
    return figure
