"""A strip through a cube: Faraday depth against position."""

import numpy as np
from matplotlib.figure import Figure

from .layers import Layer
from .saving import DEPTH_LABEL, angle_scale, new_figure


def strip_figure(layer: Layer, depths_radm2: np.ndarray, offsets: np.ndarray, on_sky: bool) -> Figure:
    """The layer's values are (depth, position). `offsets` (position) are in arcsec `on_sky`, and else in pixels."""
    factor, unit = angle_scale(offsets[-1]) if on_sky else (1.0, "pixels")
    figure = new_figure(7.5, 4.5)
    axes = figure.subplots()
    style = {"cmap": layer.colours, "norm": layer.norm, "shading": "nearest", "rasterized": True}
    mesh = axes.pcolormesh(factor * offsets, depths_radm2, layer.values, **style)  # type: ignore[arg-type]
    figure.colorbar(mesh, ax=axes, label=layer.label, extend=layer.clipped, ticks=layer.ticks, format="{x:g}")
    axes.set(xlabel=f"Distance along the strip ({unit})", ylabel=f"Faraday depth ({DEPTH_LABEL})")
    return figure
