"""The maps of each pixel alone and the pooled ones, side by side."""

from typing import NamedTuple

import numpy as np

from ..maps import Maps
from .saving import DEPTH_LABEL, Gallery, flux_scale, new_figure
from .sky_maps import Atlas, quietly

# Inches: a map's side, and the room to its left, below, to its right and above, for labels and a colour bar.
_SIDE, _LEFT, _BELOW, _RIGHT, _ABOVE = 4.4, 1.15, 0.65, 1.15, 0.35


class _Panel(NamedTuple):
    title: str
    values: np.ndarray
    label: str
    colours: str
    limits: tuple[float, float]


def _side_by_side(atlas: Atlas, name: str, panels: tuple[_Panel, _Panel], caption: str) -> None:
    width, height = 2 * (_LEFT + _SIDE + _RIGHT), _BELOW + _SIDE + _ABOVE
    figure = new_figure(width, height, layout=None)
    for column, each in enumerate(panels):
        place = [column / 2 + _LEFT / width, _BELOW / height, _SIDE / width, _SIDE / height]
        atlas.panel(each.values, each.label, each.colours, *each.limits, on=(figure, place))[1].ax.set_title(each.title)
    atlas.gallery.save(name, figure, caption)


def _compare(atlas: Atlas, product: str, label: str, colours: str, limits: tuple[float, float]) -> None:
    own, pooled = (
        _Panel(title, atlas[f"{stage}_{product}"], label, colours, limits)
        for title, stage in (("Each pixel alone", "unet"), ("Pooled", "pool"))
    )
    caption = f"unet_{product}, and pool_{product}, in which faint pixels are measured with their neighbours."
    _side_by_side(atlas, f"pool_{product.removesuffix('_residual')}", (own, pooled), caption)


def draw_pooled(gallery: Gallery, maps: Maps) -> None:
    with quietly():
        atlas, residual = Atlas(gallery, maps), "pool_rm_residual" in maps
        product, label = ("rm_residual", "Residual RM") if residual else ("rm", "RM")
        if not np.isfinite(rm := atlas[f"pool_{product}"]).any():
            return
        centre = 0 if residual else np.nanmedian(rm)
        reach = np.nanpercentile(np.abs(rm - centre), 95)
        _compare(atlas, product, f"{label} ({DEPTH_LABEL})", "Spectral_r", (centre - reach, centre + reach))
        if "pool_frac_pol" in maps and np.isfinite(fraction := atlas["pool_frac_pol"]).any():
            _compare(atlas, "frac_pol", "Fractional polarisation", "viridis", (0, np.nanpercentile(fraction, 98)))
        high = np.nanpercentile(intensity := atlas["pool_pol_int"], 90)
        factor, unit = flux_scale(high, maps.header["BUNIT"])
        panels = (
            _Panel("Pooled intensity", factor * intensity, f"P ({unit})" if unit else "P", "magma", (0, factor * high)),
            _Panel("Resolution reached", atlas["pool_scale"], "Beams", "cividis", (1, 4)),
        )
        _side_by_side(atlas, "pool_scale", panels, "pool_pol_int, and the resolution of all pooled maps, pool_scale.")
