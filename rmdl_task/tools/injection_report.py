"""The figures of merit of an injection test."""

from itertools import pairwise

import numpy as np
from astropy.table import Table

from ..networks.cnn.fast import CLASSES

SNR_EDGES = (3, 4, 5, 6, 8, 12, 25, 60, 150)
METHODS = {
    "U-Net": ("unet_rm", "unet_rm_err", "unet_fwhm"),
    "RMCLEAN": ("phiPeakPIfit_rm2", "dPhiPeakPIfit_rm2", "rmclean_fwhm"),
}
_CLEAN_FALSE_POSITIVES = 0.03


def _percent(hits: np.ndarray) -> float:
    return 100 * float(hits.mean()) if len(hits) else np.nan


def _median(values: np.ndarray) -> float:
    return float(np.nanmedian(values)) if np.isfinite(values).any() else np.nan


def _cell(value: float) -> str:
    return "" if np.isnan(value) else f"{value:.3g}" if value < 1000 else f"{value:.0f}"


def markdown_table(title: str, columns: list[str], rows: dict[str, list[float]]) -> str:
    lines = [f"| {name} | {' | '.join(map(_cell, values))} |" for name, values in rows.items()]
    return "\n".join([f"| {title} | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|", *lines, ""])


def injection_report(table: Table, resolution_radm2: float, empty_count: int, false_count: int) -> tuple[str, dict]:
    """Scores an injection test, from the rows of injection.fits and how many of the empty pixels were detected.

    Returns:
        The report as Markdown; and its rows (S/N bin) by measure and method, with the S/N of each bin under "snr".
    """
    column = {name: np.asarray(table[name]) for name in table.colnames}
    kind, snr = column["true_class"], column["true_snr"]
    bins = [(snr >= low) & (snr < high) for low, high in pairwise(SNR_EDGES)]
    curves: dict = {"completeness": {}, "error": {}, "coverage": {}, "width": {}}
    for method, (rm, error, fwhm) in METHODS.items():
        miss = np.abs(column[rm] - column["true_rm"])
        found = miss < resolution_radm2 / 2
        thin = [inside & (kind == 1) for inside in bins]
        curves["completeness"][method] = [_percent(found[chosen]) for chosen in thin]
        curves["error"][method] = [_median((miss / column[error])[chosen & found]) / 0.6745 for chosen in thin]
        curves["coverage"][method] = [_percent((miss < column[error])[chosen & found]) for chosen in thin]
        thick = [inside & (kind == 3) & found for inside in bins]
        curves["width"][method] = [_median(column[fwhm][chosen] / column["true_fwhm"][chosen]) for chosen in thick]

    detected, labels = np.isfinite(column["cnn_class"]), [f"{low}-{high}" for low, high in pairwise(SNR_EDGES)]
    cut_radm2 = np.quantile(
        np.nan_to_num(np.r_[0, column["rmclean_fwhm"][detected & (kind == 1)]]), 1 - _CLEAN_FALSE_POSITIVES
    )
    wide = column["rmclean_fwhm"] > cut_radm2
    called = [*(column["cnn_class"] == code for code in CLASSES), column["unet_n_components"] > 1, wide]
    confusion = {
        name: [
            float((detected & (kind == code)).sum()),
            *(_percent(hits[detected & (kind == code)]) for hits in called),
        ]
        for code, name in CLASSES.items()
    }
    sections = [
        f"# Injection test\n\n{len(table)} sources were added to empty pixels: "
        "half thin, a quarter pairs, a quarter thick.\n",
        f"## False detections\n\n{false_count} of {empty_count} empty pixels "
        f"({100 * false_count / empty_count:.3g}%) pass the threshold "
        "with nothing added. Both methods share this detection; the default threshold aims at 0.01%.\n",
        "## Completeness\n\n% of thin sources detected with an RM within half a resolution.\n",
        markdown_table("S/N", labels, curves["completeness"]),
        "## RM errors\n\nScatter of thin sources over their quoted error (ideal 1), and % within 1 sigma (ideal 68).\n",
        markdown_table(
            "S/N",
            labels,
            {
                f"{method}, {words}": curves[key][method]
                for key, words in (("error", "ratio"), ("coverage", "%"))
                for method in METHODS
            },
        ),
        "## Width\n\nMedian measured over true FWHM of thick sources. "
        "RMCLEAN's is from the second moment of its components.\n",
        markdown_table("S/N", labels, curves["width"]),
        f"## Confusion matrix\n\n% of detected sources. RMCLEAN calls one complex if that FWHM is over "
        f"{cut_radm2:.3g} rad/m2, which {_CLEAN_FALSE_POSITIVES:.0%} of the thin ones exceed.\n",
        markdown_table(
            "Truth",
            ["Detected", *(f"CNN: {name}" for name in CLASSES.values()), "U-Net: several", "RMCLEAN: complex"],
            confusion,
        ),
    ]
    return "\n".join(sections), {**curves, "snr": [(low * high) ** 0.5 for low, high in pairwise(SNR_EDGES)]}
