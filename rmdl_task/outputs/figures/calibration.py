"""Figures that test the calibration: a field's own solution, and the agreement of repeated RMs."""

import numpy as np
from matplotlib.axes import Axes

from ...imaging.repeats import Agreement
from ...inputs.field_calibration import SolvedField
from .layout import add_colour_bar
from .saving import DEPTH_LABEL, DIRTY, RMCLEAN, UNET, Gallery, is_crowded, new_figure

_CELLS_A_SIDE = 80
_SHOWN_SIGMA = 6  # the ends of the histogram


def _draw_against_frequency(axes: Axes, field: SolvedField) -> None:
    solution, mhz = field.solution, field.solution.freq_hz / 1e6
    if solution.leakage:
        percent = 100 * np.abs(solution.leakage.at(solution.freq_hz, solution.position))
        axes.plot(mhz, percent.max(1), ".", color=UNET, ms=3, label="leakage, largest (% of I)")
        axes.plot(mhz, np.median(percent, 1), ".", color=DIRTY, ms=3, label="leakage, median (% of I)")
    if solution.mirror:
        phase = f"cross-hand phase of {solution.mirror.phase_deg(solution.freq_hz).mean():.0f}\u00b0"
        axes.plot(
            mhz,
            100 * np.abs(solution.mirror.at(solution.freq_hz)),
            ".",
            color=RMCLEAN,
            ms=3,
            label=f"mirror image (% of P):\n{phase}",
        )
    axes.set(xlabel="Frequency (MHz)", ylabel="Removed (%)", ylim=(0, None))
    axes.legend(frameon=False, fontsize=8, markerscale=2)


def draw_field_solution(gallery: Gallery, name: str, field: SolvedField) -> None:
    """Maps of the leakage into Q and U with the calibrators on them, and its run with frequency."""
    solution, (rows, columns) = field.solution, field.grid.shape
    figure = new_figure(13 if solution.leakage else 6, 4)
    widths = [1, 1.2, 1.1] if solution.leakage else [1]
    *maps, by_frequency = figure.subplots(1, len(widths), squeeze=False, width_ratios=widths)[0]
    if pattern := solution.leakage:
        y, x = np.meshgrid(*(np.linspace(0, length - 1, _CELLS_A_SIDE) for length in (rows, columns)), indexing="ij")
        percent = 100 * pattern.at(solution.freq_hz, (x + 1j * y).ravel()).mean(0).reshape(x.shape)
        limit = 100 * np.abs(pattern.at(solution.freq_hz, solution.position).mean(0)).max()
        style = {"cmap": "coolwarm", "vmin": -limit, "vmax": limit}
        offset_deg = (solution.position - (columns - 1 + 1j * (rows - 1)) / 2) * field.grid.pixel_deg
        extent = np.array([-columns, columns, -rows, rows]) * field.grid.pixel_deg / 2
        # Those that hardly counted are mostly bright in polarisation and near RM 0.
        counted = solution.weight > 0.1 * np.median(solution.weight[solution.weight > np.median(solution.weight)])
        for axes, part, stokes in zip(maps, (np.real, np.imag), "QU", strict=True):
            image = axes.imshow(part(percent), origin="lower", extent=extent, **style)
            dots = offset_deg.real[counted], offset_deg.imag[counted], 16, 100 * part(solution.measured[counted])
            axes.scatter(*dots, edgecolors="#444444", linewidths=0.4, **style)
            axes.set(title=f"Leakage into {stokes}", xlabel="Offset along x (deg)", ylabel="Offset along y (deg)")
        add_colour_bar(maps[1], image, "% of Stokes I, mean over the band", extend="both")
    _draw_against_frequency(by_frequency, field)
    note = " Dots are the sources that counted most, coloured by the Q / I and U / I that each shows at RM 0. Any real "
    note += "polarisation adds to that, so they scatter about the map."
    gallery.save(name, figure, f"Field calibration, {field.describe()}.{note * bool(maps)}")


def draw_repeats(gallery: Gallery, agreement: Agreement) -> None:
    figure = new_figure(9, 3.8)
    by_error, histogram = figure.subplots(1, 2)
    by_error.scatter(agreement.error, agreement.difference, 10, UNET, linewidths=0, rasterized=is_crowded(agreement))
    ends = np.geomspace(agreement.error.min() / 1.2, agreement.error.max() * 1.2)
    by_error.fill_between(ends, -3 * ends, 3 * ends, color=DIRTY, alpha=0.25, lw=0, label="3 sigma", zorder=0)
    by_error.set(xlabel=f"Error of the difference ({DEPTH_LABEL})", ylabel=f"Repeat less the best RM ({DEPTH_LABEL})")
    by_error.legend(frameon=False)
    edges, sigmas = np.linspace(-_SHOWN_SIGMA, _SHOWN_SIGMA, 25), np.linspace(-_SHOWN_SIGMA, _SHOWN_SIGMA, 200)
    histogram.hist((agreement.difference / agreement.error).clip(edges[0], edges[-1]), edges, color=UNET)
    expected = len(agreement) * (edges[1] - edges[0]) * np.exp(-(sigmas**2) / 2) / (2 * np.pi) ** 0.5
    histogram.plot(sigmas, expected, "k", lw=1, label="if the errors are right")
    histogram.set(xlabel="Difference over its error", ylabel="Repeats", ylim=(0, 1.2 * histogram.get_ylim()[1]))
    histogram.legend(frameon=False)
    gallery.save(
        "repeats", figure, "Sources that were measured more than once, as where tiles overlap, test the errors."
    )
