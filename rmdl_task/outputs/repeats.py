"""The columns `group` and `primary` of a table's sources, and what the summary says of their repeats."""

import numpy as np

from ..faraday.flags import Flag
from ..imaging.repeats import Agreement, group_repeats
from ..inputs.tables import TableSource
from .summary import Summary

_LEAST_REPEATS = 5  # with RMs, whose scatter is then known to a half
_WORST_SCATTER, _SIGNIFICANT = 1.3, 3.0  # errors that are a third too small, and by 3 sigma, are warned of


def repeat_columns(source: TableSource) -> dict[str, np.ndarray]:
    """The best row is the one with the least noise and leakage, of those that are not at an edge or blended.

    The choice never looks at Q and U themselves, which would bias them.
    """
    entries, blank = source.spectra.entries, np.full(source.count, np.nan)
    beam_deg, leakage, flags = (
        source.details.get(name, blank) for name in ("beam_min", "leakage_err", "extraction_flags")
    )
    leakage = np.where(np.isnan(leakage), source.details.get("leakage", blank), leakage)
    noise = entries["noise"] * np.hypot(1, np.nan_to_num(leakage) * entries["snr_i"])
    doubtful = np.nan_to_num(flags).astype(int) & (Flag.EDGE | Flag.BLENDED) > 0
    group, primary = group_repeats(source.position_deg, beam_deg, np.lexsort((noise, doubtful, ~source.spectra.usable)))
    return {"group": group, "primary": primary}


def add_repeats(summary: Summary, table: np.ndarray) -> Agreement | None:
    """Adds how well the repeats in these columns of spectra.fits agree, if there are any with RMs."""
    names = table.dtype.names or ()
    if "primary" not in names or table["primary"].all():
        return None
    summary.facts["Repeats"] = f"{len(table)} rows are {table['primary'].sum()} sources; primary marks the best of each"
    rm, error = ("unet_rm", "unet_rm_err") if "unet_rm" in names else ("phiPeakPIfit_rm2", "dPhiPeakPIfit_rm2")
    agreement = Agreement.of(table["group"], table["primary"], table[rm], table[error]) if rm in names else None
    if agreement is None or len(agreement) < _LEAST_REPEATS:
        return None
    scatter, uncertainty = agreement.scatter
    summary.facts["Repeats"] += (
        f". {len(agreement)} repeated RMs differ by {scatter:.2f} +- {scatter * uncertainty:.2f} times their errors, "
        f"and {100 * agreement.outlying_share:.0f}% by over 3 sigma"
    )
    if scatter > max(_WORST_SCATTER, 1 + _SIGNIFICANT * uncertainty):
        summary.problems.append(
            f"Repeated RMs differ by {scatter:.2g} times their errors, so those are too small or the sources vary. "
            "Check the ionosphere and the leakage of each tile."
        )
    return agreement
