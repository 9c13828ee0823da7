"""Plain text tables as people save them: where the titles and rows are, and the cells of each."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import numpy as np
from astropy.io import ascii

from ..errors import InputError

_MAX_LINE_BYTES, _MAX_TEXT_BYTES = 1_000_000, 50_000_000
# Titles are looked for in this many lines. VizieR's preamble, the longest in common use, has one for each column.
_MAX_HEADINGS = 1000
_MISSING = ("", "-", "--", "na", "n/a", "null", "none")
_RULES = ' \t,;|"-=+`'  # a line of only these is empty, or a rule
# A spreadsheet's error, such as #DIV/0!, is a bad cell; and Knot #2 is a name.
_COMMENT = re.compile(r'(^\s*#|(?<!")#(?!\d))(?![A-Z/0]+[!?]|N/A).*')
_MARK = re.compile(r"^\s*(([#%!]|//)\s*)+")
_LABEL = re.compile(r"(?i)^([^:=,;\t(\[]*[:=]|columns ) *")  # as in "Columns: freq Q U"
_NUMBERING = re.compile(r"(?i)(?<![^\s,;])(col(umn)?\s*)?\(?\d+[:).]\s*(?=[^\d\s])")
_ONE_A_LINE = re.compile(r"(?i)(?:col(?:umn)?\.?\s*)?\(?(\d+)[\s:).=-]+((?:stokes )?[^\s(\[]+).*?([(\[].*[)\]])?")
_UNIT = re.compile(r"(?i).*(hz|jy|jansky).*|m?k|%|deg(rees?)?|rad(ians?)?|h|hours?|[hd]+:m+:s+")
_PROSE = {"and", "of", "in", "for", "the", "from", "with", "vs", "versus", "against", "to", "at", "is", "are"}
_NUMBER = re.compile(r"(?i)[-+\u2212]?(\.?\d[\d.]*([ed][-+]?\d+)?|nan|inf)|--?|n/?a|null|none")
_LIKE_A_NUMBER = re.compile(r"[-+\u2212]?\.?\d.*")  # such as 10:26:24
KindOf = Callable[[str], str]  # what a title stands for in one kind of table, or "" if it is not known


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a table in any format. `titles` hold the units too, and are empty if it has none."""

    path: Path
    titles: list[str]
    columns: Sequence[Sequence]  # the cells under each title; those of a text file are text
    places: Sequence[int]  # of each row, from 1: its line in a text file
    remarks: list[str] = field(default_factory=list)  # the other lines above the rows
    notes: list[str] = field(default_factory=list)  # each column's UCD and description, where the format has them
    commented: dict[int, list[str]] = field(default_factory=dict)  # by line, comments that have a cell for each title

    def listing(self) -> str:
        """Describes the titles for a message."""
        if not any(self.titles):
            return f"{len(self.titles)} columns and no titles that are known"
        return f"the titles {', '.join(filter(None, self.titles))[:400]}"

    def place(self, row: int) -> str:
        """Names a row for a message. `row` counts from 0 in this part."""
        return f"{'row' if self.notes else 'line'} {self.places[row]}"

    def numbers(self, at: int) -> np.ndarray:
        """Returns the values (row) of the column with the index `at`, with NaN for blanks. Raises `InputError`."""
        try:
            return as_floats(self.columns[at])
        except ValueError:
            values = [number_in(str(cell)) for cell in self.columns[at]]
        if None in values:
            row = values.index(None)
            raise InputError(
                f"{self.path}, {self.place(row)}: {str(self.columns[at][row])[:40]!r} is not a number. "
                "Save it as UTF-8 text with decimal points, no units and no thousands separators."
            )
        return np.array(values, float)


def as_floats(cells: Sequence) -> np.ndarray:
    """Converts cells to floats, with NaN where they are masked. Raises `ValueError` unless each is a plain number."""
    if isinstance(cells, np.ndarray):
        return np.asarray(np.ma.filled(cells.astype(float), np.nan))
    return np.array(cells, float)


def each_line(path: Path) -> Iterator[str]:
    """Yields the lines of a UTF-8 file, without their ends."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            while line := file.readline(_MAX_LINE_BYTES):
                if len(line) == _MAX_LINE_BYTES or "\0" in line:
                    raise InputError(f"{path} is not UTF-8 text in lines. Is it the right file?")
                yield line.removesuffix("\n")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def read_lines(path: Path) -> list[str]:
    """Reads all the lines of a UTF-8 file. A file that is too large is refused unread."""
    if path.is_file() and path.stat().st_size > _MAX_TEXT_BYTES:
        raise InputError(f"{path} is over {_MAX_TEXT_BYTES / 1e6:.0f} MB, which is too large. Is it the right file?")
    return list(each_line(path))


def number_in(cell: str) -> float | None:
    """Parses a cell: NaN for a blank, and None for what is not a number. Fortran writes its exponent with a D."""
    cell = _COMMENT.sub("", cell).strip("' \t")
    try:
        return np.nan if cell.lower() in _MISSING else float(re.sub("[dD]", "e", cell).replace("\u2212", "-"))
    except ValueError:
        return None


def _separator_of(line: str) -> str:
    """Finds a line's one separator; a space means any blanks."""
    # A decimal comma then stays in its cell, and is refused.
    line = re.sub(r'"[^"]*"|\(.*?\)|\[.*?\]', "x", line.strip())
    if mark := next((mark for mark in ";|" if mark in line), ""):
        return mark
    if "\t" in line and ",\t" not in line:
        return " " if re.search(r"\d[ \t]* [ \t]*[-+.\d]", line) else "\t"
    return "," if "," in line and not re.fullmatch(r"[^\s,]+(,\d[^\s,]*)?(\s+[^\s,]+(,\d[^\s,]*)?)+", line) else " "


def _split(lines: Iterable[str], separator: str) -> list[list[str]]:
    """The cells of each line. What is in quotes or square brackets stays whole."""

    def prepared(line: str) -> str:
        line = line.replace("\t", " ").strip() if separator == " " else line.strip(" ")
        if line.startswith("|") and line.endswith("|"):
            line = line[1:-1]
        if "[" in line and '"' not in line:
            line = re.sub(r"(?<![^\s,;|])\[[^][]*\](?![^\s,;|])", r'"\g<0>"', line)
        # The splitter would join the lines after a quote that is never closed.
        return line.replace('"', "\u2033") if line.count('"') % 2 else line

    splitter = ascii.DefaultSplitter()
    splitter.delimiter, splitter.process_line, splitter.process_val = separator, prepared, str.strip
    return list(splitter(lines))


def _unmarked(line: str) -> str:
    """The line without a comment's mark, a label, or the numbers of the columns."""
    return _LABEL.sub("", _NUMBERING.sub("", _MARK.sub("", line[:50_000])))


def _titles_in(line: str, kind_of: KindOf, width: int = 0) -> list[str]:
    """The line as titles; none if it is a sentence. A remark may follow `width` known ones."""
    if (separator := _separator_of(line := _unmarked(line))) == " ":
        line = re.sub(r"\(.*?\)|\[.*?\]", lambda match: match[0].replace(" ", "\u00a0"), line)
        line = re.sub(r"(?i)(?<=\w) +(?=[(\[{])|(?<=stokes) +", "\u00a0", line)
    titles = [cell.replace("\u00a0", " ").strip("'") for cell in _split([line or " "], separator)[0]]
    if width > 1 and all(map(kind_of, titles[:width])) and not any(map(kind_of, titles[width:])):
        return titles[:width]
    return [] if _PROSE & {title.lower() for title in titles} else titles


def _count(line: str, pattern: re.Pattern) -> tuple[int, int]:
    """How many words of a line match, whatever separates them; and how many it has. A comment has none."""
    words = re.findall(r"""[^\s,;|"']+""", _COMMENT.sub("", line[:10_000]))
    return sum(bool(pattern.fullmatch(word)) for word in words), len(words)


def _cells_of(row: str) -> list[str]:
    row = _COMMENT.sub("", row) or " "
    return _split([row], _separator_of(row))[0]


def _first_row(head: list[str], kind_of: KindOf) -> int:
    """The place of the first line that is mostly numbers, or that has two values and follows known titles."""
    titled, at = False, len(head) - 1
    for place, line in enumerate(head):
        numbers, words = _count(line, _NUMBER)
        if 2 * numbers > words or (titled and _count(line, _LIKE_A_NUMBER)[0] > 1):
            at = place
            break
        titled = titled or len(set(map(kind_of, _titles_in(line, kind_of))) - {""}) > 1
    # Without titles, rows with names or sexagesimal values are told by their likeness to a later row.
    widths = [len(cells) for cells in _split(head[: at + 1], _separator_of(head[at]))]
    alike = (
        earlier
        for earlier in range(at)
        if _count(head[earlier], _LIKE_A_NUMBER)[0] > 1 and widths[earlier] == widths[at]
    )
    return at if titled else next(alike, at)


def _title_line(path: Path, above: list[str], row: str, kind_of: KindOf) -> int | None:
    """The place of the titles among the lines `above` the first `row`, if there are any."""
    ranked = []
    for at, line in enumerate(above):
        kinds = list(map(kind_of, titles := _titles_in(line, kind_of, len(_cells_of(row)))))
        known, bare = len(set(kinds) - {""}), not _MARK.match(line) and 2 * titles.count("") < len(titles)
        fits = len(kinds) in (len(_cells_of(row)), len(_split([row], _separator_of(_MARK.sub("", line)))[0]))
        # Titles that do not fit the rows, or are not known, count too: the order of the columns is then in doubt.
        last = all(map(_MARK.match, above[at + 1 :]))
        if (fits and len(kinds) > 1 and ((bare and last) or known > 1)) or known > min(2, max(1, len(kinds) / 2)):
            ranked.append(((known > 1, fits, bare), at, kinds))
    rank, place, kinds = max(ranked, default=((), None, []))
    if other_titles := [
        above[at]
        for other_rank, at, other_kinds in ranked
        if other_rank == rank and all(rank[:2]) and other_kinds != kinds
    ]:
        raise InputError(f"{path} has two lines of titles that disagree; one is {other_titles[0][:200]!r}. Keep one.")
    return place


def _titles_one_a_line(remarks: list[str]) -> list[str]:
    """Reads titles that are listed one a line, as SExtractor does: # 2 ALPHA_J2000 Right ascension [deg]"""
    matches = filter(None, (_ONE_A_LINE.fullmatch(_MARK.sub("", line).strip()[:500]) for line in remarks))
    listed = {int(match[1]): match[2] + (match[3] or "") for match in matches}
    return list(listed.values()) if list(listed) == list(range(1, len(listed) + 1)) else []


def _with_units(titles: list[str], line: str) -> list[str] | None:
    """The titles with the units that this line gives them; None if it is no row of units."""
    spaced = (separator := _separator_of(line := _unmarked(line))) == " "
    cells = re.findall(r"\[.*?\]|\(.*?\)|\S+", line) if spaced else _split([line], separator)[0]
    cells = [cell.strip("()[]{}-") for cell in cells] + [""] * (len(titles) - len(cells)) * (not spaced)
    is_prose = any(cell.lower() in _PROSE or _LIKE_A_NUMBER.match(cell) for cell in cells)
    if len(cells) != len(titles) or is_prose or not any(map(_UNIT.fullmatch, cells)):
        return None
    return [f"{title} ({cell})" if cell else title for title, cell in zip(titles, cells, strict=True)]


def _rows(path: Path, lines: dict[int, str], separator: str, titles: list[str], remarks: list[str]) -> Rows:
    """Builds the rows from lines by their numbers. Each must be a comment, or have a cell for each title."""
    rows, commented, width = {}, dict[int, list[str]](), len(titles)
    for (number, line), cells in zip(lines.items(), _split(lines.values(), separator), strict=True):
        if _COMMENT.match(line):
            commented |= {number: cells} if len(cells) == width else {}
            continue
        if len(cells) != width:
            cells = (
                resplit if len(resplit := _cells_of(line)) == width else _split([_COMMENT.sub("", line)], separator)[0]
            )
        # Selavy's last column is blank, or free text; and separators at the ends of lines make empty cells.
        if (titles[-1].lower() == "comment" and len(cells) >= width - 1) or (cells[width:] and not any(cells[width:])):
            cells = [*cells, ""][:width]
        if len(cells) == width:
            rows[number] = cells
        elif not (cells[:2] == ["", ""] and "Patch" in titles):  # so a LOFAR sky model declares a group of sources
            model = f"the titles {', '.join(titles)[:300]} are" if any(titles) else f"line {min(rows, default=1)} has"
            raise InputError(
                f"{path}, line {number} has {len(cells)} columns, where {model} {width}. "
                "Mend the one that is wrong, or start it with # if it is a remark."
            )
    columns = list(zip(*rows.values(), strict=True)) or [()] * width
    return Rows(path, titles, columns, list(rows), remarks, commented=commented)


def read_text_table(path: Path, kind_of: KindOf, rows_at_once: int) -> Iterator[Rows]:
    """Yields the table in parts of `rows_at_once` lines. Raises `InputError`, or `csv.Error` for what is no text."""
    mended = (unicodedata.normalize("NFKC", line) for line in each_line(path))  # no-break spaces, full-width digits
    lines = (entry for entry in enumerate(mended, 1) if entry[1].strip(_RULES + "#"))
    head = list(islice(lines, _MAX_HEADINGS))
    texts = [line for _, line in head]
    first = _first_row(texts, kind_of) if texts else 0
    if not any(_count(line, _LIKE_A_NUMBER)[0] or _count(line, _NUMBER)[0] for line in texts[first:]):
        raise InputError(f"{path} holds no rows of numbers. Give a plain UTF-8 text table.")
    remarks, width = texts[:first], len(_cells_of(texts[first]))
    separator = _separator_of(_COMMENT.sub("", texts[first]))
    if (place := _title_line(path, remarks, texts[first], kind_of)) is None:
        listed, title_line = _titles_one_a_line(remarks), None
        titles, head = listed if len(listed) == width and any(map(kind_of, listed)) else [""] * width, head[first:]
    else:
        titles = _titles_in(title_line := texts[place], kind_of, width)
        title_separator = _separator_of(_unmarked(title_line))
        separator = title_separator if len(_split([texts[first]], title_separator)[0]) == len(titles) else separator
        units = next((at for at in range(place + 1, first) if _with_units(titles, texts[at])), None)
        titles = (units and _with_units(titles, texts[units])) or titles
        head = [entry for at, entry in enumerate(head) if at > place and at != units]
    below = (entry for entry in chain(head, lines) if entry[1] != title_line)  # joined files repeat their titles
    while part := dict(islice(below, rows_at_once)):
        yield _rows(path, part, separator, titles, remarks)
