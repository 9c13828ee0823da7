"""The usual orders of a spectrum's columns, and whether a file's values can be in them."""

import numpy as np

from ..faraday.noise.median import median_variance
from .quick_median import quick_median

# RM-Tools' two; the same with channel widths, as its rmtools_bwdepol takes them; and with Stokes V.
ORDERS = {
    5: ("freq", "q", "u", "dq", "du"),
    6: ("freq", "width", "q", "u", "dq", "du"),
    7: ("freq", "i", "q", "u", "di", "dq", "du"),
    8: ("freq", "width", "i", "q", "u", "di", "dq", "du"),
    9: ("freq", "i", "q", "u", "v", "di", "dq", "du", "dv"),
}
# Q and U come from the same visibilities. Even on 3C286 at S/N 28,000, MeerKAT's two errors are within a factor of 1.5.
_ALIKE = 3.0
_SIGNIFICANT = 5.0  # sigma
_MIN_ROWS_FOR_SCATTER = 8


def _mismatch(first: np.ndarray, second: np.ndarray) -> float:
    """The median of |ln| of the ratio of two columns."""
    return quick_median(np.abs(np.log(first / second)))


def _scatter(*columns: np.ndarray) -> float:
    """The rms from one row to the next. A second difference has 6 times the variance of the noise."""
    return float(median_variance(np.diff(columns, 2).ravel() ** 2, dof=1) / 6) ** 0.5


def _doubt_on_widths(column: dict[str, np.ndarray]) -> str | None:
    freq, second = list(column.values())[:2]
    steps, second = np.diff(np.sort(freq)), second[np.isfinite(second)]
    if not len(second) or not (steps := steps[steps > 0]).size:
        return None
    share = quick_median(second) / quick_median(steps)
    if "width" in column:
        return None if 0.01 < share < 3 else "the second column is not the channels' widths"
    return "the second column looks like the channels' widths" if abs(share - 1) < 0.01 else None


def _doubt_on_errors(q: np.ndarray, u: np.ndarray, dq: np.ndarray, du: np.ndarray) -> str | None:
    mismatch = _mismatch(dq, du)
    if mismatch > np.log(_ALIKE):
        return f"dQ and dU would differ by a factor of {np.exp(mismatch):.2g}"
    for name, values in (("Q", q), ("U", u)):
        if (values > 0).all() and _mismatch(values, du) < min(mismatch, 0.2):
            return f"{name} looks like an error"
    if len(q) >= _MIN_ROWS_FOR_SCATTER:
        scatter, error_scatter = _scatter(q, u), _scatter(dq, du)
        if min(q.min(), u.min()) > 0 and error_scatter > max(
            1.5 * scatter, 0.4 * quick_median(q), 0.4 * quick_median(u)
        ):
            return "Q and U look like the errors of the columns after them"
        if 0.5 * scatter < error_scatter < 2 * scatter and quick_median(du) > 3 * scatter:
            return "dQ and dU look like a signal, as noisy as Q and U and far above that noise"
        if 0.5 * scatter < _scatter(dq) < 2 * scatter and _scatter(du) < _scatter(dq) / 4:
            return "dQ looks like a signal, as noisy as Q and U, while dU is smooth"
    return None


def _doubt_on_total(i: np.ndarray, q: np.ndarray, u: np.ndarray, di: np.ndarray) -> str | None:
    limit = _SIGNIFICANT * di
    has_both_signs = min((i > limit).mean(), (i < -limit).mean()) > 0.1
    if has_both_signs and quick_median(np.abs(i)) < 3 * quick_median(np.hypot(q, u)):
        return "I would swing from positive to negative, as Q and U do"
    if np.ptp(i) > 0 and (u > np.hypot(i, q) + limit).mean() > 0.9:
        return "U looks like the total intensity"
    return None


def doubt_on_order(column: dict[str, np.ndarray]) -> str | None:
    """Says why these columns, named by one of `ORDERS`, cannot be what their names say; None if they can."""
    if doubt := _doubt_on_widths(column):
        return doubt
    valid = np.isfinite(column["q"] + column["u"])
    for name in ("di", "dq", "du", "dv"):
        # One negative value, however often it appears, is a mark for flagged channels.
        if name in column and (negative := column[name][valid & (column[name] < 0)]).size and np.ptp(negative) > 0:
            return f"d{name[1].upper()} would be negative"
    has_dq, has_du = (valid & (column[name] > 0) for name in ("dq", "du"))
    if has_dq.any() != has_du.any():
        return "only one of Q and U would have errors"
    if not (valid := has_dq & has_du & np.isfinite(column["dq"] + column["du"])).any():
        return None
    q, u, dq, du = (column[name][valid] for name in ("q", "u", "dq", "du"))
    if doubt := _doubt_on_errors(q, u, dq, du):
        return doubt
    return _doubt_on_total(column["i"][valid], q, u, np.fmax(column["di"][valid], du)) if "i" in column else None
