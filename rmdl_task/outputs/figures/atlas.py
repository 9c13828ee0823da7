"""A run's maps at the size of a figure, and a panel of any of them with its contours, beam, scale bar and vectors."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import aplpy
import numpy as np
from astropy import log as astropy_log
from astropy import units
from astropy.io import fits
from matplotlib import patheffects
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy import ndimage

from ...imaging.noise.stokes_i import rms_below_zero
from ..cosmology import kpc_an_arcsec
from ..maps import SECURE_SNR, Maps
from ..vectors import MAX_ANGLE_ERR_DEG, field_vectors
from .layers import Layer, layer_of
from .layout import add_colour_bar
from .saving import HOURS_MINUTES_SECONDS, flux_scale, new_figure

_SIDE_PIXELS = 700  # about those of a panel in a PNG, so that none is dropped in drawing
_CLOSE_UP_PIXELS = 400
_VECTORS_A_SIDE = 48
_PANEL_INCH, _LABELS_INCH = 4.4, (2.3, 0.95)  # a map's longer side; and about what its labels add across and upwards
# Noise reaches the first contour in 1 of 30,000 beams.
_FIRST_CONTOUR_SIGMA, _CONTOUR_RATIO, _MOST_CONTOURS = 4, 3, 8
_LEAST_CONTOURED = 4e-4  # of the panel's area; a contour would hide the colour of a smaller source
_BAR_SHARE = 0.25  # of the panel's width, at most
_BARS_ARCSEC = [round(unit * step, 3) for unit in (0.001, 1, 60, 3600) for step in (1, 2, 5, 10, 20, 30)]
_ANGLE_UNITS = ((3600, "\u00b0"), (60, "\u2032"), (1, "\u2033"), (0.001, " mas"))
_OUTLINE = [patheffects.withStroke(linewidth=2.2, foreground="white")]  # shows on any colour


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


def scale_bar(width_deg: float, redshift: float | None) -> tuple[float, str]:
    """A round length in degrees for a panel of this width, and its label."""
    arcsec = max((bar for bar in _BARS_ARCSEC if bar <= _BAR_SHARE * 3600 * width_deg), default=_BARS_ARCSEC[0])
    label = next(f"{arcsec / size:g}{sign}" for size, sign in _ANGLE_UNITS if arcsec >= size)
    if redshift:
        kpc = kpc_an_arcsec(redshift) * arcsec
        label += f" = {kpc / 1000:.3g} Mpc" if kpc >= 999.5 else f" = {kpc:.3g} kpc"
    return arcsec / 3600, label


class Atlas:
    """A run's maps, binned to at most 700 pixels a side. `atlas[name]` is a product (y, x) in its own unit."""

    def __init__(self, maps: Maps) -> None:
        self.maps, self.grid, self.step = maps, maps.grid, maps.step_for(_SIDE_PIXELS)
        self.wcs, self.flux_unit = self.grid.thinned(self.step), maps.header["BUNIT"]
        self.wcs.wcs.crpix -= (self.step - 1) / 2 / self.step  # a block's middle, and not its first pixel
        self._binned: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._binned:
            self._binned[name] = self.maps.binned(name, _SIDE_PIXELS)
        return self._binned[name]

    def layer(
        self, name: str, shown: np.ndarray | bool = True, limits: tuple[float, float] | None = None, colours: str = ""
    ) -> Layer | None:
        """A product where it is `shown`, or None if that is all blank. The rest is as for `layer_of`."""
        if not np.isfinite(values := np.where(shown, self[name], np.nan)).any():
            return None
        models = re.search(r"qufit_models = \[(.*?)\]", " ".join(self.maps.header.get("HISTORY", ())))
        names = [model.strip() for model in models[1].split(",")] if models else []
        return layer_of(name, values, self["snr"] > SECURE_SNR, self.flux_unit, limits, colours, names)

    @cached_property
    def stokes_i_sigma(self) -> np.ndarray | None:
        """The rms of Stokes I: that of Q and U, raised to what its negative pixels show."""
        if "stokes_i_mean" not in self.maps:
            return None
        snr = self.maps.overview("stokes_i_mean", _SIDE_PIXELS) / self.maps.overview("noise", _SIDE_PIXELS)
        return self["noise"] * rms_below_zero(snr)

    @cached_property
    def _contours(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Stokes I where it is to be outlined, and the levels."""
        if self.stokes_i_sigma is None or min(self.stokes_i_sigma.shape) < 2:
            return None
        # The noise may be far higher at the edge of a primary beam.
        total = self["stokes_i_mean"]
        island = ndimage.label(total > (_FIRST_CONTOUR_SIGMA - 2) * self.stokes_i_sigma)[0]
        total = total * ((island > 0) & (np.bincount(island.ravel()) >= _LEAST_CONTOURED * total.size)[island])
        levels = _FIRST_CONTOUR_SIGMA * np.nanmedian(self.stokes_i_sigma) * _CONTOUR_RATIO ** np.arange(_MOST_CONTOURS)
        return (total, levels) if (total > levels[0]).any() else None

    def close_up(self) -> "Atlas | None":
        """Of a field that is too large to show its pixels: the part that holds the most polarised emission."""
        if self.step == 1 or not (secure := self["snr"] > SECURE_SNR).any():
            return None
        side = max(1, _CLOSE_UP_PIXELS // self.step)
        crowding = ndimage.gaussian_filter(secure.astype(np.float32), side / 6, mode="constant")
        box = []
        for middle, length in zip(np.unravel_index(crowding.argmax(), secure.shape), self.maps.shape, strict=True):
            start = max(0, min((int(middle) - side // 2) * self.step, length - side * self.step))
            box.append(slice(start, min(length, start + side * self.step)))
        return Atlas(Maps(self.maps.folder, self.maps.prefix, (box[0], box[1])))

    def notes(self, contours: bool = True, vectors: bool = False) -> str:
        """For the caption of such a panel: what it cannot say itself."""
        notes = []
        if contours and self._contours:
            factor, unit = flux_scale(lowest := self._contours[1][0], self.flux_unit)
            first = f"{factor * lowest:.3g} {unit}".strip()
            notes.append(
                f"Contours are Stokes I, from {first} ({_FIRST_CONTOUR_SIGMA} sigma) by factors of {_CONTOUR_RATIO}."
            )
        if vectors:
            notes.append(
                f"Lines show the magnetic field, where its direction is known to {MAX_ANGLE_ERR_DEG:g} degrees."
            )
        if self.step > 1:
            notes.append(f"Each cell stands for {self.step} x {self.step} pixels.")
        if self.grid.on_sky and (redshift := self.maps.header.get("REDSHIFT")):
            notes.append(f"Lengths are at z = {redshift:g}, in the Planck 2018 cosmology.")
        return " ".join(notes)

    @cached_property
    def _east_north_deg(self) -> np.ndarray:
        return self.grid.east_north_deg()

    def _turn_deg(self, position_angle_deg: float) -> float:
        """Anticlockwise from the pixel +y axis, which is where APLpy measures from, though a header means north."""
        angle = np.radians(position_angle_deg)
        x, y = np.linalg.solve(self._east_north_deg, [np.sin(angle), np.cos(angle)])
        return float(np.degrees(np.arctan2(-x, y)))

    def _label_sky(self, panel: aplpy.FITSFigure) -> None:
        # APLpy would name the sides as for an upright image, whichever coordinate's numbers they carry.
        turn, coords, header = abs(np.sin(np.radians(self._turn_deg(0)))), panel.ax.coords, self.maps.header
        for axis, side in zip((self.wcs.wcs.lng, self.wcs.wcs.lat), "lb" if turn > 0.72 else "bl", strict=True):
            coords[axis].set_ticklabel_position(side)
            coords[axis].set_axislabel_position(side)
            coords[axis].set_ticklabel(exclude_overlapping=True)
            coords[axis].display_minor_ticks(False)
        if (longitude := coords[self.wcs.wcs.lng]).get_format_unit() == units.hourangle:
            longitude.set_separator(HOURS_MINUTES_SECONDS)
        if turn > 0.05:
            coords.grid(color="#bbbbbb", linestyle=":", linewidth=0.5)
        length_deg, label = scale_bar(self.maps.shape[1] * self.grid.pixel_deg, header.get("REDSHIFT"))
        panel.add_scalebar(length_deg, label, corner="bottom right", frame=True, color="black", linewidth=2)
        if "BMAJ" in header:
            size = {"major": header["BMAJ"], "minor": header["BMIN"], "angle": self._turn_deg(header["BPA"])}
            panel.add_beam(**size, frame=True, facecolor="grey", edgecolor="black", linewidth=0.3)

    def _add_vectors(self, panel: aplpy.FITSFigure) -> None:
        beam_pixels = self.maps.header.get("BMIN", 0) / self.grid.pixel_deg
        vectors = field_vectors(self.maps, max(1, round(beam_pixels), max(self.maps.shape) // _VECTORS_A_SIDE))
        ends = np.stack([np.stack(self.wcs.world_to_pixel(end), 1) for end in (vectors.start, vectors.end)], 1)
        lines = LineCollection(list(ends), colors="black", linewidths=1.1, path_effects=_OUTLINE, zorder=3)
        panel.ax.add_collection(lines, autolim=False)

    def figure(self, layers: list[Layer], contours: bool = True, vectors: bool = False) -> Figure:
        """Draws these layers side by side, each with its colour bar, and with the contours or vectors asked for."""
        rows, columns = layers[0].values.shape
        width, height = _PANEL_INCH * np.maximum(np.array([columns, rows]) / max(rows, columns), 0.5) + _LABELS_INCH
        figure = new_figure(sum(width + layer.names_inch for layer in layers), height)
        cells = figure.add_gridspec(1, len(layers), width_ratios=[width + layer.names_inch for layer in layers])
        for column, layer in enumerate(layers):
            image = fits.PrimaryHDU(layer.values, self.wcs.to_header())
            panel = aplpy.FITSFigure(image, figure=figure, subplot=(1, len(layers), 1 + column), auto_refresh=False)
            panel.ax.set_subplotspec(cells[column])
            style = {"origin": "lower", "interpolation": "none", "interpolation_stage": "data"}
            shown = panel.ax.imshow(layer.values, layer.colours, layer.norm, **style)
            panel.ax.set_adjustable("box")  # or an oblong field would be padded with what looks like empty sky
            add_colour_bar(panel.ax, shown, layer.label, layer.names, extend=layer.clipped, ticks=layer.ticks)
            panel.ticks.set_color("black")
            panel.ax.set_title(layer.title)
            if contours and self._contours:
                panel.ax.contour(*self._contours, colors="#555555", linewidths=0.45)
            if self.grid.on_sky:
                self._label_sky(panel)
            if vectors:
                self._add_vectors(panel)
        return figure
