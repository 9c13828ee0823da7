"""What the measurement model found: how the noise depends on depth, the rejected channels, and leakage."""

import numpy as np
import torch
from matplotlib.axes import Axes

from ...faraday.band import Band
from ...faraday.noise.covariance import INDEPENDENT
from ...faraday.response import Response
from ...faraday.synthesis import RMSynthesis
from .saving import DEPTH_LABEL, DIRTY, RMCLEAN, UNET, Gallery, new_figure

Places = tuple[np.ndarray, np.ndarray, tuple[str, str]]  # two coordinates of each spectrum, and their labels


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
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]


def _draw_leakage(axes: Axes, fraction: np.ndarray, places: Places) -> None:
    (x, y, labels), found = places, np.isfinite(fraction)
    size = float(np.clip(4000 / found.sum(), 2, 30))
    dots = axes.scatter(x[found], y[found], size, 100 * fraction[found], vmin=0, linewidths=0, rasterized=True)
    axes.figure.colorbar(dots, ax=axes, label="Leakage (% of Stokes I)")
    axes.set(xlabel=labels[0], ylabel=labels[1])


def draw_measurement(
    gallery: Gallery, band: Band, phi_max_radm2: float, outlier_freq_hz: np.ndarray, leakage: np.ndarray, places: Places
) -> None:
    """A panel for each thing that was found, from the products `outlier_freq` and `leakage_frac`."""
    rejected = outlier_freq_hz[np.isfinite(outlier_freq_hz)]
    panels = [
        (band.covariance != INDEPENDENT, "the noise by depth", lambda axes: _draw_noise(axes, band, phi_max_radm2)),
        (len(rejected) > 0, "the channels rejected as spikes", lambda axes: _draw_rejected(axes, band, rejected)),
        (np.isfinite(leakage).any(), "what is or could be leakage", lambda axes: _draw_leakage(axes, leakage, places)),
    ]
    if not (panels := [panel for panel in panels if panel[0]]):
        return
    figure = new_figure(4.6 * len(panels), 3.6)
    for axes, (_, _, draw) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw(axes)
    gallery.save("measurement", figure, f"Besides sources: {'; '.join(name for _, name, _ in panels)}.")
