"""Text tables as people save them: their lines, cells and numbers."""

import csv
import re
import unicodedata
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from astropy.io import ascii

from ..errors import InputError
from ..faraday.band import MAX_CHANNELS

MAX_TEXT_BYTES = 50_000_000
_MAX_BYTES_A_CHANNEL = 1000  # 40 columns as numpy saves them
# Titles are looked for in this many lines. VizieR's preamble, the longest in common use, has one for each column.
MAX_HEADINGS = 1000
_MISSING = ("", "-", "--", "na", "n/a", "null", "none")
_DECIMAL_COMMAS = re.compile(r"[^\s,;]+(,\d\S*)?(\s+[^\s,;]+(,\d\S*)?)+")
_RULES = ' \t,;|"-=+`'  # a line of only these is empty, or a rule
_BORDERS = re.compile(r"^\|(.*)\|$")
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")  # a spreadsheet's error, such as #DIV/0!, is a bad cell
_LIKE_A_NUMBER = re.compile(r"(?i)[-+\u2212]?([.,]?\d|(nan|inf)$)")


def read_lines(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> list[str]:
    """The lines of a UTF-8 file. One that is too large is refused unread."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(
                f"{path} is over {max_bytes / 1e6:.0f} MB, too large for such a table. Is it the right file?"
            )
        return path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def separator_of(line: str) -> str:
    """A line has one separator, so that a decimal comma stays in its cell and is refused. A space means any blanks."""
    line = line.strip()
    for mark in ";|":
        if mark in line:
            return mark
    if "\t" in line:
        return "," if ",\t" in line else "\t"
    return "," if "," in line and not (" " in line and _DECIMAL_COMMAS.fullmatch(line)) else " "


def split_lines(path: Path, lines: list[str], separator: str) -> list[list[str]]:
    """The cells of each line, with quoted ones kept whole."""
    splitter = ascii.DefaultSplitter()
    splitter.delimiter = separator
    if separator == " ":
        splitter.process_line, splitter.process_val = lambda line: line.replace("\t", " ").strip(), None
    else:
        splitter.process_line, splitter.process_val = lambda line: _BORDERS.sub(r"\1", line.strip(" ")), str.strip
    # The splitter would join the lines after a quote that is never closed.
    closed = [line.replace('"', "\u2033") if '"' in line and line.count('"') % 2 else line for line in lines]
    try:
        return list(splitter(closed))
    except csv.Error as error:
        raise InputError(f"{path} is not a text table ({error}). Is it the right file?") from None


def without_comment_mark(line: str) -> str:
    """A comment's text, or the line as it is."""
    return re.sub(r"^ *(([#%!]|//)\s*)+", "", line)


def number_in(cell: str) -> float | None:
    """NaN for a blank, and None for what is not a number. Fortran writes its exponent with a D."""
    cell = cell.strip("'")
    try:
        return np.nan if cell.lower() in _MISSING else float(re.sub("[dD]", "e", cell).replace("\u2212", "-"))
    except ValueError:
        return None


@dataclass(frozen=True)
class NumberTable:
    """Rows of equal length, most of whose cells are numbers, and the titles and comments above them."""

    path: Path
    headings: list[str]
    rows: list[list[str]]
    line_numbers: list[int]

    @property
    def width(self) -> int:
        return len(self.rows[0])

    def column(self, at: int) -> np.ndarray:
        """The numbers of one column, counted from 0, with NaN for blanks."""
        cells = [row[at] for row in self.rows]
        try:
            return np.array(cells, float)
        except ValueError:
            values = list(map(number_in, cells))
        if None in values:
            row = values.index(None)
            raise InputError(
                f"{self.path}, line {self.line_numbers[row]}: {cells[row][:40]!r} is not a number. "
                "Save it as UTF-8 text with decimal points, no units and no thousands separators."
            )
        return np.array(values, float)


def _number_separator(line: str) -> str:
    """Numbers hold no spaces, so tabs among spaces only line the columns up."""
    separator = separator_of(line)
    return " " if separator == "\t" and re.search(r"\d[ \t]* [ \t]*[-+.\d]", line) else separator


def _first_row(rows: list[list[str]]) -> int | None:
    """A line with most of the numbers that the last lines have is a row, however garbled the rest of it is."""

    def count(cells: list[str]) -> int:
        return sum(bool(_LIKE_A_NUMBER.match(cell.strip("'"))) for cell in cells[:100])

    usual, width = max((count(cells), len(cells)) for cells in rows[-5:])
    for at, cells in enumerate(rows[:MAX_HEADINGS]):
        whole = all(number_in(cell) is not None for cell in cells[:100])
        if count(cells) and (
            whole or (2 * count(cells) > usual and (len(cells) == width >= usual > 1 or 2 * count(cells) > len(cells)))
        ):
            return at
    return None


def _count_numbers(line: str) -> int:
    """Whatever separates them; none if they only number the titles."""
    numbers = [number_in(word) for word in re.split(r'[\s,;|"]+', line[:10_000]) if re.search(r"\d", word)]
    numbers = [number for number in numbers if number is not None]
    return 0 if numbers == list(range(1, len(numbers) + 1)) else len(numbers)


def _ecsv_units(path: Path, lines: list[str]) -> str:
    """ECSV keeps its units in a YAML header. They become a row under the titles."""
    try:
        table = ascii.read(lines, format="ecsv")
    except (ValueError, KeyError) as error:
        raise InputError(f"{path} is not valid ECSV ({str(error).splitlines()[0]}). Write it again.") from None
    return ";".join(str(column.unit or "--") for column in table.columns.values())


def read_numbers(path: Path) -> NumberTable:
    """A table with a row for each channel. Rows of unequal length are refused."""
    lines = read_lines(path, _MAX_BYTES_A_CHANNEL * MAX_CHANNELS)
    if len(lines) > 4 * MAX_CHANNELS:  # with room for blank lines and comments
        raise InputError(
            f"{path} has {len(lines)} lines, but the limit is {MAX_CHANNELS} channels. Is it the right file?"
        )
    lines = [unicodedata.normalize("NFKC", line) for line in lines]  # such as no-break spaces and full-width digits
    data = [_COMMENT.split(line, 1)[0] if "#" in line else line for line in lines]
    used = [at for at, line in enumerate(data) if line.strip(_RULES)]
    rows = [
        cells
        for separator, alike in groupby((data[at] for at in used), _number_separator)
        for cells in split_lines(path, list(alike), separator)
    ]
    if not rows or (first := _first_row(rows)) is None:
        raise InputError(f"{path} holds no rows of numbers. Give a plain UTF-8 text table.")
    width = len(rows[first])
    # A stray word changes how a line is split, and must not turn a row into a title.
    if first and width > 1 and 2 * _count_numbers(data[used[first - 1]]) > width:
        raise InputError(
            f"{path}, line {used[first - 1] + 1} is mostly numbers, but is no row of {width} of them. "
            "Mend it, or start it with # if it is a remark."
        )
    rows, used = rows[first:], used[first:]
    for at, cells in zip(used, rows, strict=True):
        if len(cells) != width:
            raise InputError(
                f"{path}, line {at + 1} has {len(cells)} columns, where line {used[0] + 1} has {width}. "
                "Mend the one that is wrong, or start it with # if it is a remark."
            )
    headings = [line for line in lines[: used[0]] if line.strip(_RULES + "#")][-MAX_HEADINGS:]
    if lines[0].startswith("# %ECSV"):
        headings = [headings[-1], _ecsv_units(path, lines)]
    return NumberTable(path, headings, rows, [at + 1 for at in used])
