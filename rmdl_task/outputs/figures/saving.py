"""Where figures go, and their common style."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

log = logging.getLogger(__name__)
UNET, RMCLEAN, DIRTY = "#0072b2", "#d55e00", "#999999"
# Labels are plain Unicode, because parsing mathtext can take longer than drawing the figure.
DEPTH_LABEL = "rad m\u207b\u00b2"
LAMBDA_SQ_LABEL = "\u03bb\u00b2 (m\u00b2)"
# Of these, the figures show the first that a run has.
SHOWN_RMS = ("unet_rm_residual", "unet_rm", "rmclean_rm_residual", "phiPeakPIfit_rm2")
_ANGLE_UNITS = ((3600, "deg"), (60, "arcmin"), (1, "arcsec"))
_PNG_DPI, PRINT_DPI, _MARGIN_INCH = 130, 200, 0.1


def new_figure(width_inch: float, height_inch: float, layout: str | None = "constrained") -> Figure:
    """Outside pyplot, so that no window opens and the caller's own figures are left alone."""
    figure = Figure((width_inch, height_inch), _PNG_DPI, layout=layout)  # type: ignore[arg-type]
    FigureCanvasAgg(figure)
    return figure


def log_scale(axes: Axes, which: str, multiples: tuple[int, ...] = (1, 3)) -> None:
    """Makes the "x" or "y" axis logarithmic, with plain labels at these multiples of powers of ten."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    axis.set_major_locator(LogLocator(subs=multiples, numticks=6 if len(multiples) == 1 else 99))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def flux_scale(typical: float, unit: str) -> tuple[float, str]:
    """A factor that brings values near `typical` to order 1 to 1000, and the unit that results."""
    if unit not in ("Jy", "Jy/beam", "Jy/pixel", "K") or not typical < 1:
        return 1.0, unit
    return (1e3, f"m{unit}") if typical >= 1e-3 else (1e6, f"\u00b5{unit}")


def angle_scale(largest_arcsec: float) -> tuple[float, str]:
    """A factor from arcseconds to a unit that suits angles up to this one, and that unit."""
    return next((1 / size, unit) for size, unit in _ANGLE_UNITS if largest_arcsec >= 3 * size or size == 1)


def _save(figure: Figure, paths: dict[Path, int]) -> None:
    """In the formats that their endings name, each at its dots an inch."""
    box = None
    # The layout is found once. Left to `savefig`, it would be found twice for each format.
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        figure.set_layout_engine(None)
    else:
        box = figure.get_tightbbox().padded(_MARGIN_INCH)  # type: ignore[union-attr]
    for path, dpi in paths.items():
        undated = {"CreationDate": None} if path.suffix == ".pdf" else None
        figure.savefig(path, dpi=dpi, bbox_inches=box, metadata=undated)


def save_for_print(figure: Figure, path: Path, dpi: int = PRINT_DPI) -> None:
    """With TrueType fonts, which some journals ask for. They would add half to the time of a run's figures."""
    with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
        _save(figure, {path: dpi})


@dataclass
class Gallery:
    """Saves each figure as PNG and PDF, and remembers it for the report."""

    folder: Path
    prefix: str = ""
    entries: list[tuple[Path, str, bool]] = field(default_factory=list)  # file, caption, whether it is wide
    failures: list[str] = field(default_factory=list)  # a sentence for each figure that could not be drawn

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Wraps the drawing of one figure, so that an error costs that figure and not the run's products."""
        try:
            yield
        except Exception as error:
            self.failures.append(
                f"{self.prefix}fig_{name} could not be drawn ({type(error).__name__}: {error}). "
                "The products are not affected."
            )
            log.error("Error: %s", self.failures[-1], exc_info=True)

    def save(self, name: str, figure: Figure, caption: str) -> None:
        path = self.folder / f"{self.prefix}fig_{name}.png"
        _save(figure, {path: _PNG_DPI, path.with_suffix(".pdf"): PRINT_DPI})
        self.entries.append((path, caption, figure.get_figwidth() > 8))
