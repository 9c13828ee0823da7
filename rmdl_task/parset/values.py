"""Turning the text of one parset value into its type. Each parser raises ValueError with what it expects."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

_QUOTED = re.compile(r"""(?:"(.*)"|'(.*)'|\u201c(.*)\u201d|\u2018(.*)\u2019)""")
# Within double quotes, two of them stand for one.
IN_QUOTES = r"""(?:"(?:[^"]|"")*"|'[^']*')"""
_ITEM = re.compile(rf"\s*({IN_QUOTES}|[^,]+)")
_COLUMN_TITLES = (
    "freq width I Q U V dI dQ dU dV rms flag good name ra dec glon glat maj min pa dc_maj dc_min dc_pa skip"
)
_BYTES = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
DEFAULT_STAGES = ("synthesis", "rmclean", "unet", "cnn")
SPECTRUM_STAGES = (*DEFAULT_STAGES, "qufit")  # these see one spectrum at a time
MAP_STAGES = ("pool",)  # these need neighbours, and so images
STAGES = (*SPECTRUM_STAGES, *MAP_STAGES)
APERTURE_STAGE = "pool"  # whose maps `apertures` measures
_IMPLIED_STAGES = {"rmclean": "synthesis", "pool": "unet"}
_PARTS = ("real", "im", "tot")
# What `write_cubes` can name, with the stage that makes each.
CUBES = {
    **{name: "synthesis" for part in _PARTS for name in (f"FDF_{part}_dirty", f"RMSF_{part}")},
    "RMSF_FWHM": "synthesis",
    **{f"FDF_{kind}_{part}": "rmclean" for kind in ("clean", "CC") for part in _PARTS},
    **{f"unet_fdf_{part}": "unet" for part in _PARTS},
    "unet_restored_tot": "unet",
}
_ARCSEC = {
    "": 1.0,
    "arcsec": 1.0,
    "asec": 1.0,
    '"': 1.0,
    "''": 1.0,
    "mas": 1e-3,
    "arcmin": 60.0,
    "'": 60.0,
    "deg": 3600.0,
}
QUFIT_MODELS = ("thin", "screen", "slab", "internal", "thin+thin", "screen+screen", "thin+thin+thin")
MIN_MEMORY_BYTES = 100e6
MAX_INDEX = 5.0  # no radio spectrum is steeper
MAX_LEAKAGE = 0.45  # aperture arrays reach 0.4; more is likelier to be a percentage
_MAX_IONOSPHERE_RADM2 = 100.0  # a solar maximum gives about 10


def unquote(text: str) -> str:
    """Takes the quotes off a value, if it has any."""
    match = _QUOTED.fullmatch(text)
    if match and match[1] is not None:
        return match[1].replace('""', '"')
    return next(group for group in match.groups() if group is not None) if match else text


def quote(text: str) -> str:
    """Puts a value in quotes that `unquote` takes off again."""
    return f"'{text}'" if '"' in text and "'" not in text else '"{}"'.format(text.replace('"', '""'))


def items(text: str) -> tuple[str, ...]:
    """Splits a list at its commas. It may be in brackets, and its items in quotes."""
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1]
    return tuple(unquote(item.strip()) for item in _ITEM.findall(text) if item.strip())


def _words(text: str) -> list[str]:
    return [word for item in items(text) for word in item.replace(",", " ").split()]


def columns(text: str) -> tuple[str, ...]:
    """Parses titles in the order of the columns, or entries "title=column"."""
    entries = [re.sub(r"\s*[=:]\s*", "=", item, count=1) for item in items(text.strip("{}"))]
    if len(entries) == 1 and "=" not in entries[0]:
        entries = re.split(r"\s+(?![(\[])", entries[0])
    titles = {re.sub(r"\s*[(\[].*", "", entry.partition("=")[0]).lower() for entry in entries}
    if titles - set(_COLUMN_TITLES.lower().split()) or len({bool(entry.partition("=")[2]) for entry in entries}) != 1:
        raise ValueError(
            "a title for each column, as in [freq(MHz), skip, Q, U], or some with their column's own title or number, "
            f"as in [ra=x_wcs, dec=3]. The titles are {_COLUMN_TITLES}"
        )
    return tuple(entries)


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "yes", "y", "on", "1", "false", "f", "no", "n", "off", "0"):
        raise ValueError("true or false")
    return text.lower() in ("true", "t", "yes", "y", "on", "1")


def as_float(text: str) -> float:
    """Parses a number, or returns NaN. Word processors turn the minus into a dash."""
    try:
        return float(text.replace("\u2212", "-").replace("\u2013", "-"))
    except ValueError:
        return math.nan


def number(low: float, high: float, low_allowed: bool = False) -> Callable[[str], float]:
    """Returns a parser of numbers above `low`, or from it if `low_allowed`, and up to `high`."""

    def parse(text: str) -> float:
        value = as_float(text)
        if not (low < value <= high or (low_allowed and value == low)):
            span = f"from {low:g} to {high:g}" if low_allowed else f"above {low:g} and at most {high:g}"
            raise ValueError(f"a number {span}, with a decimal point and no unit")
        return value

    return parse


def integer(low: int, high: int) -> Callable[[str], int]:
    """Returns a parser of whole numbers from `low` to `high`."""

    def parse(text: str) -> int:
        value = as_float(text)
        if not (low <= value <= high and value.is_integer()):
            raise ValueError(f"a whole number from {low} to {high}")
        return int(value)

    return parse


def choice(*allowed: str) -> Callable[[str], str]:
    """Returns a parser of one of these words, in any case."""

    def parse(text: str) -> str:
        if text.lower() not in allowed:
            raise ValueError(" or ".join(allowed))
        return text.lower()

    return parse


def path(text: str) -> str:
    """Makes a path absolute, so that the resolved parset and other machines mean the same file."""
    return str(Path(text).expanduser().absolute())


def band_entries(value: object) -> tuple[str, ...]:
    """Returns the entries of a list with one for each band, or none. A single path is absolute, so it is no list."""
    return items(value) if isinstance(value, str) and value[:1] + value[-1:] == "[]" else ()


def per_band(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Lets a key also take a list with an entry for each band, which stays text until `split_bands` parts it."""

    def parse_each(text: str) -> Any:
        if not (entries := band_entries(text)):
            return parse(text)
        if len(entries) == 1:
            return parse(entries[0])
        parsed = ("none" if entry.lower() == "none" else str(parse(entry)) for entry in entries)
        return f"[{', '.join(quote(entry) if set(entry) & set(',#') else entry for entry in parsed)}]"

    return parse_each


def psf(text: str) -> str:
    return text.lower() if text.lower() in ("auto", "none") else path(text)


def prefix(text: str) -> str:
    if not re.fullmatch(r"[\w+-][\w.+-]{0,99}", text):
        raise ValueError("up to 100 letters, digits and . _ + -, not starting with a dot; folders go in out_dir")
    return text


def stages(text: str) -> tuple[str, ...]:
    """Parses a list of stages, and returns them with those that they imply, in the order in which they run."""
    asked = {word.lower() for word in _words(text)}
    if not asked or asked - set(STAGES):
        raise ValueError(f"one or more of {', '.join(STAGES)}")
    return tuple(stage for stage in STAGES if stage in asked or stage in map(_IMPLIED_STAGES.get, asked))


def map_stages(names: tuple[str, ...]) -> list[str]:
    """Keeps those of the stages that work on maps."""
    return [name for name in names if name in MAP_STAGES]


def cubes(text: str) -> bool | tuple[str, ...]:
    """Parses `write_cubes`: true for all, false for none, or else their names, in which * stands for any letters."""
    words = [word.lower().removesuffix(".fits") for word in _words(text)] or ["false"]
    if len(words) == 1:
        with suppress(ValueError):
            return boolean(words[0])
    matches = [[name for name in CUBES if fnmatchcase(name.lower(), word)] for word in words]
    if not all(matches):
        raise ValueError(f"true, false, or one or more of {', '.join(CUBES)}")
    return tuple(name for name in CUBES if any(name in matching for matching in matches))


def cube_names(write_cubes: bool | tuple[str, ...]) -> tuple[str, ...]:
    """Returns the names of the cubes that this value of `write_cubes` asks for, whichever stages run."""
    return tuple(CUBES) if write_cubes is True else write_cubes or ()


def beam(text: str) -> tuple[float, float, float]:
    """Parses a beam, and returns its major and minor FWHM in arcsec and its position angle in degrees."""
    plain = re.sub(r"(?<![\w.\"'])([\"'])([^\"']+)\1", r"\2", text.strip("[]() ").lower().replace("\u2033", '"'))
    part = r"""([-+\u2212]?[\d.]+(?:e[-+]?\d+)?)\s*(arcsec|asec|mas|arcmin|deg|''|'|"|)"""
    quantities = re.findall(part, plain)
    # 12,5 may have a decimal comma.
    readable = not re.sub(part, "", plain).strip(" ,x\u00d7") and not re.fullmatch(r"\d+,\d+\D*", text)
    if readable and 1 <= len(quantities) <= 3 and all(unit in ("", "deg") for _, unit in quantities[2:]):
        shared_unit = quantities[:2][-1][1]  # as in 1 x 0.8 arcmin
        axes = [as_float(value) * _ARCSEC[unit or shared_unit] for value, unit in quantities[:2]]
        angle = as_float(quantities[2][0]) if quantities[2:] else 0.0
        if 0 < axes[-1] <= axes[0] <= 36_000 and abs(angle) <= 360:
            return axes[0], axes[-1], angle
    raise ValueError("a FWHM such as 15 or 15arcsec, or [major, minor, position angle] such as [20, 15, 30]")


def qufit_models(text: str) -> tuple[str, ...]:
    """Parses a list of models. Only their form is checked here, because users may add terms."""
    names = tuple(dict.fromkeys(_words(re.sub(r"\s*([+*])\s*", r"\1", text.lower()))))
    if not names or not all(re.fullmatch(r"[\w+*()]+", name, re.ASCII) for name in names):
        raise ValueError("one or more models, such as [thin, screen, slab+thin, m11]")
    return names


def frequencies_hz(text: str) -> tuple[float, ...]:
    freq_hz = sorted(set(map(as_float, _words(text))))
    if not freq_hz or not all(1e6 <= hz <= 1e13 for hz in freq_hz):
        raise ValueError("one or more frequencies in Hz, such as [1.5e9, 4e9]")
    return tuple(freq_hz)


def box(text: str) -> tuple[int, ...]:
    corners = [as_float(word) for word in _words(text)]
    whole = len(corners) == 4 and all(corner >= 0 and corner.is_integer() for corner in corners)
    if not whole or corners[0] > corners[2] or corners[1] > corners[3]:
        raise ValueError("[x_min, y_min, x_max, y_max]: pixels counted from 0, both ends included")
    return tuple(map(int, corners))


def size_bytes(text: str) -> float:
    """Converts a size such as 4GB or 512MiB to bytes; NaN if it cannot be read."""
    match = re.fullmatch(r"([\d.]+)\s*([kmgt]i?)b?", text.lower())
    return as_float(match[1]) * _BYTES[match[2]] if match else math.nan


def memory(text: str) -> str:
    if not size_bytes(text) >= MIN_MEMORY_BYTES:
        raise ValueError("a size of at least 100MB with its unit, such as 4GB")
    return text


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text.lower()):
        raise ValueError("auto, cpu, cuda or cuda:N")
    return text.lower()


def galactic_rm(text: str) -> str | float | tuple[float, float]:
    if text.lower() in ("hutschenreuter", "none"):
        return text.lower()
    if math.isfinite(as_float(text)):
        return as_float(text)
    parts = re.split(r"\s*(?:\+/?[-\u2212]|\u00b1|,)\s*|\s+", text.strip("[]() "))
    numbers = [as_float(unquote(part)) for part in parts]
    if not all(map(math.isfinite, numbers)):
        return path(text)
    # 12,5 may have a decimal comma.
    if len(numbers) != 2 or numbers[1] < 0 or re.fullmatch(r"[-+]?\d+,\d+", text):
        raise ValueError("a number with a decimal point, or one with its error as in 12.5 +- 3")
    return numbers[0], numbers[1]


def _number_or_path(text: str, limit: float, expected: str) -> str | float:
    value = as_float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    # A number with a decimal comma or a unit is no file's name.
    if math.isnan(value) and not re.fullmatch(r"[-+\u2212]?[\d.]+(,\d+|\s.*)", text):
        return path(text)
    if not abs(value) <= limit:
        raise ValueError(f"a file, or {expected} from {-limit:g} to {limit:g}, with a decimal point and no unit")
    return value


def leakage(text: str) -> str | float:
    return _number_or_path(text, MAX_LEAKAGE, "a share of Stokes I")


def stokes_i_index(text: str) -> str | float:
    return _number_or_path(text, MAX_INDEX, "a spectral index")


def ionosphere(text: str) -> str | float:
    return _number_or_path(text, _MAX_IONOSPHERE_RADM2, "an RM in rad/m2")


def spectral_index(text: str) -> str | float:
    if text.lower() in ("free", "auto"):  # parsets of 0.1.0 hold auto
        return "free"
    if not abs(as_float(text)) <= 5:
        raise ValueError("free, or a number from -5 to 5")
    return as_float(text)


def scheduler(text: str) -> str:
    return text if "://" in text or re.fullmatch(r"[\w.-]+:\d+", text) else path(text)
