"""One position's Q, U and Faraday spectrum, with the U-Net beside RMCLEAN."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...faraday.band import SPEED_OF_LIGHT_M_S, Band
from ...faraday.models import TERMS
from ..views import SpectrumView
from .saving import DEPTH_LABEL, DIRTY, RMCLEAN, UNET, Gallery, flux_scale, new_figure

_Q, _U = "#009e73", "#cc79a7"


def component_model(components: np.ndarray, band: Band, lambda0_sq_m2: float) -> np.ndarray:
    """Q + iU in each channel, from one spectrum's rows of the component table and its reference wavelength."""
    freq_hz, weights = band.quadrature(float(np.abs(components["rm"]).max()))
    lambda_sq = (SPEED_OF_LIGHT_M_S / freq_hz) ** 2
    log_freq, total = -0.5 * np.log(lambda_sq / lambda0_sq_m2), np.zeros(freq_hz.shape, complex)
    for row in components:
        term, widths = TERMS[np.asarray(row["term"], str).item()], torch.tensor([row["sigma"], row["delta"]])
        envelope, at_reference = (
            term.envelope(widths[0], widths[1], torch.tensor(where)).numpy() for where in (lambda_sq, [lambda0_sq_m2])
        )
        size = row["pol_int"] * np.exp(row["index"] * log_freq + row["curvature"] * log_freq**2) / np.abs(at_reference)
        total += size * envelope * np.exp(2j * (np.radians(row["pol_angle"]) + row["rm"] * lambda_sq))
    return weights @ total


def _draw_channels(axes: Axes, view: SpectrumView, model: np.ndarray, factor: float) -> None:
    lambda_sq, few = view.band.lambda_sq_m2, len(view.band) <= 64
    for part, colour, label in ((np.real, _Q, "Q"), (np.imag, _U, "U")):
        errors = factor * view.sigma if few else None
        axes.errorbar(
            lambda_sq,
            factor * part(view.polarisation),
            errors,
            fmt="o",
            ms=4 if few else 1.5,
            alpha=1 if few else 0.5,
            color=colour,
            label=label,
        )
        axes.plot(lambda_sq, factor * part(model), color=colour, lw=1.2)
    axes.axhline(0, color=DIRTY, lw=0.5)
    axes.legend(frameon=False, ncols=2)


def spectrum_figure(view: SpectrumView) -> Figure:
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
        rows.insert(
            0,
            (
                "U-Net",
                UNET,
                found["unet_restored_tot"],
                parts["rm"],
                parts["pol_int"],
                component_model(parts, band, view.lambda0_sq_m2),
                "unet_rm",
                "unet_rm_err",
            ),
        )

    figure = new_figure(10, 0.4 + 2.9 * len(rows))
    panels = figure.subplots(len(rows), 2, sharex="col", sharey="col", squeeze=False)
    for (faraday, channels), (name, colour, restored, where, sizes, model, rm, error) in zip(panels, rows, strict=True):
        faraday.plot(depths, factor * found["FDF_tot_dirty"], color=DIRTY, lw=1, label="dirty")
        faraday.plot(depths, factor * restored, color=colour, label="restored")
        faraday.vlines(where, 0, factor * sizes, "black", lw=1.2, label="components")
        faraday.axhline(factor * found["noise"], color="black", lw=0.6, ls="--", label="noise")
        faraday.set_title(
            f"{name}: RM {found[rm]:.2f} \u00b1 {found[error]:.2f} {DEPTH_LABEL}", fontsize=10, loc="left"
        )
        faraday.set_ylabel(f"|F| ({unit})" if unit else "|F|")
        faraday.legend(frameon=False, fontsize=8)
        _draw_channels(channels, view, model, factor)
        channels.set_ylabel(f"Q, U ({unit})" if unit else "Q, U")
    centres, margin = np.r_[found["FDF_peakRM"], view.components["rm"]], 6 * band.resolution_radm2
    panels[-1, 0].set(
        xlabel=f"Faraday depth ({DEPTH_LABEL})",
        xlim=(max(depths[0], centres.min() - margin), min(depths[-1], centres.max() + margin)),
        ylim=0,
    )
    panels[-1, 1].set_xlabel("\u03bb\u00b2 (m\u00b2)")
    if "cnn_p_complex" in found:
        panels[0, 1].set_title(
            f"S/N {found['snr']:.1f}, P(complex) {found['cnn_p_complex']:.2f}", fontsize=10, loc="left"
        )
    figure.suptitle(view.title, parse_math=False)
    return figure


def draw_spectrum(gallery: Gallery, name: str, view: SpectrumView | None) -> None:
    if view is not None:
        gallery.save(name, spectrum_figure(view), f"{view.title}: the Faraday spectrum, and the data with each model.")
