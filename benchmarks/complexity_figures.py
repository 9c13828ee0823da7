"""Figs. 5 and 6 of Brown et al. (2019), a row for each classifier."""

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure


def draw_paper_figures(results, folder):
    figure = Figure((12, 3.2 * len(results)), layout="constrained")
    for (histogram, by_flux, by_distance), (name, found) in zip(
        figure.subplots(len(results), 3, squeeze=False), results.items(), strict=True
    ):
        score, double = found["score"], found["second"] > 0
        for chosen, label in ((~double, "simple"), (double, "complex")):
            histogram.hist(score[chosen], np.linspace(0, 1, 41), histtype="step", log=True, label=label)
        histogram.set(title=name, xlabel="Probability of being complex", ylabel="Sources")
        histogram.legend(frameon=False, loc="upper center")
        for axes, key, label in (
            (by_flux, "second", "Second amplitude"),
            (by_distance, "separation", r"Separation (rad m$^{-2}$)"),
        ):
            mesh = axes.hist2d(found[key][double], score[double], 40, norm=LogNorm())[3]
            axes.set(xlabel=label, ylabel="Probability, complex sources")
            figure.colorbar(mesh, label="Sources")
    figure.savefig(folder / "complexity.png", dpi=90)
