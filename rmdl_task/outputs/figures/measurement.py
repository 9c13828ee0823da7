"""What the measurement model found: how the noise depends on depth, the rejected channels, and leakage."""

from functools import partial

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ...analysis.setup import Setup
from ...faraday.band import Band
from ...faraday.noise.covariance import INDEPENDENT
from ...faraday.response import Response
from ...faraday.synthesis import RMSynthesis
from .layout import add_colour_bar
from .saving import DEPTH_LABEL, DIRTY, RMCLEAN, UNET, Gallery, new_figure

Places = tuple[np.ndarray, np.ndarray, tuple[str, str]]  # two coordinates of each spectrum, and their labels
PEAK_RMS = ("unet_rm", "phiPeakPIfit_rm2", "FDF_peakRM")  # of the brightest component, the best first


def _draw_noise(axes: Axes, band: Band, phi_max_radm2: float) -> None:
    depths = np.linspace(-1, 1, 601) * phi_max_radm2
    response = Response.of(band, torch.device("cpu"))
    variance = response.depth_variance(response.offset.new_tensor(depths / band.resolution_radm2))
    rmsf = np.abs(RMSynthesis.plain(band, depths)(band.inverse_variance))
    axes.plot(depths, np.sqrt(variance.numpy() + (band.covariance.artefact * rmsf) ** 2), color=UNET)
    axes.axhline(1, color=DIRTY, lw=0.8, ls="--")
    axes.set(xlabel=f"Faraday depth ({DEPTH_LABEL})", ylabel="Noise over that of independent channels", ylim=0)


def _draw_rejected(axes: Axes, band: Band, freq_hz: np.ndarray) -> None:
    channels, counts = np.unique(freq_hz, return_counts=True)
    axes.vlines(channels / 1e6, 0, counts, RMCLEAN)
    axes.set(xlabel="Frequency (MHz)", ylabel="Spectra that lost this channel", ylim=0)
    axes.set_xlim((band.freq_hz[[0, -1]] + band.width_hz[[0, -1]] * [-1, 1]) / 1e6)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def _draw_leakage(axes: Axes, fraction: np.ndarray, apart: np.ndarray, places: Places | np.ndarray) -> None:
    """Only leakage that is `apart` from the source gets a value. The rest may be a real source's whole polarisation."""
    measured, unsure = np.isfinite(fraction) & apart, np.isfinite(fraction) & ~apart
    size = float(np.clip(4000 / np.isfinite(fraction).sum(), 2, 30))
    x, y, labels = places if isinstance(places, tuple) else (places, 100 * fraction, ("Row", "Share of Stokes I (%)"))
    if unsure.any():
        words = "a source near RM 0, real or leakage"
        axes.scatter(x[unsure], y[unsure], size, DIRTY, marker="x", linewidths=0.7, label=words, rasterized=True)
    if measured.any():
        style: dict = {"c": 100 * fraction[measured], "vmin": 0} if isinstance(places, tuple) else {"c": UNET}
        words = "leakage beside a source at another RM"
        dots = axes.scatter(x[measured], y[measured], size, linewidths=0, label=words, rasterized=True, **style)
        if isinstance(places, tuple):
            add_colour_bar(axes, dots, "Leakage (% of Stokes I)")
    axes.set(xlabel=labels[0], ylabel=labels[1])
    axes.xaxis.set_inverted(labels[0].startswith("Right ascension"))
    if not isinstance(places, tuple):
        axes.set(xlim=(-0.5, places.max() + 0.5), ylim=(0, 1.1 * np.nanmax(y)))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.set_title(" \n ")  # room for the legend
    axes.legend(frameon=False, fontsize=8, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0, labelspacing=0.1)


def draw_measurement(
    gallery: Gallery,
    setup: Setup,
    outlier_freq_hz: np.ndarray,
    leakage: np.ndarray,
    rms_radm2: list[np.ndarray],
    places: Places | np.ndarray,
) -> None:
    """Draws a panel for each thing that was found besides sources.

    Args:
        outlier_freq_hz: The product `outlier_freq`, of any spectra.
        leakage: (spectrum), the product `leakage_frac`.
        rms_radm2: Those of `PEAK_RMS` that the run has, each (spectrum).
        places: Where those spectra are; or, if they have no position, their rows.
    """
    band, rejected = setup.band, outlier_freq_hz[np.isfinite(outlier_freq_hz)]
    rm_radm2 = rms_radm2[0] if rms_radm2 else np.full(len(leakage), np.nan)
    apart = np.abs(rm_radm2 - setup.instrumental_rm_radm2) > band.resolution_radm2 / 2
    panels = [
        (
            band.covariance != INDEPENDENT,
            "the noise by depth",
            partial(_draw_noise, band=band, phi_max_radm2=setup.phi_max_radm2),
        ),
        (len(rejected) > 0, "the channels rejected as spikes", partial(_draw_rejected, band=band, freq_hz=rejected)),
        (
            np.isfinite(leakage).any(),
            "what is or could be leakage",
            partial(_draw_leakage, fraction=leakage, apart=apart, places=places),
        ),
    ]
    if not (panels := [panel for panel in panels if panel[0]]):
        return
    figure = new_figure(5 * len(panels), 4)
    for axes, (_, _, draw) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw(axes)
    gallery.save("measurement", figure, f"Besides sources: {'; '.join(name for _, name, _ in panels)}.")
