"""Places the panels of a figure, and numbers their axes, once.

Matplotlib's own layout measures every label several times, and each of its ticks is five artists that are worked out
again for each format. Together those took two thirds of a figure's time. Here the margins follow from the lengths of
the labels, and each axis becomes one line of tick marks and a few texts.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.markers import TICKDOWN, TICKLEFT, TICKRIGHT, TICKUP
from matplotlib.text import Text
from matplotlib.ticker import AutoLocator, FixedFormatter, FuncFormatter, LogLocator, MaxNLocator
from matplotlib.transforms import Bbox, ScaledTranslation

# Inches, for matplotlib's font at 10 points: a digit's width, a line's height, and a tick with the gap after it.
_DIGIT, _LINE, _TICK = 0.088, 0.2, 0.09
_GAP, _LABEL_GAP = 0.08, 0.06  # inches: around a panel with its labels, and between the numbers and a label
_BAR_WIDTH, _BAR_GAP = 0.17, 0.1  # inches
_INCHES_A_NUMBER = {"x": 0.5, "y": 0.28}  # at least
# A logarithmic axis that spans up to this factor is numbered at these multiples of the powers of ten.
_LOG_MULTIPLES = {12: (1, 2, 3, 5, 7), 100: (1, 2, 5), 3000: (1, 3), np.inf: (1,)}
# For each side of a panel: its tick mark, the direction outwards, and how its numbers are aligned.
_SIDES: dict[str, tuple[Any, tuple[int, int], dict[str, Any]]] = {
    "left": (TICKLEFT, (-1, 0), {"ha": "right", "va": "center_baseline"}),
    "right": (TICKRIGHT, (1, 0), {"ha": "left", "va": "center_baseline"}),
    "bottom": (TICKDOWN, (0, -1), {"ha": "center", "va": "top"}),
    "top": (TICKUP, (0, 1), {"ha": "center", "va": "bottom"}),
}


def add_colour_bar(axes: Axes, shown: ScalarMappable, label: str, names: tuple[str, ...] = (), **options: Any) -> None:
    """Adds a colour bar to the right of a panel. `names` replace its numbers, and `options` are matplotlib's."""

    def place(*_: object) -> Bbox:
        panel, inch = axes.get_position(), 1 / axes.figure.get_figwidth()  # type: ignore[union-attr]
        return Bbox.from_bounds(panel.x1 + _BAR_GAP * inch, panel.y0, _BAR_WIDTH * inch, panel.height)

    bar = axes.inset_axes((1, 0, 1, 1))
    bar.set_axes_locator(place)
    made = axes.figure.colorbar(shown, bar, label=label, **options)
    if names:
        made.set_ticks(range(len(names)), labels=names)


def _numbers(axis: Axis, length_inch: float) -> tuple[np.ndarray, list[str]]:
    """Returns the places of an axis's ticks, and their texts. There are at least two, unless the caller chose them."""
    low, high = sorted(axis.get_view_interval())
    most = int(np.clip(length_inch / _INCHES_A_NUMBER[axis.axis_name], 2, 7))  # type: ignore[attr-defined]
    locator, texts = axis.get_major_locator(), None
    even = MaxNLocator(most, steps=(1, 2, 5, 10), min_n_ticks=2)
    if axis.get_scale() == "log":
        multiples = next(multiples for span, multiples in _LOG_MULTIPLES.items() if high < span * low)
        locator = LogLocator(subs=multiples, numticks=most + 1 if len(multiples) == 1 else 99)
        places = np.asarray((locator if high > 3 * low else even).tick_values(low, high))
    elif isinstance(locator, AutoLocator):
        places = np.asarray(even.tick_values(low, high))
    else:
        places = np.asarray(locator())
        if isinstance(formatter := axis.get_major_formatter(), FixedFormatter | FuncFormatter):
            texts = formatter.format_ticks(list(places))
    inside = np.flatnonzero((low - (slack := 1e-9 * (high - low)) <= places) & (places <= high + slack))
    plain = (f"{round(place / slack) * slack if axis.get_scale() != 'log' else place:.7g}" for place in places[inside])
    return places[inside], [texts[at] for at in inside] if texts else [text.replace("-", "\u2212") for text in plain]


def _replace_axis(axes: Axes, axis: Axis, length_inch: float) -> float:
    """Draws an axis as plain marks and texts, and returns the inches that they take beside the panel.

    An axis without a label is taken to share that of a neighbour, and gets its marks but no numbers.
    """
    side, label = axis.get_label_position(), axis.get_label_text()
    (marker, outwards, aligned), upright = _SIDES[side], side in ("left", "right")
    edge, (places, texts) = float(side in ("right", "top")), _numbers(axis, length_inch)
    along = axes.get_yaxis_transform("grid") if upright else axes.get_xaxis_transform("grid")
    points = np.array([np.full(len(places), edge), places])[:: 1 if upright else -1]
    axis.set_visible(False)
    axes.add_artist(Line2D(*points, ls="", marker=marker, ms=3.5, mew=0.8, c="black", transform=along, clip_on=False))
    if not label:
        return 0.0

    def shift(inches: float) -> ScaledTranslation:
        return ScaledTranslation(inches * outwards[0], inches * outwards[1], axes.figure.dpi_scale_trans)

    common: dict[str, Any] = {"clip_on": False, "parse_math": False}
    beside = along + shift(_TICK)
    for x, y, text in zip(*points, texts, strict=True):
        axes.add_artist(Text(x, y, text, transform=beside, **aligned, **common))
    longest = max((len(line) for text in texts for line in text.splitlines()), default=0)
    depth, height = _TICK + (_DIGIT * longest if upright else 0.8 * _LINE), _LINE * len(label.splitlines())
    (x, y), beside = (edge, 0.5) if upright else (0.5, edge), axes.transAxes + shift(depth + _LABEL_GAP + height / 2)
    common |= {"ha": "center", "va": "center", "color": axis.label.get_color(), "size": axis.label.get_fontsize()}
    axes.add_artist(Text(x, y, label, transform=beside, rotation=90 * upright, **common))
    return depth + _LABEL_GAP + height


def _margins(axes: Axes, size_inch: np.ndarray) -> dict[str, float]:
    """Numbers a panel and its colour bar, and returns the inches that it needs on each side."""
    margins = dict.fromkeys(_SIDES, 0.0) | {"right": _DIGIT}  # half of the last number may stand out
    if hasattr(axes, "wcs"):
        # Astropy numbers these itself. The smaller the field, the more digits a declination has.
        width_deg = np.ptp(axes.get_xlim()) * abs(np.linalg.det(axes.wcs.pixel_scale_matrix)) ** 0.5  # type: ignore[attr-defined]
        digits = 8 + 3 * (width_deg < 0.1) + 4 * (width_deg < 0.002)
        margins |= {"left": _TICK + _DIGIT * digits + 1.5 * _LINE, "bottom": _TICK + 2.4 * _LINE}
    elif axes.axison:
        for axis, length in zip((axes.xaxis, axes.yaxis), size_inch, strict=True):
            if axis.get_visible():
                side = axis.get_label_position()
                margins[side] = max(margins[side], _replace_axis(axes, axis, length))
    for bar in axes.child_axes:
        bar.xaxis.set_visible(False)
        margins["right"] = _BAR_GAP + _BAR_WIDTH + _replace_axis(bar, bar.yaxis, size_inch[1])  # type: ignore[arg-type]
    titles = {side: axes.get_title(side) for side in ("left", "center", "right")}  # type: ignore[arg-type]
    margins["top"] += 1.1 * _LINE * max(len(title.splitlines()) for title in titles.values())
    return margins


def arrange(figure: Figure) -> None:
    """Fits each panel with its labels into its cell of the figure's grid. Nothing may be added to it afterwards."""
    size = figure.get_size_inches()
    head = 1.6 * _LINE * bool(figure.get_suptitle()) + 2 * _LINE * len(figure.legends)
    foot = 0.8 * _LINE * len(figure.get_supxlabel().splitlines())
    figure.subplotpars.update(0, foot / size[1], 1, 1 - head / size[1], 0, 0)
    cells = {axes: spec.get_position(figure) for axes in figure.axes if (spec := axes.get_subplotspec())}
    edges = {
        axes: list(zip(("left", "bottom", "right", "top"), np.round(cell.extents, 6), strict=True))
        for axes, cell in cells.items()
    }
    # Panels whose cells share an edge get the same margin there, so that they line up.
    widest: dict[tuple[str, float], float] = defaultdict(float)
    for axes, cell in cells.items():
        margins = _margins(axes, size * cell.size - 3 * _LINE)
        widest |= {edge: max(widest[edge], _GAP + margins[edge[0]]) for edge in edges[axes]}
    for axes, cell in cells.items():
        inwards = np.reshape([widest[edge] for edge in edges[axes]], (2, 2)) * [[1], [-1]] / size
        axes.set_position(Bbox(cell.get_points() + inwards))
