"""`rmdl_tools map`: one product of a finished run as a figure for a paper. It needs only the run's products."""

from dataclasses import dataclass, replace
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from ..errors import InputError
from ..outputs.cube_cuts import DepthRange, strip_of
from ..outputs.figures.atlas import Atlas, quietly
from ..outputs.figures.layers import layer_of
from ..outputs.figures.saving import DEPTH_LABEL, save_for_print
from ..outputs.figures.strip import strip_figure
from ..outputs.maps import Maps
from ..outputs.products import PRODUCTS
from ..outputs.vectors import has_angles
from .own_files import writing_into

_SHOWN_SHARE = 0.15  # of a strip's brightest depth: by default it shows the depths that reach this, and a margin


@dataclass(frozen=True)
class Look:
    """The options of the command. Pixels are those of the products, counted from 0."""

    box: list[int] | None = None  # x_min, y_min, x_max and y_max, ends included
    limits: tuple[float, float] | None = None  # the ends of the colour bar, in the product's unit
    colours: str = ""  # one of matplotlib's colour maps
    contours: bool = True
    vectors: bool = False
    depths_radm2: list[float] | None = None  # of a cube: one, or the ends of a range
    combination: str = "peak"  # of the planes in that range
    strip: list[float] | None = None  # x and y of its start, and of its end
    width: int = 1  # of the strip


def _opened(out_dir: Path, prefix: str, name: str) -> Maps:
    if not (out_dir / f"{prefix}noise.fits").exists():
        raise InputError(f"{out_dir} holds no maps: there is no {prefix}noise.fits. Check the folder and --prefix.")
    maps = Maps(out_dir, prefix)
    if name not in (made := [name for name in PRODUCTS if name in maps]):
        advice = f" Run it with write_cubes = [{name}]." * (name in PRODUCTS and "cubes" in PRODUCTS[name].needs)
        raise InputError(f"The run has no map {name!r}.{advice} It has {', '.join(made)}.")
    return maps


def _outside(option: str, maps: Maps) -> InputError:
    return InputError(f"{option} within the map, whose last pixel is x = {maps.shape[1] - 1}, y = {maps.shape[0] - 1}.")


def _planes(depths_radm2: np.ndarray, asked: list[float] | None) -> slice:
    """From the plane that is nearest to the first depth to that nearest to the last; or else all."""
    if not asked:
        return slice(0, len(depths_radm2))
    low, high, half_step = asked[0], asked[-1], (depths_radm2[1] - depths_radm2[0]) / 2
    if len(asked) > 2 or not depths_radm2[0] - half_step <= low <= high <= depths_radm2[-1] + half_step:
        raise InputError(
            f"--depth must be one depth, or two with the lower first, from {depths_radm2[0]:g} to "
            f"{depths_radm2[-1]:g} rad/m2."
        )
    first, last = (int(np.abs(depths_radm2 - depth).argmin()) for depth in (low, high))
    return slice(first, last + 1)


def _depth_title(depths_radm2: np.ndarray, combination: str) -> str:
    low, high = (f"{round(depth, 6):.4g}".replace("-", "\u2212") for depth in depths_radm2[[0, -1]])
    words = f"{combination.capitalize()} from {low} to {high}" if len(depths_radm2) > 1 else f"Faraday depth {low}"
    return f"{words} {DEPTH_LABEL}"


def _sky_figure(maps: Maps, name: str, look: Look) -> tuple[Figure, str]:
    x_min, y_min, x_max, y_max = look.box or (0, 0, maps.shape[1] - 1, maps.shape[0] - 1)
    if not (0 <= x_min <= x_max < maps.shape[1] and 0 <= y_min <= y_max < maps.shape[0]):
        raise _outside("--box must be x_min y_min x_max y_max", maps)
    part, title = (maps.folder, maps.prefix, (slice(y_min, y_max + 1), slice(x_min, x_max + 1))), ""
    if PRODUCTS[name].axis:
        planes = _planes(depths := maps.depths_radm2(name), look.depths_radm2)
        atlas, title = (
            Atlas(DepthRange(*part, planes, look.combination)),
            _depth_title(depths[planes], look.combination),
        )
    else:
        atlas = Atlas(Maps(*part))
    if look.vectors and not (atlas.grid.on_sky and has_angles(atlas.maps)):
        raise InputError("--vectors needs images with a sky WCS, and a run of the unet or rmclean stage.")
    if not (layer := atlas.layer(name, limits=look.limits, colours=look.colours)):
        raise InputError(f"{name} is blank{' within --box' * bool(look.box)}, so there is nothing to draw.")
    figure = atlas.panel(replace(layer, title=title), None, look.contours, look.vectors)
    return figure, atlas.notes(look.contours, look.vectors)


def _with_emission(values: np.ndarray) -> slice:
    """The depths of a strip (depth, position) that hold its emission, and half as many again to either side."""
    peak = np.fmax.reduce(np.abs(values), 1)
    first, last = np.flatnonzero(peak >= _SHOWN_SHARE * peak.max())[[0, -1]]
    margin = 1 + (last - first) // 2
    return slice(max(0, first - margin), last + margin + 1)


def _strip_figure(maps: Maps, name: str, look: Look) -> tuple[Figure, str]:
    ends, grid = np.array(look.strip, float).reshape(2, 2), maps.grid
    if look.box or look.vectors:
        raise InputError("--box and --vectors apply to maps of the sky. Leave them out with --strip.")
    if not grid.holds(*ends.T).all() or (ends[0] == ends[1]).all():
        raise _outside("--strip must be x and y of two different pixels", maps)
    if not 1 <= look.width <= max(maps.shape):
        raise InputError(f"--width must be from 1 to {max(maps.shape)} pixels.")
    planes = _planes(depths := maps.depths_radm2(name), look.depths_radm2)
    if planes.stop - planes.start < 2:
        raise InputError("With --strip, --depth must be the two ends of a range.")
    values, (x, y) = strip_of(maps, name, planes, ends, look.width)
    if not np.isfinite(values).any():
        raise InputError(f"{name} is blank along --strip, so there is nothing to draw.")
    shown = slice(None) if look.depths_radm2 else _with_emission(values)
    layer = layer_of(name, values[shown], np.ones(1, bool), maps.header["BUNIT"], look.limits, look.colours)
    offsets, places = np.hypot(x - x[0], y - y[0]), [f"pixel {x[at]:g} {y[at]:g}" for at in (0, -1)]
    if grid.on_sky:
        where = grid.position(x, y)
        offsets = np.r_[0, where[:-1].separation(where[1:]).arcsec.cumsum()]
        places = [f"ICRS {text}" for text in where[[0, -1]].to_string("hmsdms", precision=1)]
    notes = f"The strip runs from {places[0]} to {places[1]}."
    notes += f" It is the mean over a width of {look.width} pixels." * (look.width > 1)
    return strip_figure(layer, depths[planes][shown], offsets, grid.on_sky), notes


def draw_map(out_dir: Path, prefix: str, name: str, output: Path, look: Look) -> str:
    """Writes the figure, and returns the facts for its caption."""
    maps = _opened(out_dir, prefix, name)
    if look.limits and not -np.inf < look.limits[0] < look.limits[1] < np.inf:
        raise InputError("--range must be two numbers, the lower first.")
    if look.colours and look.colours not in matplotlib.colormaps:
        raise InputError(f"--colours {look.colours} is none of matplotlib's colour maps. Try viridis or RdBu_r.")
    if (look.depths_radm2 or look.strip) and not PRODUCTS[name].axis:
        raise InputError(f"--depth and --strip need a cube, such as FDF_clean_tot, but {name} is a map.")
    with quietly():
        figure, notes = (_strip_figure if look.strip else _sky_figure)(maps, name, look)
        with writing_into(output.parent, f"--output {output}") as drafts:
            save_for_print(figure, drafts / output.name)
    return notes
