"""Tables of numbers as people save them: frequency lists, noise lists and RM-Tools spectra."""

import csv
import logging
import re
from pathlib import Path

import numpy as np

from ..errors import InputError

log = logging.getLogger(__name__)
MAX_TEXT_BYTES = 50_000_000
_COLUMNS = {7: ("freq", "i", "q", "u", "di", "dq", "du"), 5: ("freq", "q", "u", "dq", "du")}
_MISSING = ("", "--", "na", "n/a", "null")


def read_lines(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over 50 MB, far more than a text table needs. Is it the right file?")
        return path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def _split_cells(line: str) -> list[str]:
    """A line has one separator, so that a decimal comma stays in its cell and is refused."""
    spaced = re.fullmatch(r"[^\s,;]+,\d\S*(\s+[^\s,;]+(,\d\S*)?)+", line.strip())
    separator = None if spaced else next((mark for mark in ";\t|," if mark in line.strip()), None)
    if separator is None or (separator == "\t" and " " in line.strip()):
        return [cell.strip("\"'") for cell in line.split()]
    return [cell.strip() for cell in next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))]


def _number(cell: str) -> float | None:
    try:
        return np.nan if cell.lower() in _MISSING else float(re.sub("[dD]", "e", cell).replace("\u2212", "-"))
    except ValueError:
        return None


def _read_rows(path: Path) -> tuple[dict[int, list[str]], list[list[str]]]:
    """The cells of each row by its line number, and those of the title and comment lines above the first."""
    rows: dict[int, list[str]] = {}
    headings = []
    for number, line in enumerate(read_lines(path), 1):
        # A spreadsheet's error, such as #DIV/0!, is a bad cell and not a comment.
        data, *comment = re.split(r"#(?![A-Z/0]+[!?]|N/A)", line.replace("\0", "\ufffd"), maxsplit=1)
        cells = _split_cells(data)
        if any(cells) and (
            rows or re.match(r"[-+]?\.?\d\S*$", cells[0]) or (cells[0] and _number(cells[0]) is not None)
        ):
            rows[number] = cells
        elif not rows:
            headings.append(cells if any(cells) else _split_cells("".join(comment)))
    if not rows:
        raise InputError(f"{path} holds no rows of numbers. Give a plain UTF-8 text table.")
    width = len(next(iter(rows.values())))
    for number, cells in rows.items():
        if len(cells) != width:
            raise InputError(
                f"{path}, line {number} has {len(cells)} columns, where the first row has {width}. Mend that line."
            )
    while width not in (1, *_COLUMNS) and not any(cells[width - 1] for cells in rows.values()):
        width -= 1  # separators at the ends of lines
    return {number: cells[:width] for number, cells in rows.items()}, headings


def _numbers(path: Path, rows: dict[int, list[str]]) -> np.ndarray:
    for number, cells in rows.items():
        if wrong := [cell for cell in cells if _number(cell) is None]:
            raise InputError(
                f"{path}, line {number}: {wrong[0][:40]!r} is not a number. "
                "Save it as UTF-8 text with decimal points, no units and no thousands separators."
            )
    return np.array([[_number(cell) for cell in cells] for cells in rows.values()], float)


def read_list(path: Path, key: str) -> np.ndarray:
    table = _numbers(path, _read_rows(path)[0])
    if min(table.shape) != 1:
        raise InputError(f"{key} = {path} has {table.shape[1]} columns. Give one number a line, with a decimal point.")
    return table.ravel()


def _column_name(title: str) -> str:
    name = re.sub(r"\(.*\)|\[.*\]|stokes|[^a-z]|jy.*", "", title.lower())
    if name.startswith(("freq", "nu")):
        return "freq"
    return "d" + stokes if (stokes := re.sub("^d|^e(?=.$)|error|err|rms|sigma|noise", "", name)) != name else name


def _find_columns(path: Path, headings: list[list[str]], width: int) -> dict[str, int]:
    """By their titles where those name them all, and else in RM-Tools' order."""
    for heading in headings:
        titles = [title for title in heading if not title.startswith(("(", "["))]
        names = [_column_name(title) for title in titles[:width]]
        if len(names) < width or any(titles[width:]):
            continue
        for wanted in _COLUMNS.values():
            if all(names.count(name) == 1 for name in wanted) and ("i" in wanted or width != 7):
                return {name: names.index(name) for name in wanted}
        if any(
            name != usual and name in (*_COLUMNS[7], "v")
            for name, usual in zip(names, _COLUMNS.get(width, ()), strict=False)
        ):
            raise InputError(
                f"{path} has columns {' '.join(titles)}, but {' '.join(_COLUMNS[width])} are needed. "
                "Rename or reorder them."
            )
    if width not in _COLUMNS:
        raise InputError(
            f"{path} has {width} columns. A spectrum has 7 (freq_Hz I Q U dI dQ dU) or 5 (freq_Hz Q U dQ dU)."
        )
    return {name: at for at, name in enumerate(_COLUMNS[width])}


def read_columns(path: Path) -> dict[str, np.ndarray]:
    """A text spectrum's columns in Hz and Jy, in the file's row order, under the names that `Spectrum.of` takes."""
    rows, headings = _read_rows(path)
    places = _find_columns(path, headings, len(next(iter(rows.values()))))
    table = _numbers(path, {number: [cells[at] for at in places.values()] for number, cells in rows.items()})
    return dict(zip(places, table.T, strict=True))
