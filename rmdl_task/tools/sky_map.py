"""`rmdl_tools map`: one product of a finished run as a figure for a paper. It needs only the run's products."""

from pathlib import Path

import matplotlib
import numpy as np

from ..errors import InputError
from ..outputs.figures.atlas import Atlas, quietly
from ..outputs.figures.saving import save_for_print
from ..outputs.maps import Maps
from ..outputs.products import PRODUCTS
from ..outputs.vectors import has_angles
from .own_files import writing_into


def _opened(out_dir: Path, prefix: str, name: str, box: list[int] | None) -> Maps:
    if not (out_dir / f"{prefix}noise.fits").exists():
        raise InputError(f"{out_dir} holds no maps: there is no {prefix}noise.fits. Check the folder and --prefix.")
    maps = Maps(out_dir, prefix)
    if name not in (made := [name for name, product in PRODUCTS.items() if not product.axis and name in maps]):
        raise InputError(f"The run has no map {name!r}. It has {', '.join(made)}.")
    x_min, y_min, x_max, y_max = box or (0, 0, maps.shape[1] - 1, maps.shape[0] - 1)
    if not (0 <= x_min <= x_max < maps.shape[1] and 0 <= y_min <= y_max < maps.shape[0]):
        raise InputError(
            f"--box must be x_min y_min x_max y_max within the map, whose last pixel is x = {maps.shape[1] - 1}, "
            f"y = {maps.shape[0] - 1}."
        )
    return Maps(out_dir, prefix, (slice(y_min, y_max + 1), slice(x_min, x_max + 1)))


def draw_map(
    out_dir: Path,
    prefix: str,
    name: str,
    output: Path,
    box: list[int] | None = None,
    limits: tuple[float, float] | None = None,
    colours: str = "",
    contours: bool = True,
    vectors: bool = False,
) -> str:
    """Writes the figure, and returns the facts for its caption.

    Args:
        box: x_min, y_min, x_max and y_max, in pixels of the products from 0, ends included.
        limits: The ends of the colour bar, in the product's unit.
        colours: One of matplotlib's colour maps.
    """
    atlas = Atlas(_opened(out_dir, prefix, name, box))
    if limits and not -np.inf < limits[0] < limits[1] < np.inf:
        raise InputError("--range must be two numbers, the lower first.")
    if colours and colours not in matplotlib.colormaps:
        raise InputError(f"--colours {colours} is none of matplotlib's colour maps. Try viridis or RdBu_r.")
    if vectors and not (atlas.grid.on_sky and has_angles(atlas.maps)):
        raise InputError("--vectors needs images with a sky WCS, and a run of the unet or rmclean stage.")
    if not (layer := atlas.layer(name, limits=limits, colours=colours)):
        raise InputError(f"{name} is blank{' within --box' * bool(box)}, so there is nothing to draw.")
    with quietly():
        figure = atlas.panel(layer, None, contours, vectors)
        with writing_into(output.parent, f"--output {output}") as drafts:
            save_for_print(figure, drafts / output.name)
        return atlas.notes(contours, vectors)
