"""Text files with a row for each channel: spectra, and lists of frequencies or noise."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..faraday.band import MAX_CHANNELS, MIN_CHANNELS
from ..imaging.noise.single_spectrum import MIN_CHANNELS_FOR_NOISE, noise_from_scatter
from .frequencies import check_frequencies
from .table_file import read_table
from .text_table import Rows, number_in
from .titles import is_fraction, quantity_of, split_unit
from .units import convert_unit
from .untitled import ORDERS, doubt_on_order

log = logging.getLogger(__name__)
_HOW_TO_TITLE = "Put a line of titles above the rows, such as # freq(Hz) I(Jy) dI Q dQ U dU, or give them in columns."
_HOW_TO_CHOOSE = "Rename the columns, or say which is which, as in columns = [freq=1, Q=my_q, U=my_u]."
_FLAGS = ("flag", "good", "unclear flag")
_TRUTH = dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(("false", "f", "no", "n"), 0.0)
_JANSKY = ("Jy", "Jy/beam", "Jy/pixel")
# A unit after a number belongs to that number, as in "rms 20 uJy".
_FLUX_UNIT_IN_A_REMARK = re.compile(
    r"(?i)(\d[\s(\[]*|\b(?:in|units?)\b[\s:=(\[]*(?:of |are )?)?"
    r"((?:milli|micro|mu|[mun\u00b5\u03bc])?-?j(?:y|ansky)s?)(?![a-z])"
)


@cache
def remark(message: str) -> None:
    """Logs what may hold for thousands of files only once, until `remark.cache_clear()`."""
    log.info(message)


def read_channel_rows(path: Path, columns: Sequence[str] = ()) -> Rows:
    """Reads a table with a row for each channel, less the empty columns that separators at the ends of lines make."""
    parts = read_table(path, quantity_of, 4 * MAX_CHANNELS, columns)  # with room for comments
    if len((rows := next(parts)).places) > MAX_CHANNELS or next(parts, None):
        raise InputError(f"{path} has more rows than the limit of {MAX_CHANNELS} channels. Is it the right file?")
    width = len(rows.titles)
    while width > 1 and not (rows.titles[width - 1] or any(rows.columns[width - 1])):
        width -= 1
    keep = len(rows.titles) in ORDERS and width not in ORDERS  # then its last errors are blank
    return rows if keep else replace(rows, titles=rows.titles[:width], columns=rows.columns[:width])


def read_list(path: Path, key: str, unit: str | None = None) -> np.ndarray:
    """Reads one column or one row of numbers, with NaN for blanks. `key` names the file in messages.

    If a title above them states a unit that converts to `unit`, they are converted.
    """
    rows = read_channel_rows(path)
    if min(width := len(rows.titles), len(rows.places)) != 1 or width > MAX_CHANNELS:
        raise InputError(f"{key} = {path} has {width} columns. Give one number a line, with a decimal point.")
    written = split_unit((rows.titles[0] or "".join(rows.remarks[-1:])).strip(' ,;"'))[1]
    converted = convert_unit(written, (unit,)) if unit and written else None
    return np.concatenate([rows.numbers(at) for at in range(width)]) * (converted[1] if converted else 1)


def places_by_title(rows: Rows) -> dict[str, int]:
    """Finds the column of each quantity but the flags. A plain 'error' after each value is that value's error."""
    names = list(map(quantity_of, rows.titles))
    if names.count("error") > 1:
        pairs = zip(["", *names], names, strict=False)
        names = [f"d{before}" if name == "error" and before in tuple("iquv") else name for before, name in pairs]
    places = {name: at for at, name in enumerate(names) if name not in ("", "polar", *_FLAGS)}
    if twice := [
        title for title, name in zip(rows.titles, names, strict=True) if name in places and names.count(name) > 1
    ]:
        raise InputError(f"{rows.path} has the columns {' and '.join(twice)}, which mean the same. {_HOW_TO_CHOOSE}")
    return places


def _places(rows: Rows) -> dict[str, int]:
    """Finds the column of each quantity: by the titles, or else in one of the usual orders."""
    if any(rows.titles):
        if {"freq", "q", "u"} <= set(places := places_by_title(rows)):
            return {name: at for name, at in places.items() if name not in ("real", "imaginary")}
        raise InputError(f"{rows.path} has {rows.listing()}, but freq, Q and U must be among them. {_HOW_TO_CHOOSE}")
    if len(rows.titles) not in ORDERS:
        raise InputError(f"{rows.path} has {rows.listing()}, which is no order of RM-Tools. {_HOW_TO_TITLE}")
    if remarks := [line for line in rows.remarks if re.search(r"^(?!.*\bQ\b.*\bU\b).*\bU\b.*\bQ\b", line[:1000])]:
        raise InputError(f"{rows.path} has no titles, and names U before Q in {remarks[0][:200]!r}. {_HOW_TO_TITLE}")
    return {name: at for at, name in enumerate(ORDERS[len(rows.titles)])}


def _check_not_fractions(rows: Rows, places: dict[str, int]) -> None:
    """Refuses fractions beside Stokes I, which would be divided by it a second time."""
    # A small q without a unit is a fraction, unless I is written alike.
    if "i" not in places:
        return
    total, total_unit = split_unit(rows.titles[places["i"]])
    for title in (rows.titles[places[name]] for name in ("q", "u", "dq", "du") if name in places):
        bare, unit = split_unit(title)
        small = quantity_of(title) in ("q", "u") and not unit and not re.search("[QU]", bare)
        if is_fraction(title) or (small and ("I" in total or total_unit)):
            raise InputError(
                f"{rows.path} has Stokes I beside {title}, which reads as a fraction of it. Give Q and U as fluxes, "
                "or leave I out. If they are fluxes, title them Q and U, or set columns = [Q=q, U=u]."
            )


def _flagged(rows: Rows) -> np.ndarray:
    """A mask (row) of the channels that any column of flags marks as bad."""
    bad = np.zeros(len(rows.places), bool)
    for title, cells in zip(rows.titles, rows.columns, strict=True):
        if (kind := quantity_of(title)) in _FLAGS:
            values = np.array([_TRUTH.get(cell.lower(), number_in(cell)) for cell in map(str, cells)], object)
            is_other = None in values or (kind == "flag" and (values.astype(float) % 1 > 0).any())
            if is_other or (kind == "unclear flag" and len(set(map(str, cells))) > 1):
                raise InputError(
                    f"{rows.path} has a column {title} that may flag channels, but does not say which. Give it as 0 "
                    f"and 1, and set columns = [flag={title}] if 1 is bad, [good={title}] if 0 is, or [skip={title}]."
                )
            if kind != "unclear flag":
                bad |= (np.nan_to_num(values.astype(float)) != 0) == (kind == "flag")
                remark(f"Channels are flagged where the column {title} is {'not ' * (kind == 'flag')}0 or false.")
    return bad


def unit_factor(rows: Rows, at: int, targets: tuple[str, ...]) -> float | None:
    """Returns the factor from the unit in a column's title to the first of `targets`; None if it states none."""
    if not (unit := split_unit(rows.titles[at])[1]):
        return None
    # Capitals hide the difference between milli and mega, so MJy is more likely a slip than meant.
    if (converted := convert_unit(unit, targets)) is None or (targets == _JANSKY and converted[1] > 1e3):
        raise InputError(
            f"{rows.path}: the column {rows.titles[at]} is in {unit!r}. Give it in {targets[0]} or a multiple of that, "
            "such as freq(MHz) or Q(mJy)."
        )
    return converted[1]


def _flux_factor_in_remarks(rows: Rows) -> float:
    """The factor to Jy that the remarks give, for fluxes whose titles state no unit."""
    mentions = [match for line in rows.remarks for match in _FLUX_UNIT_IN_A_REMARK.finditer(line[:10_000])]
    mentions = [match for match in mentions if not (match[1] or " ")[0].isdigit()]
    factors = {(convert_unit(match[2].lower(), _JANSKY) or ("", 1.0))[1] for match in mentions}
    if factors - {1.0} and (len(factors) > 1 or not any(match[1] for match in mentions)):
        raise InputError(
            f"{rows.path} mentions {', '.join(sorted({match[2] for match in mentions}))} above its rows, "
            f"but no title says which columns are in that unit. {_HOW_TO_TITLE}"
        )
    return factors.pop() if factors else 1.0


def _factors(rows: Rows, places: dict[str, int]) -> dict[str, float]:
    """The factors to Hz and Jy. A column without a unit has that of its value, or of all other fluxes."""
    by_title = {
        name: unit_factor(rows, at, ("Hz",) if name in ("freq", "width") else _JANSKY) for name, at in places.items()
    }
    stated = {name: factor for name, factor in by_title.items() if factor}
    factors = {"freq": stated.get("freq", 1.0), "width": stated.get("width", stated.get("freq", 1.0))}
    shared = {factor for name, factor in stated.items() if name not in factors} or {_flux_factor_in_remarks(rows)}
    for name in [name for name in places if name not in factors]:
        column_factor = stated.get(name, stated.get("q" if name == "error" else name.removeprefix("d")))
        if column_factor is None and len(shared) > 1:
            raise InputError(
                f"{rows.path} has fluxes in several units, and {rows.titles[places[name]]} states none. Add its unit."
            )
        factors[name] = column_factor or next(iter(shared))
    return factors


def _measured_errors(path: Path, column: dict[str, np.ndarray]) -> np.ndarray:
    polarisation, errors = column["q"] + 1j * column["u"], np.full(len(column["q"]), np.nan)
    valid = np.isfinite(polarisation) & (polarisation != 0)
    if valid.sum() < MIN_CHANNELS:
        return errors
    if valid.sum() < MIN_CHANNELS_FOR_NOISE:
        raise InputError(f"{path} has no errors, and too few channels to measure its noise. Add the columns dQ and dU.")
    check_frequencies(column["freq"], str(path))
    v = column["v"][valid] if "v" in column else None
    if v is not None and not (np.isfinite(v).all() and np.median(np.abs(np.diff(v))) > 0):
        v = None
    source = (
        "Q and U, once their Faraday rotation is fitted" if v is None else "Stokes V, or of Q and U if that is more"
    )
    remark(f"Where a spectrum has no errors, its noise is the scatter of {source}.")
    errors[valid] = noise_from_scatter(column["freq"][valid], polarisation[valid], v)
    return errors


def _with_errors(path: Path, column: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Keeps the columns that are analysed, and fills in their errors. All blank or zero counts as missing."""
    given = {name: column[name] for name in ("dq", "du", "error", "dv") if name in column and (column[name] > 0).any()}
    if list(given) == ["dv"]:
        remark("Where a spectrum has no errors on Q and U, those of Stokes V are used.")
    shared = next(iter(given.values())) if given else _measured_errors(path, column)
    kept: dict[str, np.ndarray] = {name: column[name] for name in ("freq", "width", "i", "q", "u") if name in column}
    kept |= {name: given.get(name, shared) for name in ("dq", "du")}
    if "i" in column:
        kept["di"] = column["di"] if "di" in column else (kept["dq"] + kept["du"]) / 2
    if "width" in kept and not (kept["width"] > 0).all():
        known = kept["width"] > 0
        if (np.isfinite(kept["q"] + kept["u"]) & ~known).any() and known.any():
            raise InputError(f"{path} has a channel whose width is blank or not positive. Give each its width.")
        if known.any():
            kept["width"] = np.where(known, kept["width"], np.median(kept["width"][known]))
        else:
            del kept["width"]
    return kept


def read_columns(path: Path, columns: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Reads a text spectrum, by its titles or else in one of the usual orders. `columns` is that key.

    Returns arrays (row,) in the file's order, with NaN for blanks: freq and perhaps width in Hz; q, u, dq, du and
    perhaps i with di in Jy. Errors that the file lacks are measured on it.
    """
    rows = read_channel_rows(path, columns)
    _check_not_fractions(rows, places := _places(rows))
    factors = _factors(rows, places)
    column = {name: rows.numbers(at) * factors[name] for name, at in places.items()}
    column["q"][_flagged(rows)] = np.nan
    with np.errstate(all="ignore"):
        if not any(rows.titles) and (doubt := doubt_on_order(column)):
            raise InputError(f"{path} is not in the order {' '.join(places)}: {doubt}. {_HOW_TO_TITLE}")
        if "width" in column and np.nanmax(column["width"] / column["freq"], initial=0) >= 1:
            raise InputError(
                f"{path} has channels that are wider than their frequency. Give the unit of each in its title."
            )
        return _with_errors(path, column)
