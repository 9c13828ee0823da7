"""What the titles of a text spectrum say: which column is which, and in what unit."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from .text_table import separator_of, split_lines, without_comment_mark

_ERROR = "errors?|errs?|sigma|sig|rms|noise|unc(?:ert(?:ainty)?)?|std(?:dev)?|sd|delta|\u03b4|\u03c3"
_FREQUENCY = "freq(?:uency|uencies|s)?|nu|\u03bd|f"
_BRACKETS = re.compile(r"[(\[{]([^)\]}]*)[)\]}]")
_UNIT_SUFFIX = re.compile(
    r"(?:[_/\s]+(?:in[_\s])?(?i:((?:[kmgtun\u00b5\u03bc]|mu|micro|milli)?(?:hz|jy).*))|([kMG]?Hz|m?Jy.*))$"
)
_NUMBERING = re.compile(r"(?i)(?<![^\s,;])(col(umn)?\s*)?\(?\d+[:).]\s*(?=[^\d\s])")
_ONE_A_LINE = re.compile(r"(?i)(?:col(?:umn)?\.?\s*)?\(?(\d+)[\s:).=-]+(\S.*)")
_PROSE = {"and", "of", "in", "for", "the", "from", "with", "vs", "versus", "against", "to", "at", "is", "are"}


@dataclass(frozen=True)
class Title:
    """`name` is freq, width, i, q, u, v, one of those four after a d, error if it does not say of what, or empty."""

    text: str
    name: str
    unit: str


def _name(text: str) -> str:
    text = re.sub(r"stokes|flux|density|array|arr\b|[\W_]", "", text.lower().replace("/", "over"))
    text = re.sub(r"(?<=[qu])overi|frac(tion(al)?)?", "", text)
    if re.fullmatch(rf"(chan(nel)?|cent(re|er|ral)|obs|eff|mid|ref)?({_FREQUENCY})(cent(re|er)|obs|eff|mid)?", text):
        return "freq"
    if re.fullmatch(rf"(ch|chan|channel|band|freq)?(widths?|bw)|(d|delta|\u03b4)({_FREQUENCY})", text):
        return "width"
    if re.fullmatch(rf"({_ERROR}|[de])qu|(qu)?({_ERROR})|\u00b1", text):
        return "error"
    if match := re.fullmatch(rf"(?:{_ERROR}|[de])s?([iquv])|s?([iquv])(?:{_ERROR}|e)", text):
        return f"d{match[1] or match[2]}"
    return match[1] if (match := re.fullmatch(r"s?([iquv])(?:obs|data|peak|src|mean)?", text)) else ""


def split_unit(title: str) -> tuple[str, str]:
    """A title without its unit, and the unit, from such as Q (mJy), Q[mJy], Q_mJy or nu/GHz."""
    # The brackets of err(Q) and Q(err) hold part of the name.
    title = re.sub(rf"(?i)[(\[]([iquv]|[qu]/i|{_ERROR})[)\]]", r"_\1", title)
    if match := _BRACKETS.search(title):
        return _BRACKETS.sub("", title).strip(), re.sub(r"^(all |in )+", "", match[1].strip())
    if match := _UNIT_SUFFIX.search(title):
        return title[: match.start()], match[1] or match[2]
    return title, ""


def cells_of(path: Path, heading: str) -> list[str]:
    """The titles in a line. Where spaces separate them, a unit in brackets stays with its title."""
    heading = without_comment_mark(heading)
    if (separator := separator_of(_BRACKETS.sub("()", heading))) == " ":
        heading = _BRACKETS.sub(lambda match: match[0].replace(" ", "\u00a0"), heading)
        heading = re.sub(r"(?i)(?<=\w) +(?=[(\[{])|(?<=stokes) +", "\u00a0", heading)
    return [cell.replace("\u00a0", " ").strip("'") for cell in split_lines(path, [heading], separator)[0]]


def _title(text: str) -> Title:
    bare, unit = split_unit(text)
    return Title(text, _name(bare), unit)


def _without_label(heading: str) -> str:
    """As in: # Columns: 1. freq 2. Q"""
    return re.sub(r"^[^:=,;\t]*[:=] *", "", _NUMBERING.sub("", without_comment_mark(heading)))


def _fitted(titles: list[Title], width: int) -> list[Title]:
    """Without the words around them, or with titles of two words joined, where that leaves one a column."""
    named = [at for at, title in enumerate(titles) if title.name]
    if len(titles) <= width or not named:
        return titles
    first, last = named[0], named[-1]
    if last - first + 1 == width:
        return titles[first : last + 1]
    if last < width and not (first and titles[-1].text):
        return titles[:width]
    if last == len(titles) - 1 and first >= len(titles) - width:
        return titles[-width:]
    joined: list[Title] = []
    for title in titles:
        if joined and title.name == "error" and joined[-1].name in tuple("iquv"):
            before = joined.pop()
            title = Title(f"{before.text} {title.text}", f"d{before.name}", title.unit or before.unit)
        joined.append(title)
    return joined if len(joined) == width else titles


def _with_units(path: Path, titles: list[Title], below: tuple[str, ...]) -> list[Title]:
    """From a row of units under the titles."""
    for heading in below:
        heading = _without_label(heading)
        if separator_of(heading) == " ":
            cells = [cell.strip("()[]{}") for cell in re.findall(r"\[.*?\]|\(.*?\)|\S+", heading)]
        else:
            cells = [cell.strip("()[]{}") for cell in cells_of(path, heading)]
        has_unit = any(re.search(r"(?i)hz|jy|^m?K$|%", cell) for cell in cells)
        is_prose = any(cell.isdigit() or cell.lower() in _PROSE for cell in cells)
        if len(cells) == len(titles) and has_unit and not is_prose:
            return [
                replace(title, unit=title.unit or cell.strip("-")) for title, cell in zip(titles, cells, strict=True)
            ]
    return titles


def _errors_named(titles: list[Title]) -> list[Title]:
    """Where each value is followed by a plain 'error', that is its error."""
    if sum(title.name == "error" for title in titles) < 2:
        return titles
    return [
        replace(title, name=f"d{before.name}") if title.name == "error" and before.name in tuple("iquv") else title
        for before, title in zip([titles[0], *titles], titles, strict=False)
    ]


def _listed_one_a_line(headings: tuple[str, ...], width: int) -> list[Title]:
    """As in: # 2 Q [mJy]"""
    matches = [_ONE_A_LINE.match(without_comment_mark(heading)) for heading in headings]
    listed = {int(match[1]): match[2].strip() for match in matches if match}
    return [_title(listed[number]) for number in range(1, width + 1)] if set(listed) >= {*range(1, width + 1)} else []


@lru_cache(64)
def find_titles(headings: tuple[str, ...], width: int) -> list[Title]:
    """The titles nearest to the rows, or none. There may be more or fewer of them than the `width` columns."""
    path = Path("a line of titles")
    for at in reversed(range(len(headings))):
        line = _without_label(headings[at][:10_000])
        titles = _fitted([_title(cell) for cell in cells_of(path, line)], width) if line.strip() else []
        names = {title.name for title in titles} - {""}
        if any(title.text.lower() in _PROSE for title in titles) or len(names) < 2:
            continue
        if {"freq", "q", "u"} <= names or 2 * sum(bool(title.name) for title in titles) > len(titles):
            return _errors_named(_with_units(path, titles, headings[at + 1 :]))
    listed = _listed_one_a_line(headings, width)
    return _errors_named(listed) if any(title.name for title in listed) else []
