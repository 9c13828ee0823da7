"""DS9 and CRTF region files, as their programs write them, given to `regions` one shape at a time."""

import logging
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from astropy.wcs.utils import wcs_to_celestial_frame

from .cubes.sky import SkyGrid
from .region_sectors import PANDAS, Cut, panda_cells
from .text_table import read_lines

log = logging.getLogger(__name__)
_BY_ENDING = {".reg": "ds9", ".ds9": "ds9", ".crtf": "crtf"}
_BY_FIRST_LINE = {b"# Region file format: DS9": "ds9", b"#CRTF": "crtf"}
_NO_AREA = {"line", "polyline", "segment", "vector", "text", "ruler", "compass", "projection"}
_DS9_FRAME = re.compile(
    r"(?i)image|physical|linear|detector|amplifier|tile|wcs\w?|icrs|fk[45]|[jb]\d+|galactic|ecliptic"
)
# DS9 also takes a point's style before the word.
_DS9_SHAPE = re.compile(r"(?i)([+-]?)\s*(?:[a-z]+ +(?=point\b))?((?:ann +)?[a-z]+)[\s(]*([^#)|]*)[^#]*(#.*)?")
_DS9_STATEMENT = re.compile(r"""(?:\{[^}]*\}|=\s*(?:"[^"]*"|'[^']*')|[^;])+""")  # a text may hold a semicolon
_DS9_TEXT = re.compile(r"""\btext\s*=\s*(?:\{([^}\n]*)\}|"([^"\n]*)"|'([^'\n]*)')""")
_CRTF_SHAPE = re.compile(r"([+-]?)\s*(ann\s+)?([a-z]+)\s*(\[[^=]*\]|\[.*)(.*)", re.IGNORECASE)
_CRTF_LABEL = re.compile(r"""\blabel\s*=\s*(?:"([^"]*)"|'([^']*)'|([^,]*))""")
_CRTF_FRAME = re.compile(r"""\bcoord\s*=\s*["']?(\w+)""")


def region_format(path: Path) -> str | None:
    """Returns "ds9" or "crtf", or None if the file is no region file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        first = file.read(100)
    marked = (kind for mark, kind in _BY_FIRST_LINE.items() if mark in first.split(b"\n")[0])
    return next(marked, _BY_ENDING.get(path.suffix.lower()))


def _quoted(match: re.Match | None) -> str:
    return "".join(filter(None, match.groups())).strip() if match else ""


def _parse(text: str, kind: str, line: str) -> list[Any]:
    """Parses one shape, of which `regions` may make several rings. `line` is what a message shows."""
    from regions import Regions
    from regions.io.crtf.core import CRTFRegionParserError

    try:
        if re.search(r"(?i)(?<![a-z])(nan|inf)|e\+?(\d\d)", re.sub(r"[eE]\+?0", "e", text)):
            raise ValueError("its numbers must be finite, and under 1e10")
        with warnings.catch_warnings(action="error"):
            return list(Regions.parse(text, kind))
    except (Warning, CRTFRegionParserError, ValueError, TypeError, KeyError, IndexError) as error:
        raise ValueError(f"in {line[:80]!r}, {str(error).removesuffix(', skipping.').rstrip('.')}") from error


def _is_zero(size: str) -> bool:
    return bool(re.fullmatch(r"[0.]+\D*", size))


def _ds9_shapes(kind: str, numbers: list[str]) -> list[tuple[str, list[str]]]:
    """The shape; or, if it has rings that start from size 0, a filled shape and the other rings."""
    step = 1 if kind == "annulus" else 2
    centre, sizes, angle = numbers[:2], numbers[2 : len(numbers) + 1 - step], numbers[-1:] * (step - 1)
    if kind not in ("annulus", "ellipse", "box") or len(sizes) < 2 * step or not all(map(_is_zero, sizes[:step])):
        return [(kind, numbers)]
    filled = kind.replace("annulus", "circle"), centre + sizes[step : 2 * step] + angle
    return [filled, *[(kind, centre + sizes[step:] + angle)] * (len(sizes) > 2 * step)]


def _ds9_parts(kind: str, numbers: list[str], line: str) -> list[tuple[str, list[str], Cut | None]]:
    """Shapes that `regions` knows, each with the sector of it that is meant, if it comes from a panda."""
    try:
        cells: list = list(panda_cells(kind, numbers)) if kind in PANDAS else [(numbers, None)]
    except ValueError as error:
        raise ValueError(f"in {line[:80]!r}, {error}") from error
    return [(*shape, cut) for values, cut in cells for shape in _ds9_shapes(PANDAS.get(kind, kind), values)]


def _read_ds9(lines: list[str], physical_is_image: bool) -> Iterator[Any]:
    """Yields each region, or None for one without an area."""
    # Only shapes and frames go to `regions`, which would read the label 007 as 7.
    frame, label = "physical", ""  # DS9's default
    statements = (part for line in lines if not line.lstrip().startswith("#") for part in _DS9_STATEMENT.findall(line))
    for line in filter(None, map(str.strip, statements)):
        if _DS9_FRAME.fullmatch(word := line.partition("#")[0].strip()):
            frame = word.lower()
        elif not re.match(r"(?i)#|global|composite", line):
            if not (match := _DS9_SHAPE.fullmatch(line)):
                raise ValueError(f"{line[:80]!r} is no region")
            sign, kind, numbers, style = match[1], match[2].lower(), match[3].replace(",", " ").split(), match[4] or ""
            if kind in _NO_AREA or kind.startswith("ann "):
                yield None
                continue
            shape_frame = "image" if frame == "physical" and physical_is_image else frame
            included = sign != "-" and not re.search(r"\binclude\s*=\s*0", _DS9_TEXT.sub("", style))
            # DS9 writes a panda with uneven steps as a line for each cell, and only the first has its text.
            label = label if re.search(r"panda\s*=\s*ignore", style) else _quoted(_DS9_TEXT.search(line))
            for shape, values, cut in _ds9_parts(kind, numbers, line):
                for region in _parse(f"{shape_frame}\n{shape}({','.join(values)})", "ds9", line):
                    region.meta.update(label=label, include=included)
                    region.cut = cut
                    yield region


def _read_crtf(lines: list[str], grid: SkyGrid | None) -> Iterator[Any]:
    """Yields each region, or None for one without an area."""
    # Only shapes and frames go to `regions`, which cuts labels short and refuses some of CARTA's styles.
    frame = wcs_to_celestial_frame(grid.wcs).name if grid and grid.on_sky else "image"
    for line in map(str.strip, lines):
        if line.startswith("global"):
            frame = _quoted(_CRTF_FRAME.search(line)) or frame
        elif line and not line.startswith("#"):
            if not (match := _CRTF_SHAPE.fullmatch(line)):
                raise ValueError(f"{line[:80]!r} is no region")
            sign, annotation, kind, numbers, rest = match.groups()
            if (kind := kind.lower()) in _NO_AREA:
                yield None
                continue
            if "pix" in numbers and re.search(
                r"\d(arc|deg|rad|['\":h])", re.sub(r",[^][]*(deg|rad)\s*]$", "", numbers)
            ):
                raise ValueError(f"{line[:80]!r} mixes pixels with units on the sky")
            shape_frame = (
                "image" if "pix" in numbers else _quoted(_CRTF_FRAME.search(_CRTF_LABEL.sub("", rest))) or frame
            )
            if shape_frame == "image" and "pix" not in numbers:
                raise ValueError(f"{line[:80]!r} is not in pixels, and names no frame")
            # `regions` would take the width of a box in right ascension for one on the sky.
            shape, numbers = "line" if kind == "box" else kind, "".join(numbers.split())
            if kind == "annulus" and (radii := re.fullmatch(r"(.*)\[(.*),(.*)\]\]", numbers)) and _is_zero(radii[2]):
                shape, numbers = "circle", f"{radii[1]}{radii[3]}]"
            (region,) = _parse(f"{sign}{shape} {numbers} coord={shape_frame}", "crtf", line)
            region.meta.update(label=_quoted(_CRTF_LABEL.search(rest)), type="ann" if annotation else kind)
            yield region


def read_regions(path: Path, grid: SkyGrid | None, physical_is_image: bool = False) -> list[Any]:
    """Reads the regions in their order, without lines and texts, each with its own text in `meta["label"]`.

    A cell of a DS9 panda comes as its whole ring, with a `Cut` in its `cut`. A CRTF region has its own word in
    `meta["type"]`, or "ann"; a box comes as its diagonal. One that names no frame is in that of `grid`. DS9's physical
    pixels are those of an image without LTV cards, as radio images are; a list of sources may come from any other.
    Raises `ValueError` for any line that cannot be read.
    """
    lines = read_lines(path)
    marks = list(_read_crtf(lines, grid) if region_format(path) == "crtf" else _read_ds9(lines, physical_is_image))
    if not (regions := [region for region in marks if region is not None]):
        raise ValueError("it holds only lines and texts, which have no area" if marks else "it holds no regions")
    if len(regions) < len(marks):
        log.info("%s: %d lines and texts have no area, and are skipped.", path.name, len(marks) - len(regions))
    return regions
