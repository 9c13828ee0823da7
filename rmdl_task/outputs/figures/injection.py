"""The figures of the injection tests."""

import numpy as np
from astropy.table import Table

from .saving import DEPTH_LABEL, DIRTY, RMCLEAN, UNET, Gallery, new_figure


def draw_injection(gallery: Gallery, table: Table, curves: dict) -> None:
    figure = new_figure(12, 3.8)
    completeness, errors, widths = figure.subplots(1, 3)
    thick = table[(table["true_class"] == 3) & (table["true_snr"] > 20)]
    for method, colour, fwhm in (("RMCLEAN", RMCLEAN, "rmclean_fwhm"), ("U-Net", UNET, "unet_fwhm")):
        completeness.plot(curves["snr"], curves["completeness"][method], "o-", color=colour, label=method)
        errors.plot(curves["snr"], curves["error"][method], "o-", color=colour)
        widths.plot(thick["true_fwhm"], thick[fwhm], ".", ms=2, color=colour, rasterized=True)
    completeness.set(xscale="log", xlabel="S/N", ylabel="Thin sources found (%)", ylim=(0, 103))
    completeness.legend(frameon=False)
    errors.axhline(1, color=DIRTY, lw=0.8)
    errors.set(xscale="log", xlabel="S/N", ylabel="RM scatter / quoted error", ylim=0)
    widths.axline((0, 0), slope=1, color=DIRTY, lw=0.8)
    top = float(np.max(table["true_fwhm"]))
    widths.set(
        xlabel=f"True FWHM ({DEPTH_LABEL}), S/N over 20",
        ylabel=f"Measured FWHM ({DEPTH_LABEL})",
        xlim=(0, 1.05 * top),
        ylim=(0, 2.5 * top),
    )
    gallery.save("injection", figure, "Recovery of injected sources.")


def draw_extended_injection(gallery: Gallery, curves: dict) -> None:
    figure = new_figure(12, 3.8)
    completeness, errors, intensity = figure.subplots(1, 3)
    for method, colour in zip(curves["right"], (RMCLEAN, UNET), strict=True):
        completeness.plot(curves["snr"], curves["right"][method], "o-", color=colour, label=method)
        errors.plot(curves["snr"], curves["coverage"][method], "o-", color=colour)
    intensity.plot(curves["snr"], curves["pooled"]["Measured / true intensity"], "o-", color=UNET)
    completeness.set(xlabel="S/N in one beam", ylabel="Pixels with a right RM (%)", ylim=(0, 103))
    completeness.legend(frameon=False)
    errors.axhline(68.3, color=DIRTY, lw=0.8)
    errors.set(xlabel="S/N in one beam", ylabel="RMs within 1 sigma (%)", ylim=(0, 103))
    intensity.axhline(1, color=DIRTY, lw=0.8)
    intensity.set(xlabel="S/N in one beam", ylabel="Measured / true intensity", ylim=(0.5, 1.5))
    gallery.save("extended_injection", figure, "Recovery of injected extended emission.")
