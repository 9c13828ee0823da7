"""DS9 and CRTF region files, as their programs write them, read through `regions`."""

import re
import warnings
from pathlib import Path
from typing import Any

from astropy.wcs.utils import wcs_to_celestial_frame

from .cubes.sky import SkyGrid
from .text_table import read_lines

_BY_ENDING = {".reg": "ds9", ".ds9": "ds9", ".crtf": "crtf"}
_BY_FIRST_LINE = {b"# Region file format: DS9": "ds9", b"#CRTF": "crtf"}
_POINT_STYLE = re.compile(r"(?m)(?:^|(?<=;))\s*(?:cross|x|circle|box|boxcircle|diamond|arrow) +(?=point\b)")
_PHYSICAL = re.compile(r"(?im)^\s*physical\b")
_DS9_TEXT = re.compile(r"""\btext\s*=\s*(?:\{([^}\n]*)\}|"([^"\n]*)"|'([^'\n]*)')""")
_CRTF_SHAPE = re.compile(r"([+-]?)\s*(ann\s+)?([a-z]+)\s*(\[[^=]*\])(.*)", re.IGNORECASE)
_CRTF_LABEL = re.compile(r"""\blabel\s*=\s*(?:"([^"]*)"|'([^']*)'|([^,]*))""")
_CRTF_FRAME = re.compile(r"""\bcoord\s*=\s*["']?(\w+)""")


def region_format(path: Path) -> str | None:
    """Its name in `regions`, or None if the file is no region file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        first = file.read(100)
    marked = (kind for mark, kind in _BY_FIRST_LINE.items() if mark in first.split(b"\n")[0])
    return next(marked, _BY_ENDING.get(path.suffix.lower()))


def _quoted(match: re.Match | None) -> str:
    return "".join(filter(None, match.groups())).strip() if match else ""


def _read_ds9(lines: list[str], physical_is_image: bool) -> list[Any]:
    from regions import Regions

    texts: list[str] = []

    def numbered(match: re.Match) -> str:
        """`regions` would make 7 of 007, and end a line at a semicolon in quotes."""
        texts.append(_quoted(match))
        return f"text={{t{len(texts) - 1}}}"

    # DS9 also takes a point's style before the word. Its default frame is physical.
    text = _POINT_STYLE.sub("", _DS9_TEXT.sub(numbered, "\n".join(lines)))
    found = list(Regions.parse(f"image\n{_PHYSICAL.sub('image', text)}" if physical_is_image else text, "ds9"))
    for region in found:
        mark = str(getattr(region, "text", "") or region.meta.get("text") or "")
        region.meta["label"] = texts[int(mark[1:])] if re.fullmatch(r"t\d+", mark) else mark
    return found


def _read_crtf(lines: list[str], grid: SkyGrid | None) -> list[Any]:
    """Only shapes and frames go to `regions`, which cuts labels short, and refuses some of CARTA's styles."""
    from regions import Regions

    frame, found = wcs_to_celestial_frame(grid.wcs).name if grid and grid.on_sky else "image", []
    for line in map(str.strip, lines):
        if line.startswith("global"):
            frame = _quoted(_CRTF_FRAME.search(line)) or frame
        elif line and not line.startswith("#"):
            if not (match := _CRTF_SHAPE.fullmatch(line)):
                raise ValueError(f"{line[:80]!r} is no region")
            sign, annotation, kind, numbers, rest = match.groups()
            if "pix" in numbers and re.search(
                r"\d(arc|deg|rad|['\":h])", re.sub(r",[^][]*(deg|rad)\s*]$", "", numbers)
            ):
                raise ValueError(f"{line[:80]!r} mixes pixels with units on the sky")
            own = "image" if "pix" in numbers else _quoted(_CRTF_FRAME.search(_CRTF_LABEL.sub("", rest))) or frame
            if own == "image" and "pix" not in numbers:
                raise ValueError(f"{line[:80]!r} is not in pixels, and names no frame")
            # `regions` would take the width of a box in right ascension for one on the sky.
            shape = {"box": "line", "vector": "line"}.get(kind.lower(), kind.lower())
            (region,) = Regions.parse(f"{sign}{shape} {''.join(numbers.split())} coord={own}", "crtf")
            region.meta["label"] = _quoted(_CRTF_LABEL.search(rest)) or getattr(region, "text", "")
            region.meta["type"] = "ann" if annotation else kind.lower()
            found.append(region)
    return found


def read_regions(path: Path, grid: SkyGrid | None, physical_is_image: bool = False) -> list[Any]:
    """The regions in their order, each with its text in `meta["label"]`.

    A CRTF region has its own word in `meta["type"]`, or "ann"; a box comes as its diagonal. One that names no frame is
    in that of `grid`. DS9's physical pixels are those of an image without LTV cards, as radio images are; a list of
    sources may come from any other. Raises `ValueError` for any line that cannot be read.
    """
    from regions.io.crtf.core import CRTFRegionParserError

    lines = read_lines(path)
    if any("\0" in line for line in lines):
        raise ValueError("it is not UTF-8 text")
    try:
        with warnings.catch_warnings(action="error"):
            found = _read_crtf(lines, grid) if region_format(path) == "crtf" else _read_ds9(lines, physical_is_image)
    except (Warning, CRTFRegionParserError, TypeError, KeyError, IndexError) as error:
        raise ValueError(str(error).removesuffix(", skipping.")) from error
    if not found:
        raise ValueError("it holds no regions")
    return found
