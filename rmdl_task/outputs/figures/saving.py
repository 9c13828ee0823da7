"""Where figures go, and their common style."""

from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

UNET, RMCLEAN, DIRTY = "#0072b2", "#d55e00", "#999999"
DEPTH_LABEL = r"rad m$^{-2}$"


def new_figure(width_inch: float, height_inch: float, layout: str | None = "constrained") -> Figure:
    """Outside pyplot, so that no window opens and the caller's own figures are left alone."""
    figure = Figure((width_inch, height_inch), layout=layout)  # type: ignore[arg-type]
    FigureCanvasAgg(figure)
    return figure


def flux_scale(typical: float, unit: str) -> tuple[float, str]:
    """A factor that brings values near `typical` to order 1 to 1000, and the unit that results."""
    if unit not in ("Jy", "Jy/beam", "Jy/pixel", "K") or not typical < 1:
        return 1.0, unit
    return (1e3, f"m{unit}") if typical >= 1e-3 else (1e6, f"\u00b5{unit}")


@dataclass
class Gallery:
    """Saves each figure as PNG and PDF, and remembers it for the report."""

    folder: Path
    prefix: str = ""
    entries: list[tuple[Path, str, bool]] = field(default_factory=list)  # file, caption, whether it is wide

    def save(self, name: str, figure: Figure, caption: str) -> None:
        path = self.folder / f"{self.prefix}fig_{name}.png"
        figure.savefig(path, dpi=130, bbox_inches="tight")
        figure.savefig(path.with_suffix(".pdf"), dpi=200, bbox_inches="tight", metadata={"CreationDate": None})
        self.entries.append((path, caption, figure.get_figwidth() > 8))
