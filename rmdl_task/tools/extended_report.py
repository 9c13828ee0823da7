"""The figures of merit of an injection of extended emission."""

import numpy as np
from astropy.table import Table

from ..faraday.simulate.extended import Emission
from ..imaging.blocks import Block
from .injection_report import markdown_table

SNRS = (1.5, 2.0, 3.0, 4.0, 6.0)  # in one beam
METHODS = {"Each pixel": "unet", "Pooled": "pool"}
_CLEAR_BEAMS = 1.5  # from a patch's edge, where its beam-smoothed emission is under 0.1%


def score_patch(
    truth: Emission,
    before: dict[str, np.ndarray],
    after: dict[str, np.ndarray],
    place: tuple[Block, Block],
    beam_pixels: tuple[float, float],
    resolution_radm2: float,
) -> dict[str, float]:
    """Counts the pixels of one injected patch that have a right RM, and those around it that have any.

    `before` and `after` are the maps (y, x) without and with the patch. `place` is the stretch of empty sky, and
    the patch within it.
    """
    (site, patch), shape = place, truth.pol_int.shape
    core = patch.padded(-np.round(beam_pixels), shape)[0]
    around = np.zeros(shape, bool)
    around[site] = np.isfinite(after["snr"][site])
    around[patch.padded(np.multiply(_CLEAR_BEAMS, beam_pixels), shape)[0]] = False
    found = {"true_rm": truth.rm_radm2[core].mean(), "n_pixels": np.isfinite(after["snr"][core]).sum()}
    found |= {"n_around": around.sum(), "n_site": np.isfinite(before["snr"][site]).sum()}
    for stage in METHODS.values():
        miss = np.abs(after[f"{stage}_rm"][core] - truth.rm_radm2[core])
        counted = {
            "given": np.isfinite(miss),
            "right": miss < resolution_radm2 / 2,
            "within_err": miss < after[f"{stage}_rm_err"][core],
            "around": np.isfinite(after[f"{stage}_rm"][around]),
            "false": np.isfinite(before[f"{stage}_rm"][site]),
        }
        found |= {f"{stage}_{name}": hits.sum() for name, hits in counted.items()}
    given = np.isfinite(after["pool_rm"][core])
    for name, values in (
        ("pol_int_ratio", after["pool_pol_int"][core] / truth.pol_int[core].clip(1e-30)),
        ("scale", after["pool_scale"][core]),
    ):
        found[f"pool_{name}"] = values[given].mean() if given.any() else np.nan
    return found


def extended_report(table: Table, patch_beams: int, rm_rms_radm2: float) -> tuple[str, dict]:
    """Scores an injection of extended emission, from a table with a row of `score_patch` for each patch.

    Returns:
        The report as Markdown; and its rows (S/N) by measure and method, with the S/Ns under "snr".
    """
    groups, labels = [np.asarray(table["true_snr"] == snr) for snr in SNRS], [f"{snr:g}" for snr in SNRS]

    def ratio(part: np.ndarray, whole: np.ndarray, factor: float = 100) -> list[float]:
        return [factor * np.nansum(part[rows]) / whole[rows].sum() if whole[rows].any() else np.nan for rows in groups]

    def percent(part: str, whole: str) -> dict[str, list[float]]:
        return {
            method: ratio(table[f"{stage}_{part}"], table[whole.format(stage)]) for method, stage in METHODS.items()
        }

    curves = {"right": percent("right", "n_pixels"), "coverage": percent("within_err", "{}_given")}
    wrong = {method: [100 - value for value in row] for method, row in percent("right", "{}_given").items()}
    given = table["pool_given"]
    curves["pooled"] = {
        words: ratio(table[name] * given, given, 1)
        for words, name in (("Measured / true intensity", "pool_pol_int_ratio"), ("Resolution, beams", "pool_scale"))
    }
    false = " and ".join(
        f"{100 * table[f'{stage}_false'].sum() / table['n_site'].sum():.2g}%" for stage in METHODS.values()
    )
    sections = {
        "Completeness\n\n% of pixels with an RM within half a resolution of their own.": curves["right"],
        "Wrong RMs\n\n% of the RMs given that are further off.": wrong,
        "RM errors\n\n% of the RMs given that are within 1 sigma (ideal 68).": curves["coverage"],
        "Pooled intensity and resolution\n\nMeans over the pixels that have an RM.": curves["pooled"],
        f"Spreading\n\n% of the empty pixels from {_CLEAR_BEAMS:g} beams outside a patch that have an RM. With nothing "
        f"added, {false} of the same sky had one.": percent("around", "n_around"),
    }
    head = (
        f"# Injection test of extended emission\n\n{len(table)} patches of {patch_beams} x {patch_beams} beams were "
        f"added to empty sky, behind a Kolmogorov screen with an rms of {rm_rms_radm2:.3g} rad/m2.\n"
    )
    tables = (f"## {words}\n\n{markdown_table('S/N a beam', labels, rows)}" for words, rows in sections.items())
    return "\n".join([head, *tables]), {**curves, "snr": SNRS}
