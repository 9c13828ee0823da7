"""Figures about a run as a whole: its band, its training, and how the two methods agree."""

import numpy as np
from matplotlib.ticker import MaxNLocator

from ...faraday.band import Band
from ...faraday.synthesis import RMSynthesis
from .saving import DEPTH_LABEL, DIRTY, RMCLEAN, UNET, Gallery, flux_scale, is_crowded, new_figure

COMPARED = ("unet_rm", "unet_rm_err", "unet_n_components", "phiPeakPIfit_rm2", "dPhiPeakPIfit_rm2")


def draw_band(gallery: Gallery, band: Band, noise: np.ndarray, dropped: tuple, unit: str, phi_max_radm2: float) -> None:
    figure = new_figure(10, 3.6)
    spread, channels = figure.subplots(1, 2)
    depths = np.linspace(-1, 1, 801) * min(phi_max_radm2, 12 * band.resolution_radm2)
    rmsf = RMSynthesis.plain(band, depths)(band.inverse_variance)
    spread.plot(depths, rmsf.real, color=UNET, lw=0.8, label="real")
    spread.plot(depths, rmsf.imag, color=RMCLEAN, lw=0.8, label="imaginary")
    spread.plot(depths, np.abs(rmsf), color="black", label="modulus")
    spread.set(xlabel=f"Faraday depth ({DEPTH_LABEL})", ylabel="RMSF")
    spread.legend(frameon=False, loc="upper right", fontsize=9)

    factor, unit = flux_scale(float(np.median(noise)), unit)
    channels.errorbar(band.freq_hz / 1e6, factor * noise, xerr=band.width_hz / 2e6, fmt=".", color=UNET, ms=4)
    if dropped:
        channels.vlines(
            [hz / 1e6 for _, hz, _ in dropped],
            0,
            0.06,
            RMCLEAN,
            transform=channels.get_xaxis_transform(),
            label="dropped",
        )
        channels.legend(frameon=False)
    channels.set(xlabel="Frequency (MHz)", ylabel=f"Q/U noise ({unit})" if unit else "Q/U noise")
    if noise.max() > 5 * noise.min():
        channels.set_yscale("log")
    else:
        channels.set_ylim(0, 1.2 * factor * noise.max())
    gallery.save("band", figure, "The rotation measure spread function, and the typical noise of each channel.")


def draw_losses(gallery: Gallery, histories: dict[str, dict[str, list[float]]]) -> None:
    if not histories:
        return
    figure = new_figure(5 * len(histories), 3.6)
    for axes, (name, history) in zip(
        figure.subplots(1, len(histories), squeeze=False)[0], histories.items(), strict=True
    ):
        epochs = np.arange(1, len(history["training"]) + 1)
        axes.plot(epochs, history["training"], ".-", color=UNET, label="training")
        axes.plot(epochs, history["validation"][1:], ".--", color=RMCLEAN, label="validation")
        axes.set(title=name, xlabel="Epoch", ylabel="Loss", yscale="log")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.legend(frameon=False)
        rate = axes.twinx()
        rate.step(epochs, history["learning_rate"], color=DIRTY, lw=0.8, where="mid")
        rate.set_yscale("log")
        rate.set_ylabel("Learning rate", color=DIRTY)
    gallery.save("loss", figure, "How the networks were trained or adapted for this band.")


def compare_methods(gallery: Gallery, values: dict[str, np.ndarray]) -> dict[str, str]:
    """Draws U-Net against RMCLEAN, and returns the figures of their agreement."""
    rm, _, count, classical, error = (values[name] for name in COMPARED)
    both = np.isfinite(rm + classical + error)
    if not both.any():
        return {}
    rm, count, classical, error = (column[both] for column in (rm, count, classical, error))
    difference, single = rm - classical, count == 1
    figure = new_figure(10, 4)
    scatter, histogram = figure.subplots(1, 2)
    agreement = {}
    for chosen, label, colour in ((single, "One component", UNET), (~single, "Several components", RMCLEAN)):
        if chosen.any():
            scatter.plot(classical[chosen], rm[chosen], ".", ms=3, color=colour, label=label, rasterized=is_crowded(rm))
            histogram.hist(
                (difference / error)[chosen].clip(-5, 5), np.linspace(-5, 5, 41), histtype="step", color=colour
            )
            within = 100 * np.mean(np.abs(difference[chosen]) < 3 * error[chosen])
            agreement[label] = (
                f"{within:.1f}% of {chosen.sum()} RMs agree within 3 sigma; the median difference is "
                f"{np.median(difference[chosen]):+.2f} rad/m2"
            )
    scatter.axline((rm[0], rm[0]), slope=1, color=DIRTY, lw=0.8)
    scatter.set(xlabel=f"RMCLEAN RM ({DEPTH_LABEL})", ylabel=f"U-Net RM ({DEPTH_LABEL})")
    figure.legend(frameon=False, markerscale=3, loc="upper center", ncols=2)
    histogram.set(xlabel="(U-Net \u2212 RMCLEAN) / RMCLEAN's error, clipped at 5", ylabel="Spectra")
    histogram.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    gallery.save(
        "comparison",
        figure,
        "U-Net against RMCLEAN. They should agree for single components; in blends RMCLEAN's peak is shifted.",
    )
    return agreement
