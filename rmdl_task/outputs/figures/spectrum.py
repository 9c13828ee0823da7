"""One position's Q, U and Faraday spectrum, with the U-Net beside RMCLEAN."""

import textwrap
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...faraday.band import SPEED_OF_LIGHT_M_S, Band
from ...faraday.flags import MEANINGS, Flag
from ...faraday.terms import SKY_TERMS
from ..views import SpectrumView
from .lines import along, unbroken_runs
from .saving import DEPTH_LABEL, DIRTY, LAMBDA_SQ_LABEL, RMCLEAN, UNET, Gallery, flux_scale, new_figure

_STOKES = ((np.real, "#009e73", "Q"), (np.imag, "#cc79a7", "U"))


def component_model(components: np.ndarray, band: Band, lambda0_sq_m2: float) -> np.ndarray:
    """Q + iU in each channel, from one spectrum's rows of the component table and its reference wavelength."""
    freq_hz, weights = band.quadrature(float(np.abs(components["rm"]).max()))
    lambda_sq = (SPEED_OF_LIGHT_M_S / freq_hz) ** 2
    log_freq, total = -0.5 * np.log(lambda_sq / lambda0_sq_m2), np.zeros(freq_hz.shape, complex)
    for row in components:
        term, widths = SKY_TERMS[np.asarray(row["term"], str).item()], torch.tensor([row["sigma"], row["delta"]])
        envelope, at_reference = (
            term.envelope(widths[0], widths[1], torch.tensor(where)).numpy() for where in (lambda_sq, [lambda0_sq_m2])
        )
        size = row["pol_int"] * np.exp(row["index"] * log_freq + row["curvature"] * log_freq**2) / np.abs(at_reference)
        total += size * envelope * np.exp(2j * (np.radians(row["pol_angle"]) + row["rm"] * lambda_sq))
    return weights @ total


def _draw_points(axes: Axes, view: SpectrumView, values: np.ndarray, errors: np.ndarray | None, **style: Any) -> None:
    """Against lambda^2. Rejected channels are left out, since a spike would set the scale, and marked by a line."""
    lambda_sq, few = view.band.lambda_sq_m2, len(view.band) <= 64
    values = np.where(view.rejected, np.nan, values)
    axes.plot(lambda_sq, values, "o", ms=4 if few else 1.5, alpha=1 if few else 0.5, **style)
    if few and errors is not None:
        bars = np.stack([values - errors, values + errors, np.full(len(values), np.nan)], 1)
        axes.plot(lambda_sq.repeat(3), bars.ravel(), lw=1.2, solid_capstyle="butt", **style)
    for place in lambda_sq[view.rejected]:
        axes.axvline(place, color=RMCLEAN, lw=0.6, ls=":")


def _draw_model(axes: Axes, view: SpectrumView, values: np.ndarray, colour: str) -> None:
    """A line through a model's `values` (channel), in the channels that were fitted."""
    band, used = view.band, np.flatnonzero(np.isfinite(view.polarisation + view.sigma) & ~view.rejected)
    runs = unbroken_runs(band.freq_hz[used], None if band.receiver is None else band.receiver[used])
    axes.plot(along(runs, band.lambda_sq_m2[used]), along(runs, values[used]), color=colour, lw=1.2)


def _draw_channels(axes: Axes, view: SpectrumView, model: np.ndarray, factor: float) -> None:
    for place, (part, colour, label) in zip((0.93, 0.98), _STOKES, strict=True):
        _draw_points(axes, view, factor * part(view.polarisation), factor * view.sigma, color=colour)
        _draw_model(axes, view, factor * part(model), colour)
        axes.text(place, 1.03, label, color=colour, weight="bold", ha="center", transform=axes.transAxes)
    axes.axhline(0, color=DIRTY, lw=0.5)


def _draw_checks(panels: Any, view: SpectrumView, model: np.ndarray, name: str, rm: float) -> None:
    """What shows a bad fit: the fraction, the angle with the RM taken out, and the residuals."""
    (fraction, angle, residual), lambda_sq, data = panels, view.band.lambda_sq_m2, view.polarisation
    colour = RMCLEAN if name == "RMCLEAN" else UNET
    factor, unit = flux_scale(float(view.found["FDF_maxPI"]), view.unit)
    has_i = view.total is not None and np.isfinite(view.found.get("stokes_i_model", np.nan))
    scale = 100 / np.where(view.total > 0, view.total, np.nan) if view.total is not None and has_i else factor
    _draw_points(fraction, view, scale * np.abs(data), scale * view.sigma, color=DIRTY)
    _draw_model(fraction, view, scale * np.abs(model), colour)
    fraction.set_ylabel("P / I (%)" if has_i else f"P ({unit})" if unit else "P")
    # Where Stokes I is lost in its noise, the fraction has no bound.
    fraction.set_ylim(
        0, min(fraction.get_ylim()[1], 3 * np.nanmedian(scale * np.abs(model)) + 3 * np.nanmedian(scale * view.sigma))
    )
    turn = np.exp(-2j * rm * lambda_sq)
    middle = np.angle(np.nansum(model * turn))
    seen, fitted = (np.degrees(np.angle(part * turn * np.exp(-1j * middle)) + middle) / 2 for part in (data, model))
    _draw_points(angle, view, seen, np.degrees(view.sigma / np.abs(data) / 2).clip(0, 90), color=DIRTY)
    _draw_model(angle, view, fitted, colour)
    angle.set_ylabel("Angle \u2212 RM \u03bb\u00b2 (deg)")
    for part, shade, _ in _STOKES:
        _draw_points(residual, view, part(data - model) / view.sigma, None, color=shade)
    residual.axhspan(-1, 1, color=DIRTY, alpha=0.2, lw=0)
    residual.set_ylabel("Residual / noise")
    if "unet_chi2" in view.found:
        residual.set_title(f"Reduced \u03c7\u00b2 {view.found['unet_chi2']:.2f}", fontsize=10, loc="left")
    for axes in panels:
        axes.set_xlabel(LAMBDA_SQ_LABEL)


def _flags_in_words(view: SpectrumView) -> str:
    words = [f"{flag.name}: {MEANINGS[flag]}" for flag in Flag(int(view.found["flags"]))]
    return (
        textwrap.fill("; ".join(words + ["dotted lines mark rejected channels"] * bool(view.rejected.any())), 150)
        or "No flags"
    )


def spectrum_figure(view: SpectrumView) -> Figure:
    """Draws each method's Faraday spectrum and its model of Q and U, and below them the checks of the first."""
    found, band, depths = view.found, view.band, view.depths_radm2
    factor, unit = flux_scale(float(found["FDF_maxPI"]), view.unit)
    clean_components = found["FDF_CC_real"] + 1j * found["FDF_CC_im"]
    used = np.flatnonzero(clean_components)
    clean_model = np.exp(2j * np.outer(band.lambda_sq_m2 - view.lambda0_sq_m2, depths[used])) @ clean_components[used]
    rows = [
        (
            "RMCLEAN",
            RMCLEAN,
            found["FDF_clean_tot"],
            depths[used],
            np.abs(clean_components[used]),
            clean_model,
            "phiPeakPIfit_rm2",
            "dPhiPeakPIfit_rm2",
        )
    ]
    if len(parts := view.components):
        sky = parts[np.isfinite(parts["rm_err"]) | (parts["leakage"] == 0)]  # the others are among the instrument terms
        rows.insert(
            0,
            (
                "U-Net",
                UNET,
                found["unet_restored_tot"],
                parts["rm"],
                parts["pol_int"],
                view.template * component_model(sky, band, view.lambda0_sq_m2) + view.instrumental,
                "unet_rm",
                "unet_rm_err",
            ),
        )

    figure = new_figure(10, 3.3 + 2.4 * len(rows))
    halves = figure.add_gridspec(2, 1, height_ratios=[0.4 + 2.4 * len(rows), 2.4])
    cells = halves[0].subgridspec(len(rows), 2, height_ratios=[*[2.4] * (len(rows) - 1), 2.8])
    panels = cells.subplots(sharex="col", sharey="col", squeeze=False)
    name, _, _, _, _, model, rm, _ = rows[0]
    _draw_checks(halves[1].subgridspec(1, 3).subplots(), view, model, name, float(np.nan_to_num(found[rm])))
    figure.supxlabel(_flags_in_words(view), fontsize=8)
    for (faraday, channels), (name, colour, restored, where, sizes, model, rm, error) in zip(panels, rows, strict=True):
        faraday.plot(depths, factor * found["FDF_tot_dirty"], color=DIRTY, lw=1, label="dirty")
        faraday.plot(depths, factor * restored, color=colour, label="restored")
        faraday.vlines(where, 0, factor * sizes, "black", lw=1.2, label="components")
        faraday.axhline(factor * found["noise"], color="black", lw=0.6, ls="--", label="noise")
        faraday.set_title(
            f"{name}: RM {found[rm]:.2f} \u00b1 {found[error]:.2f} {DEPTH_LABEL}", fontsize=10, loc="left"
        )
        faraday.set_ylabel(f"|F| ({unit})" if unit else "|F|")
        _draw_channels(channels, view, model, factor)
        channels.set_ylabel(f"Q, U ({unit})" if unit else "Q, U")
    panels[0, 0].legend(frameon=False, fontsize=8, loc="upper right")
    centres, margin = np.r_[found["FDF_peakRM"], view.components["rm"]], 6 * band.resolution_radm2
    panels[-1, 0].set(
        xlabel=f"Faraday depth ({DEPTH_LABEL})",
        xlim=(max(depths[0], centres.min() - margin), min(depths[-1], centres.max() + margin)),
        ylim=0,
    )
    panels[-1, 1].set_xlabel(LAMBDA_SQ_LABEL)

    complexity = f", P(complex) {found['cnn_p_complex']:.2f}" if "cnn_p_complex" in found else ""
    panels[0, 1].set_title(f"S/N {found['snr']:.1f}{complexity}", fontsize=10, loc="left")
    note = f": not detected, so these fits may be of noise (threshold S/N {view.threshold:g})"
    figure.suptitle(view.title + note * (not found["snr"] >= view.threshold), parse_math=False)
    return figure


def draw_spectrum(gallery: Gallery, name: str, view: SpectrumView | None) -> None:
    if view is not None:
        gallery.save(
            name, spectrum_figure(view), f"{view.title}: the Faraday spectrum, the data with each model, and residuals."
        )
