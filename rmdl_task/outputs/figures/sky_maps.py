"""Maps on the sky, drawn with APLpy."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import aplpy
import numpy as np
from astropy import log as astropy_log
from astropy import units
from astropy.io import fits
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from ...inputs.cubes.sky import SkyGrid
from ..maps import Maps
from ..vectors import field_vectors
from .saving import DEPTH_LABEL, Gallery, flux_scale, new_figure

_SIDE_PIXELS = 1200
_VECTORS_A_SIDE = 70
_MASK_SIGMA = 3
_HOURS_MINUTES_SECONDS = ("\u02b0", "\u1d50", "\u02e2")  # raised letters; the default ones are slow mathtext


def beam_angle_deg(grid: SkyGrid, position_angle_deg: float) -> float:
    """Anticlockwise from the pixel +y axis, which is where APLpy measures from, though a header means north."""
    angle = np.radians(position_angle_deg)
    x, y = np.linalg.solve(grid.east_north_deg(), [np.sin(angle), np.cos(angle)])
    return float(np.degrees(np.arctan2(-x, y)))


class Atlas:
    """Draws a run's maps, thinned to the size of a figure."""

    def __init__(self, gallery: Gallery, maps: Maps) -> None:
        self.gallery, self.maps = gallery, maps
        self.wcs = maps.grid.thinned(maps.step_for(_SIDE_PIXELS))

    def __getitem__(self, name: str) -> np.ndarray:
        return self.maps.overview(name, _SIDE_PIXELS)

    def panel(
        self,
        values: np.ndarray,
        label: str,
        colours: str,
        low: float,
        high: float,
        on: tuple[Figure, list[float]] | None = None,
        **stretch: Any,
    ) -> tuple[Figure, aplpy.FITSFigure]:
        """In a figure of its own, or `on` this one, at its shares left, bottom, width and height."""
        (figure, place), header, grid = (
            on or (new_figure(7, 6, layout=None), (1, 1, 1)),
            self.maps.header,
            self.maps.grid,
        )
        image = fits.PrimaryHDU(values, self.wcs.to_header())
        panel = aplpy.FITSFigure(image, figure=figure, subplot=place, auto_refresh=False)
        panel.show_colorscale(vmin=low, vmax=high if high > low else low + 1, cmap=colours, **stretch)
        panel.set_nan_color("#d9d9d9")
        panel.add_colorbar(axis_label_text=label, pad=0.1)
        panel.ticks.set_color("black")
        if grid.on_sky:
            # APLpy would name the sides as for an upright image, whichever coordinate's numbers they carry.
            turn = abs(np.sin(np.radians(beam_angle_deg(grid, 0))))
            for axis, side in zip((self.wcs.wcs.lng, self.wcs.wcs.lat), "lb" if turn > 0.72 else "bl", strict=True):
                panel.ax.coords[axis].set_ticklabel_position(side)
                panel.ax.coords[axis].set_axislabel_position(side)
            if (longitude := panel.ax.coords[self.wcs.wcs.lng]).get_format_unit() == units.hourangle:
                longitude.set_separator(_HOURS_MINUTES_SECONDS)
            if turn > 0.05:
                panel.ax.coords.grid(color="grey", alpha=0.5, linestyle=":")
            if "BMAJ" in header:
                angle = beam_angle_deg(grid, header["BPA"])
                panel.add_beam(
                    major=header["BMAJ"], minor=header["BMIN"], angle=angle, facecolor="white", edgecolor="black"
                )
        return figure, panel

    def draw(
        self,
        name: str,
        values: np.ndarray,
        label: str,
        colours: str,
        caption: str,
        limits: tuple[float, float] | None = None,
    ) -> None:
        if np.isfinite(values).any():
            low, high = limits or (0, np.nanpercentile(values, 98))
            self.gallery.save(name, self.panel(values, label, colours, low, high)[0], caption)

    def draw_vectors(self, beam_pixels: float) -> None:
        name, words = ("stokes_i_mean", "Stokes I") if "stokes_i_mean" in self.maps else ("snr", "Polarised S/N")
        values = self[name]
        if not np.isfinite(values).any():
            return
        low, middle, high = np.nanpercentile(values, [5, 84, 99.9])
        factor, unit = flux_scale(high, self.maps.header["BUNIT"]) if name == "stokes_i_mean" else (1.0, "")
        low, middle, high = factor * low, factor * middle, factor * max(high, low + 8 * (middle - low))
        stretch: dict[str, Any] = (
            {"stretch": "arcsinh", "vmid": low + max(2 * (middle - low), (high - low) / 100)} if high > low else {}
        )
        figure, panel = self.panel(
            factor * values, f"{words} ({unit})" if unit else words, "Blues", low, high, **stretch
        )
        vectors = field_vectors(self.maps, max(1, round(beam_pixels), max(self.maps.shape) // _VECTORS_A_SIDE))
        ends = np.stack([np.stack(self.wcs.world_to_pixel(end), 1) for end in (vectors.start, vectors.end)], 1)
        panel.ax.add_collection(LineCollection(list(ends), colors="#ff7f0e", linewidths=1.1), autolim=False)
        self.gallery.save(
            "b_vectors", figure, f"{words}, with the direction of the magnetic field where it is known to 20 degrees."
        )


def _draw_rm(atlas: Atlas, total_excess: float | None) -> None:
    names = ("unet_rm_residual", "unet_rm", "rmclean_rm_residual", "phiPeakPIfit_rm2")
    name = next(name for name in names if name in atlas.maps)
    rm, label = atlas[name], "Residual RM" if "residual" in name else "RM"
    caption = f"{label} ({name})."
    if total_excess is not None:
        rm = np.where(atlas["stokes_i_mean"] > _MASK_SIGMA * total_excess * atlas["noise"], rm, np.nan)
        caption += f" Only pixels with Stokes I above {_MASK_SIGMA} sigma are shown."
    centre = 0 if "residual" in name else np.nanmedian(rm)
    reach = np.nanpercentile(np.abs(rm - centre), 95)
    atlas.draw("rm", rm, f"{label} ({DEPTH_LABEL})", "Spectral_r", caption, (centre - reach, centre + reach))


@contextmanager
def quietly() -> Iterator[None]:
    """Without APLpy's notes and warnings."""
    level = astropy_log.level
    astropy_log.setLevel("ERROR")
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        astropy_log.setLevel(level)


def draw_maps(gallery: Gallery, maps: Maps, beam_pixels: float, total_excess: float | None) -> None:
    """`total_excess` is the noise of Stokes I over that of Q and U."""
    with quietly():
        atlas = Atlas(gallery, maps)
        if "unet_rm" in maps or "phiPeakPIfit_rm2" in maps:
            if maps.grid.on_sky:
                atlas.draw_vectors(beam_pixels)
            _draw_rm(atlas, total_excess)
        if "unet_frac_pol" in maps:
            atlas.draw(
                "frac_pol",
                atlas["unet_frac_pol"],
                "Fractional polarisation",
                "viridis",
                "Fractional polarisation of the brightest component.",
            )
        if "cnn_p_complex" in maps:
            atlas.draw(
                "complexity",
                atlas["cnn_p_complex"],
                "P(Faraday-complex)",
                "plasma",
                "Probability that the spectrum is Faraday-complex.",
                (0, 1),
            )
        if "unet_fwhm" in maps:
            atlas.draw(
                "width",
                atlas["unet_fwhm"],
                f"FWHM ({DEPTH_LABEL})",
                "cividis",
                "Width in Faraday depth of the brightest component.",
            )
