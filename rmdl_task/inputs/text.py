"""Text files with a row for each channel: spectra, and lists of frequencies or noise."""

import logging
import re
from functools import cache
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..faraday.band import MAX_CHANNELS, MIN_CHANNELS
from ..imaging.noise.single_spectrum import MIN_CHANNELS_FOR_NOISE, noise_from_scatter
from .frequencies import check_frequencies
from .text_table import NumberTable, read_numbers
from .titles import Title, find_titles, split_unit
from .units import convert_unit
from .untitled import ORDERS, doubt_on_order

log = logging.getLogger(__name__)
_HOW_TO_TITLE = "Put a line of titles above the rows, in their order, such as: # freq(Hz) I(Jy) dI Q dQ U dU"
_JANSKY = ("Jy", "Jy/beam", "Jy/pixel")
_FRACTION = re.compile(r"(?i)(/|over)[\s_]*(stokes)?[\s_]*i(?![a-z])|frac|norm")
# A unit after a number belongs to that number, as in "rms 20 uJy".
_FLUX_UNIT_IN_A_REMARK = re.compile(
    r"(?i)(\d[\s(\[]*|\b(?:in|units?)\b[\s:=(\[]*(?:of |are )?)?"
    r"((?:milli|micro|mu|[mun\u00b5\u03bc])?-?j(?:y|ansky)s?)(?![a-z])"
)


@cache
def remark(message: str) -> None:
    """Logs what may hold for thousands of files only once, until `remark.cache_clear()`."""
    log.info(message)


def _filled_width(table: NumberTable) -> int:
    """Without the empty columns that separators at the ends of lines make."""
    width = table.width
    while width > 1 and not any(row[width - 1] for row in table.rows):
        width -= 1
    return width


def read_list(path: Path, key: str, unit: str | None = None) -> np.ndarray:
    """One column or one row of numbers, with NaN for blanks. `key` names the file in messages.

    If a title above them states a unit that converts to `unit`, they are converted.
    """
    table = read_numbers(path)
    width = _filled_width(table)
    if min(width, len(table.rows)) != 1 or width > MAX_CHANNELS:
        raise InputError(f"{key} = {path} has {width} columns. Give one number a line, with a decimal point.")
    written = split_unit(table.headings[-1].strip(' ,;"'))[1] if table.headings else ""
    converted = convert_unit(written, (unit,)) if unit and written else None
    return np.concatenate([table.column(at) for at in range(width)]) * (converted[1] if converted else 1)


def _places_by_title(path: Path, titles: list[Title]) -> dict[str, int]:
    names = [title.name for title in titles]
    if twice := [title.text for title in titles if title.name and names.count(title.name) > 1]:
        raise InputError(f"{path} has the columns {' and '.join(twice)}, which mean the same. Rename or remove one.")
    return {name: at for at, name in enumerate(names) if name}


def _places_by_order(table: NumberTable, titles: list[Title]) -> dict[str, int]:
    width = filled if (filled := _filled_width(table)) in ORDERS else table.width
    order = ORDERS.get(width, ())
    agree = all(
        title.name in ("", usual) or (title.name == "error" and usual[0] == "d")
        for title, usual in zip(titles, order, strict=False)
    )
    if titles and not (order and agree and not any(title.name for title in titles[width:])):
        raise InputError(
            f"{table.path} has {width} columns under the titles {', '.join(title.text for title in titles)[:300]}. "
            f"One title for each is needed, with freq, Q and U among them. {_HOW_TO_TITLE}"
        )
    if not order:
        raise InputError(
            f"{table.path} has {width} columns and no titles, which is no order of RM-Tools. {_HOW_TO_TITLE}"
        )
    return {name: at for at, name in enumerate(order)}


def _check_other_titles(path: Path, titles: list[Title], places: dict[str, int]) -> None:
    """Fractions would be divided by Stokes I a second time, and a column of flags has no agreed meaning."""
    texts = {name: titles[at].text for name, at in places.items() if at < len(titles)}
    by_case = [texts.get(name) for name in "iqu"] == ["I", "q", "u"]
    if "i" in places and (by_case or _FRACTION.search(texts.get("q", ""))):
        raise InputError(
            f"{path} has Stokes I beside {texts['q']}, which reads as a fraction of it. "
            "Give Q and U as fluxes under those titles, or remove the columns of I."
        )
    for title in titles:
        if re.match(r"(?i)flag|mask|weight|wt|quality|good|bad|valid", title.text):
            remark(f"Warning: the column {title.text} is not used. To flag a channel, set its Q to nan.")


def _factor(path: Path, title: Title, name: str) -> float:
    targets = ("Hz",) if name in ("freq", "width") else _JANSKY
    # Capitals hide the difference between milli and mega, so MJy is more likely a slip than meant.
    if (converted := convert_unit(title.unit, targets)) is None or (targets == _JANSKY and converted[1] > 1e3):
        raise InputError(
            f"{path}: the column {title.text} is in {title.unit!r}. Give it in {targets[0]} or a multiple of that, "
            "such as freq(MHz) or Q(mJy)."
        )
    return converted[1]


def _flux_factor_in_remarks(table: NumberTable) -> float:
    """For fluxes whose titles state no unit."""
    found = [match for line in table.headings for match in _FLUX_UNIT_IN_A_REMARK.finditer(line[:10_000])]
    found = [match for match in found if not (match[1] or " ")[0].isdigit()]
    factors = {(convert_unit(match[2].lower(), _JANSKY) or ("", 1.0))[1] for match in found}
    if factors - {1.0} and (len(factors) > 1 or not any(match[1] for match in found)):
        raise InputError(
            f"{table.path} mentions {', '.join(sorted({match[2] for match in found}))} above its rows, "
            f"but no title says which columns are in that unit. {_HOW_TO_TITLE}"
        )
    return factors.pop() if factors else 1.0


def _factors(table: NumberTable, titles: list[Title], places: dict[str, int]) -> dict[str, float]:
    """To Hz and Jy. A column without a unit has that of the column it belongs to, or that of all other fluxes."""
    stated = {
        name: _factor(table.path, titles[at], name)
        for name, at in places.items()
        if at < len(titles) and titles[at].unit
    }
    factors = {"freq": stated.get("freq", 1.0), "width": stated.get("width", stated.get("freq", 1.0))}
    shared = {factor for name, factor in stated.items() if name not in factors} or {_flux_factor_in_remarks(table)}
    for name in [name for name in places if name not in factors]:
        own = stated.get(name, stated.get("q" if name == "error" else name.removeprefix("d")))
        if own is None and len(shared) > 1:
            raise InputError(
                f"{table.path} has fluxes in several units, and {titles[places[name]].text} states none. Add its unit."
            )
        factors[name] = own or next(iter(shared))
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
    """Only the columns that are analysed. A column of errors that is blank or zero throughout counts as missing."""
    given = {name: column[name] for name in ("dq", "du", "error", "dv") if name in column and (column[name] > 0).any()}
    if list(given) == ["dv"]:
        remark("Where a spectrum has no errors on Q and U, those of Stokes V are used.")
    shared = next(iter(given.values())) if given else _measured_errors(path, column)
    found: dict[str, np.ndarray] = {name: column[name] for name in ("freq", "width", "i", "q", "u") if name in column}
    found |= {name: given.get(name, shared) for name in ("dq", "du")}
    if "i" in column:
        found["di"] = column["di"] if "di" in column else (found["dq"] + found["du"]) / 2
    if "width" in found and not (found["width"] > 0).all():
        known = found["width"] > 0
        if (np.isfinite(found["q"] + found["u"]) & ~known).any() and known.any():
            raise InputError(f"{path} has a channel whose width is blank or not positive. Give each its width.")
        if known.any():
            found["width"] = np.where(known, found["width"], np.median(found["width"][known]))
        else:
            del found["width"]
    return found


def read_columns(path: Path) -> dict[str, np.ndarray]:
    """A text spectrum, by its titles or else in one of the usual orders.

    Returns arrays (row,) in the file's order, with NaN for blanks: freq and perhaps width in Hz; q, u, dq, du and
    perhaps i with di in Jy. Errors that the file lacks are measured on it.
    """
    table = read_numbers(path)
    titles = find_titles(tuple(table.headings), table.width)
    fits = _filled_width(table) <= len(titles) <= table.width
    titled = fits and {"freq", "q", "u"} <= {title.name for title in titles}
    places = _places_by_title(path, titles) if titled else _places_by_order(table, titles)
    _check_other_titles(path, titles, places)
    factors = _factors(table, titles, places)
    column = {name: table.column(at) * factors[name] for name, at in places.items()}
    with np.errstate(all="ignore"):
        if not titled and (doubt := doubt_on_order(column)):
            raise InputError(f"{path} is not in the order {' '.join(places)}: {doubt}. {_HOW_TO_TITLE}")
        if "width" in column and np.nanmax(column["width"] / column["freq"], initial=0) >= 1:
            raise InputError(
                f"{path} has channels that are wider than their frequency. Give the unit of each in its title."
            )
        return _with_errors(path, column)
