"""Where figures go, and their common style."""

import logging
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from .layout import arrange

log = logging.getLogger(__name__)
UNET, RMCLEAN, DIRTY = "#0072b2", "#d55e00", "#999999"
# Labels are plain Unicode, because parsing mathtext can take longer than drawing the figure.
DEPTH_LABEL = "rad m\u207b\u00b2"
LAMBDA_SQ_LABEL = "\u03bb\u00b2 (m\u00b2)"
# Of these, the figures show the first that a run has.
SHOWN_RMS = ("unet_rm_residual", "unet_rm", "rmclean_rm_residual", "phiPeakPIfit_rm2")
_ANGLE_UNITS = ((3600, "deg"), (60, "arcmin"), (1, "arcsec"))
HOURS_MINUTES_SECONDS = ("\u02b0", "\u1d50", "\u02e2")  # raised letters; astropy's own are slow mathtext
_PNG_DPI, PRINT_DPI, _MARGIN_INCH = 100, 200, 0.1
_STYLE: Any = {
    "axes.titley": 1.0,  # or each drawing would measure all labels to find room for the title
    "axes.titlesize": 11,
    "pdf.compression": 1,
}
_MOST_VECTOR_POINTS = 1000  # a PDF has more points of one kind as a raster, which costs a second drawing


def new_figure(width_inch: float, height_inch: float) -> Figure:
    """Returns a figure outside pyplot, so that no window opens and the caller's own figures are left alone."""
    figure = Figure((width_inch, height_inch), _PNG_DPI)
    FigureCanvasAgg(figure)
    return figure


def is_crowded(points: Sized) -> bool:
    """Returns whether so many points are better drawn as a raster, in a format that has vectors."""
    return len(points) > _MOST_VECTOR_POINTS


def flux_scale(typical: float, unit: str) -> tuple[float, str]:
    """Returns a factor that brings values near `typical` to order 1 to 1000, and the unit that results."""
    if unit not in ("Jy", "Jy/beam", "Jy/pixel", "K") or not typical < 1:
        return 1.0, unit
    return (1e3, f"m{unit}") if typical >= 1e-3 else (1e6, f"\u00b5{unit}")


def angle_scale(largest_arcsec: float) -> tuple[float, str]:
    """Returns a factor from arcseconds to a unit that suits angles up to this one, and that unit."""
    return next((1 / size, unit) for size, unit in _ANGLE_UNITS if largest_arcsec >= 3 * size or size == 1)


def _write(figure: Figure, path: Path, dpi: float, **options: Any) -> None:
    # The fastest compression of a PNG takes under half the time of the default, for a file a quarter larger.
    by_format: dict = {".pdf": {"metadata": {"CreationDate": None}}, ".png": {"pil_kwargs": {"compress_level": 1}}}
    figure.savefig(path, dpi=dpi, **by_format.get(path.suffix, {}), **options)


def save_for_print(figure: Figure, path: Path, dpi: int = PRINT_DPI) -> None:
    """Writes a figure in the format that the path's ending names, cut to its contents.

    It has TrueType fonts, which some journals ask for. They would add half to the time of a run's figures.
    """
    arrange(figure)
    with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
        _write(figure, path, dpi, bbox_inches="tight", pad_inches=_MARGIN_INCH)


@dataclass
class Gallery:
    """Saves each figure as PNG and PDF, and remembers it for the report."""

    folder: Path
    prefix: str = ""
    entries: list[tuple[Path, str, bool]] = field(default_factory=list)  # file, caption, whether it is wide

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Wraps the drawing of one figure, so that an error costs that figure and not the run's products."""
        try:
            with rc_context(_STYLE):
                yield
        except Exception as error:
            message = "Error: %sfig_%s could not be drawn (%s: %s). The products are not affected."
            log.error(message, self.prefix, name, type(error).__name__, error, exc_info=True)

    def save(self, name: str, figure: Figure, caption: str) -> None:
        path = self.folder / f"{self.prefix}fig_{name}.png"
        arrange(figure)
        _write(figure, path, figure.dpi)
        _write(figure, path.with_suffix(".pdf"), PRINT_DPI)
        self.entries.append((path, caption, figure.get_figwidth() > 8))
