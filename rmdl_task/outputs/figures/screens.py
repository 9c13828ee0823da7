"""The figures of a screen's statistics: the structure functions, and the profiles of regions about one centre."""

from typing import Any

import numpy as np
from astropy.table import Table
from matplotlib.axes import Axes

from ..cosmology import kpc_an_arcsec
from .saving import DEPTH_LABEL, DIRTY, Gallery, angle_scale, new_figure

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_LEAST_BINS, _LIMIT_SIGMA, _KOLMOGOROV = 2, 2.0, 5 / 3
_LONGEST_LABEL = 40
# Of each group of columns, the first that the table has gets a panel; with its label and a factor.
_PANELS = (
    {"frac_pol": ("Polarised fraction (%)", 100)},
    {"rm_residual": (f"Residual RM ({DEPTH_LABEL})", 1), "rm_mean": (f"Mean RM ({DEPTH_LABEL})", 1)},
    {"rm_scatter": (f"RM scatter ({DEPTH_LABEL})", 1)},
    {"qufit_p0": ("Intrinsic fraction p0 (%)", 100)},
    {"qufit_sigma_rm": (f"Dispersion within the beam ({DEPTH_LABEL})", 1)},
)


def _legend(axes: Axes, handles: list, labels: list[str]) -> None:
    """The labels are the user's, and are shown as they are."""
    for text in axes.legend(
        handles, [label[:_LONGEST_LABEL] for label in labels], frameon=False, fontsize=8
    ).get_texts():
        text.set_parse_math(False)


def _add_lengths(axes: Axes, arcsec_a_unit: float, redshift: float | None) -> None:
    if redshift:
        kpc = arcsec_a_unit * kpc_an_arcsec(redshift)
        limits = np.multiply(kpc, axes.get_xlim())
        axes.twiny().set(xscale=axes.get_xscale(), xlim=limits, xlabel=f"kpc at z = {redshift:g}")


def _draw_structure(gallery: Gallery, table: Table, redshift: float | None) -> None:
    numbers, counts = np.unique(table["number"], return_counts=True)
    order = np.argsort(-counts, kind="stable")[: len(_COLOURS)]
    if not len(shown := np.sort(numbers[order][counts[order] >= _LEAST_BINS])):
        return
    figure, (factor, unit) = new_figure(7, 5), angle_scale(float(np.median(table["separation"])))
    axes, handles, names = figure.subplots(), list[Any](), []
    for number, colour in zip(shown, _COLOURS, strict=False):
        rows = table[table["number"] == number]
        x, value, error = factor * rows["separation"].value, rows["value"].value, rows["value_err"].value
        seen = value > error
        handles.append(axes.errorbar(x[seen], value[seen], error[seen], fmt="o-", ms=4, lw=1, color=colour))
        axes.plot(x[~seen], (value.clip(0) + _LIMIT_SIGMA * error)[~seen], "v", ms=5, color=colour, mfc="none")
        names.append("Region " * (rows["name"][0] == str(number)) + rows["name"][0])
    labels = [
        f"{name} ({number})" if names.count(name) > 1 else name for name, number in zip(names, shown, strict=True)
    ]
    axes.set(xscale="log", yscale="log")
    (left, right), (low, high) = axes.get_xlim(), axes.get_ylim()
    guide = left * (right / left) ** np.array([0.6, 0.85])
    handles += axes.plot(guide, low * (high / low) ** 0.05 * (guide / guide[0]) ** _KOLMOGOROV, ":", color=DIRTY)
    axes.set(xlabel=f"Separation ({unit})", ylabel="RM structure function (rad\u00b2 m\u207b\u2074)", ylim=(low, high))
    _legend(axes, handles, [*labels, "Slope 5/3"])
    _add_lengths(axes, 1 / factor, redshift)
    caption = "The structure function of the RM less any foreground, as observed, and without the noise. "
    caption += f"Triangles are {_LIMIT_SIGMA:g}-sigma upper limits."
    caption += f" These are the {len(shown)} largest of {len(numbers)} regions." * (len(numbers) > len(_COLOURS))
    gallery.save("structure_function", figure, caption)


def _profiles(table: Table) -> dict[str, Table]:
    """The regions that share a centre and a direction, from the inside out, by a label for each such set."""
    groups: dict[tuple[str, str], list[int]] = {}
    for place in np.flatnonzero(np.isfinite(table["radius"])).tolist():
        angle = table["position_angle"][place]
        direction = f", position angle {angle:.0f}\u00b0" * bool(np.isfinite(angle))
        groups.setdefault((table.meta["centres"][place], direction), []).append(place)
    found = {}
    for (_, direction), places in groups.items():
        if len(places) > 1:
            name, number = table["name"][places[0]], table["number"][places[0]]
            label = f"{'From region ' * (name == str(number))}{name}{direction}"
            found[label if label not in found else f"{label} ({number})"] = table[places][
                np.argsort(table["radius"][places])
            ]
    return dict(list(found.items())[: len(_COLOURS)])


def _draw_profiles(gallery: Gallery, table: Table, redshift: float | None) -> None:
    present = [name for name in table.colnames if name.endswith("_err") and np.isfinite(table[name]).any()]
    panels = [
        next(((name, *how) for name, how in group.items() if f"{name}_err" in present), None) for group in _PANELS
    ]
    if not (profiles := _profiles(table)) or not (shown := [panel for panel in panels if panel]):
        return
    factor, unit = angle_scale(max(rows["radius"].max() for rows in profiles.values()))
    figure = new_figure(7, 1 + 2.4 * len(shown))
    stack = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    for axes, (name, label, scale) in zip(stack, shown, strict=True):
        handles = []
        for rows, colour in zip(profiles.values(), _COLOURS, strict=False):
            x, value, error = factor * rows["radius"].value, scale * rows[name].value, scale * rows[f"{name}_err"].value
            handles.append(axes.errorbar(x, value, error, fmt="o-", ms=4, lw=1, color=colour))
        axes.set_ylabel(label, fontsize=9)
        if name not in _PANELS[1]:
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    stack[-1].set_xlabel(f"Mean distance from the centre ({unit})")
    _legend(stack[0], handles, list(profiles))
    _add_lengths(stack[0], 1 / factor, redshift)
    gallery.save("profile", figure, "The regions that share a centre, from apertures.fits. RMs are as observed.")


def draw_screens(gallery: Gallery, regions: Table | None, structure: Table | None, redshift: float | None) -> None:
    """From the rows of apertures.fits and structure_function.fits, of which a run may have either."""
    for name, table, draw in (("profile", regions, _draw_profiles), ("structure_function", structure, _draw_structure)):
        if table:
            with gallery.attempt(name):
                draw(gallery, table, redshift)
