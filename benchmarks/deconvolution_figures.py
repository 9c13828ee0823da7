"""Figs. 5 to 8 of Gustafsson et al. (2024), with a column for each method."""

from itertools import pairwise

import numpy as np
import torch
from matplotlib.figure import Figure

from rmdl_task.faraday.band import FWHM_PER_SIGMA, depth_axis_radm2
from rmdl_task.faraday.operator import FaradayOperator
from rmdl_task.networks.unet.cubes import restored_size

DEPTH = r"(rad m$^{-2}$)"
DEPTHS = depth_axis_radm2(256, 1)


def true_spectrum(case, row):
    """With the phases and intensities of the reference wavelength, like the methods' spectra."""
    sources, lambda0_sq = case.sources, case.band.lambda0_sq_m2
    rm, sigma, flux, angle = (
        field[:, row, None].numpy()
        for field in (sources.rm_radm2, sources.dispersion_radm2, sources.flux, sources.angle_rad)
    )
    profile = np.exp(-0.5 * ((DEPTHS - rm) / sigma) ** 2)
    return (
        flux
        * np.exp(2j * (angle + rm * lambda0_sq) - 2 * (sigma * lambda0_sq) ** 2)
        * profile
        / profile.sum(1, keepdims=True)
    ).sum(0)


def draw_example(results, case, name, path):
    row, band = int(case.snr[:8].argmax()), case.band
    operator, truth = FaradayOperator(band, DEPTHS, torch.device("cpu"), band.lambda0_sq_m2), true_spectrum(case, row)
    figure = Figure((12, 2.3 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), 3, squeeze=False, sharex="col")
    for (model, channels, restored), (label, found) in zip(panels, results.items(), strict=True):
        spectra = torch.tensor(np.stack([truth, found[f"{name}/spectrum"][row]]), dtype=torch.complex64)
        smooth = restored_size(spectra, 1, torch.full((2,), band.resolution_radm2))
        for axes, curves in ((model, spectra.abs()), (restored, smooth)):
            axes.fill_between(DEPTHS, curves[0], color="#cccccc", label="truth")
            axes.plot(DEPTHS, curves[1], color="#0072b2", lw=1, label=label)
        fitted = (
            torch.tensor(found[f"{name}/channels"][row])
            if f"{name}/channels" in found
            else operator.forward(spectra)[1]
        )
        for part, colour in ((torch.real, "#009e73"), (torch.imag, "#cc79a7")):
            channels.plot(band.lambda_sq_m2, part(case.data[:, row]), "o", ms=4, color=colour)
            channels.plot(band.lambda_sq_m2, part(fitted), color=colour, lw=1)
        model.legend(frameon=False)
        model.set_ylabel("|F| / noise")
    rm = case.sources.rm_radm2[:, row]
    panels[-1, 0].set(xlabel=f"Faraday depth {DEPTH}", xlim=(rm.min() - 40, rm.max() + 40))
    panels[-1, 1].set_xlabel(r"$\lambda^2$ (m$^2$)")
    panels[-1, 2].set_xlabel(f"Faraday depth {DEPTH}")
    for axes, title in zip(
        panels[0], ("Model", "Q and U, with the model", "At the resolution of the RMSF"), strict=True
    ):
        axes.set_title(title)
    figure.savefig(path, dpi=80)


def draw_recovery(results, true, key, label, path):
    results = {name: found[key] for name, found in results.items() if key in found}
    figure, edges = Figure((3.2 * len(results), 3.4), layout="constrained"), np.linspace(true.min(), true.max(), 21)
    for axes, (name, values) in zip(
        figure.subplots(1, len(results), sharey=True, squeeze=False)[0], results.items(), strict=True
    ):
        low, middle, high = np.transpose(
            [np.nanpercentile(values[(true >= a) & (true < b)], [25, 50, 75]) for a, b in pairwise(edges)]
        )
        axes.plot(true, values, ".", ms=1, color="black", alpha=0.25)
        axes.errorbar(
            (edges[1:] + edges[:-1]) / 2, middle, [middle - low, high - middle], fmt="o", ms=3, color="#d55e00"
        )
        axes.axline((0, 0), slope=1, color="#0072b2", ls="--", lw=1)
        axes.set(
            title=name,
            xlabel=f"True {label} {DEPTH}",
            ylim=(edges[0] - 0.05 * np.ptp(edges), edges[-1] + 0.2 * np.ptp(edges)),
        )
    figure.axes[0].set_ylabel(f"Measured {label} {DEPTH}")
    figure.savefig(path, dpi=80)


def draw(results, sets, folder):
    shown = {name: results[name] for name in ("rmclean", "fast", "paper") if name in results}
    draw_example(shown, sets["single"], "single", folder / "deconvolution_single.png")
    draw_example(shown, sets["triples 30-60"], "triples 30-60", folder / "deconvolution_triple.png")
    fwhm = FWHM_PER_SIGMA * sets["width"].sources.dispersion_radm2[0].numpy()
    draw_recovery(shown, fwhm, "width/fwhm", "FWHM", folder / "deconvolution_width.png")
    shown |= {name: found for name, found in results.items() if name == "paper_512"}
    draw_recovery(
        shown, sets["high_rm"].sources.rm_radm2[0].numpy(), "high_rm/rm", "RM", folder / "deconvolution_high_rm.png"
    )
