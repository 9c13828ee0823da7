"""One spectrum's QU-fits against lambda^2: the data, each model's band, and what each leaves."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..posterior_view import ModelView, PosteriorView
from .corner import corner_figure, title_of, warnings_text
from .lines import along, unbroken_runs
from .saving import LAMBDA_SQ_LABEL, Gallery, flux_scale, new_figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31")
_BAND_PERCENTILES = (15.87, 50, 84.13)


def _points(axes: Axes, lambda_sq: np.ndarray, values: np.ndarray, errors: np.ndarray) -> None:
    few = len(values) <= 64
    axes.errorbar(
        lambda_sq, values, errors, fmt="o", ms=3 if few else 1.2, lw=0.6 if few else 0.2, color="0.3", zorder=1
    )


def _angle_deg(values: np.ndarray, guide: np.ndarray, rotation_rad: np.ndarray) -> np.ndarray:
    """Returns the polarisation angle, within 90 degrees of the unwrapped angle of the model `guide` (channel).

    `rotation_rad` (channel) is its RM times lambda^2, which tells how often it turns within a gap of the band.
    """
    unwrapped = np.unwrap(np.angle(guide * np.exp(-2j * rotation_rad))) + 2 * rotation_rad
    unwrapped -= 2 * np.pi * np.round(unwrapped[-1] / (2 * np.pi))
    return np.degrees(unwrapped + np.angle(values * guide.conj())) / 2


def _draw_residuals(axes: Axes, view: PosteriorView, model: ModelView, colour: str) -> None:
    residual = (view.data - model.curves.mean(0)) / view.sigma
    axes.axhspan(-1, 1, color="0.88", lw=0)
    size = 3 if len(residual) <= 64 else 1.5
    axes.plot(view.lambda_sq_m2, residual.real, "o", ms=size, color=colour)
    axes.plot(view.lambda_sq_m2, residual.imag, "x", ms=size, mew=0.7, color="black")
    row = model.row
    facts = f"probability {row['probability']:.2g}, ln Z {row['ln_evidence']:.1f}, "
    facts += f"\u03c7\u00b2 {row['chi2']:.0f} for {row['dof']:.0f}"
    axes.set_title(f"{model.name}: {facts}{warnings_text(model)}", fontsize=8, loc="left", color=colour, pad=2)
    axes.set_ylabel("Residual (\u03c3)", fontsize=8)


def fits_figure(view: PosteriorView) -> Figure:
    """Draws one spectrum's data with the 68% band of each model, and below them each model's residuals."""
    factor, unit = (100, "%") if view.fractional else flux_scale(float(np.median(abs(view.data))), view.flux_unit)
    names = ("q", "u", "Fraction") if view.fractional else ("Q", "U", "P")
    lambda_sq, guide, lines = view.lambda_sq_m2, view.models[0].curves.mean(0), -(-len(view.models) // 2)
    # The last two residual panels have the axis's numbers, and need more room. They may be in different rows.
    numbered = min(lines, 1 + len(view.models) % 2)
    heights = [2.5, 2.9 if len(view.models) == 1 else 2.5, *[1.2] * (lines - numbered), *[1.65] * numbered]
    figure = new_figure(11, 0.3 + sum(heights))
    panels = figure.subplots(2 + lines, 2, sharex=True, height_ratios=heights).ravel()
    runs, rotation_rad = unbroken_runs(view.freq_hz, view.receiver), view.models[0].row["rm_1"] * lambda_sq

    def quantities(values: np.ndarray) -> list[np.ndarray]:
        return [
            factor * values.real,
            factor * values.imag,
            factor * abs(values),
            _angle_deg(values, guide, rotation_rad),
        ]

    errors = [*[factor * view.sigma] * 3, np.degrees(view.sigma / (2 * abs(guide))).clip(0, 90)]
    labels = [*(f"{name} ({unit})" if unit else name for name in names), "Angle (deg)"]
    for axes, values, error, label in zip(panels, quantities(view.data), errors, labels, strict=False):
        _points(axes, lambda_sq, values, error)
        axes.set_ylabel(label)
    for rank, model in enumerate(view.models):
        colour, order = _COLOURS[rank % len(_COLOURS)], 2 + 1 / (1 + rank)
        for axes, curves in zip(panels, quantities(model.curves), strict=False):
            x, low, middle, high = (along(runs, y) for y in (lambda_sq, *np.percentile(curves, _BAND_PERCENTILES, 0)))
            axes.fill_between(x, low, high, color=colour, alpha=0.25, lw=0, zorder=order)
            axes.plot(x, middle, color=colour, lw=0.8 if rank else 1.6, zorder=order)
        _draw_residuals(panels[4 + rank], view, model, colour)
    shown = 4 + len(view.models)
    for axes in panels[shown - 2 : shown]:
        axes.set_xlabel(LAMBDA_SQ_LABEL)
    for axes in panels[shown:]:
        axes.remove()
    figure.suptitle(
        f"{title_of(view)}: 68% bands, and residuals in {names[0]} (dots) and {names[1]} (crosses)", parse_math=False
    )
    return figure


def draw_posterior(gallery: Gallery, number: int, view: PosteriorView) -> None:
    with gallery.attempt(name := f"qufit_{number}"):
        gallery.save(name, fits_figure(view), f"{view.title}: the QU-fits, the likeliest first.")
    with gallery.attempt(name := f"corner_{number}"):
        gallery.save(name, corner_figure(view, view.models[0]), f"{view.title}: the likeliest posterior.")
