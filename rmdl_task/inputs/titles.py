"""The titles of columns that are known, their units, and the `columns` key, which overrules them."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from ..errors import InputError

_ERROR = "(errors?|errs?|sigma|sig|rms|noise|unc(ert(ainty)?)?|std(dev)?|sd|delta|\u03b4|\u03c3)"
_FREQUENCY = "(freq(uency|uencies|s)?|nu|\u03bd|f)"
# Each quantity of a spectrum or an ionosphere file, with the pattern of its `plain` titles. The first match counts.
_QUANTITIES = {
    "freq": rf"(chan(nel)?|cent(re|er|ral)|obs|eff|mid|ref)?{_FREQUENCY}(cent(re|er)|obs|eff|mid)?|hz",
    "width": rf"(ch|chan|channel|band|freq)?(widths?|bw)|(d|delta|\u03b4){_FREQUENCY}",
    "error": rf"({_ERROR}|[de])qu|(qu)?{_ERROR}|\u00b1",  # of Q and U alike
    **{f"d{stokes}": rf"({_ERROR}|[de])s?{stokes}|s?{stokes}({_ERROR}|e)" for stokes in "iquv"},
    **{stokes: rf"s?{stokes}(obs|data|peak|src|mean)?" for stokes in "iquv"},
    "flag": r"(chan(nel)?|is|rfi|q|u|qu)?(flag(s|ged)?|bad|rfi)",
    "good": r"(is)?(good|valid|ok|used?|keep|unflagged)|weights?|wg?t",
    "unclear flag": r".*(flag|mask|qual).*",  # numpy masks what is bad, and CASA what is good
    "real": r"(theta)?re(al)?|re(al)?theta",
    "imaginary": r"(theta)?im(ag(inary)?)?|im(ag(inary)?)?theta",
    "polar": r"(theta)?(amp(l(itude)?)?|abs|mod(ulus)?|phase|angle|arg)(theta)?",
}
# The `plain` titles of a source's FWHM and position angle: Selavy's, PyBDSF's, the surveys' and people's own.
_SHAPE_PARTS = {"major": "maj(or)?(ax(is)?)?", "minor": "min(or)?(ax(is)?)?", "angle": "pa|pos(ition)?ang(le)?"}
_DECONVOLVED, _SIZE_UNIT = "(dc|deconv(olved)?)", "(?P<unit>arcsec|arcmin|mas|pix(els?)?)?"
_FRACTION = re.compile(r"(?i)(/|over)[\s_]*(stokes)?[\s_]*i(?![a-z])|frac(tion(al)?)?")
_BRACKETS = re.compile(r"[(\[{]([^)\]}]*)[)\]}]")
_UNIT_SUFFIX = re.compile(
    r"(?:[_/\s]+(?:in[_\s])?(?i:((?:[kmgtun\u00b5\u03bc]|mu|micro|milli)?(?:hz|jy).*|deg(?:rees?)?|rad(?:ians?)?|hours?"
    r"|hrs?))|(?<=.)([kMG]Hz|(?<![kMG])Hz|mJy.*|(?<!m)Jy.*))$"
)


def split_unit(title: str) -> tuple[str, str]:
    """Splits a title such as Q (mJy), Q[mJy], Q_mJy or nu/GHz into its name and its unit."""
    # The brackets of err(Q), Q(err) and Re(Theta) hold part of the name.
    title = re.sub(rf"(?i)[(\[]([iquv]|[qu]/i|theta|{_ERROR})[)\]]", r"_\1", title)
    if match := _BRACKETS.search(title):
        return _BRACKETS.sub("", title).strip(), re.sub(r"^(all |in )+", "", match[1].strip())
    if match := _UNIT_SUFFIX.search(title):
        return title[: match.start()], match[1] or match[2]
    return title, ""


def plain(title: str) -> str:
    """Returns a title in small letters, without its unit and punctuation. Selavy's prefix col_ goes too."""
    return re.sub(r"^col_|[\W_]", "", split_unit(title)[0].lower())


def is_fraction(title: str) -> bool:
    """Whether the title says that its column is divided by Stokes I, as Q/I and frac_Q do."""
    return bool(_FRACTION.search(title))


@lru_cache(1024)
def quantity_of(title: str) -> str:
    """Returns the key of `_QUANTITIES` that a title stands for, or an empty string."""
    bare = re.sub(r"stokes|flux|density|arr(ay)?$", "", plain(_FRACTION.sub("", title)))
    return next((name for name, pattern in _QUANTITIES.items() if re.fullmatch(pattern, bare)), "")


def shape_column(title: str) -> tuple[str, bool, str]:
    """Returns the key of `_SHAPE_PARTS` that a title stands for, or ""; whether it is deconvolved; and its unit."""
    bare = plain(title).replace("fwhm", "")
    for part, pattern in _SHAPE_PARTS.items():
        if match := re.fullmatch(f"(?P<before>{_DECONVOLVED})?({pattern})(?P<after>{_DECONVOLVED})?{_SIZE_UNIT}", bare):
            return part, bool(match["before"] or match["after"]), split_unit(title)[1] or match["unit"] or ""
    return "", False, ""


def retitled(titles: Sequence[str], columns: Sequence[str], kind_of: Callable[[str], str], listing: str) -> list[str]:
    """Applies the `columns` key to a table's titles. A column that is not to be used gets an empty one.

    Args:
        titles: As the file has them, with empty strings if it has none.
        columns: A title for each column in turn; or entries such as "ra=x_wcs" and "ra=2", which count from 1.
        kind_of: What a title stands for in this kind of table, or "". Entries for other kinds of table are passed over,
            and a column loses its title if an entry gives another column the same kind.
        listing: What a message says of the file and its titles.
    """
    entries = [(new.strip(), old.strip()) for new, _, old in (entry.partition("=") for entry in columns)]
    kinds = {kind_of(new) for new, _ in entries} - {""}
    if not any(old for _, old in entries):
        if not kinds:
            return list(titles)
        if len(entries) != len(titles):
            raise InputError(f"columns has {len(entries)} titles, but {listing}. Give one for each column, or skip.")
        entries = [(new, str(number)) for number, (new, _) in enumerate(entries, 1)]
        kinds = set(map(kind_of, titles))
    spellings = [(title, _BRACKETS.sub("", title).strip(), str(number)) for number, title in enumerate(titles, 1)]
    new_titles = ["" if kind_of(title) in kinds else title for title in titles]
    for new, old in entries:
        places = [at for at, names in enumerate(spellings) if old in names]
        places = places or [at for at, names in enumerate(spellings) if old.lower() in map(str.lower, names)]
        if kind_of(new) and len(places) != 1:
            raise InputError(
                f"columns gives {new} as the column {old}, but {listing}. Name one of them, or its number."
            )
        for at in places if kind_of(new) or new.lower() == "skip" else ():
            unit = "" if split_unit(new)[1] or shape_column(new)[2] else split_unit(titles[at])[1]
            new_titles[at] = (f"{new} ({unit})" if unit else new) if kind_of(new) else ""
    return new_titles


def with_renamed(kind_of: Callable[[str], str], columns: Sequence[str]) -> Callable[[str], str]:
    """Extends `kind_of`, so that it also knows the titles that the `columns` key refers to."""
    renamed = {old.strip().lower(): new for new, _, old in (entry.partition("=") for entry in columns)}
    renamed = {old: new for old, new in renamed.items() if old and not old.isdecimal()}
    return lambda title: kind_of(
        renamed.get(title.lower()) or renamed.get(_BRACKETS.sub("", title).strip().lower(), title)
    )
