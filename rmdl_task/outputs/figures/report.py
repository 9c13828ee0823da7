"""The report: one self-contained page that says whether to trust a run."""

import base64
from pathlib import Path

import jinja2
import numpy as np
from astropy.table import Table

from ...faraday.flags import MEANINGS, Flag
from ...version import VERSION
from ..summary import Guide, Summary, flag_names, with_error
from .saving import DEPTH_LABEL

_SHOWN_REGIONS = 50


def _region_rows(table: Table) -> list[list[str]]:
    """The titles, and then the first rows of apertures.fits."""
    shown = {
        "stokes_i_flux": ("I, mJy", 1e3),
        "pol_flux": ("P, mJy", 1e3),
        "frac_pol": ("P / I, %", 100),
        "rm_mean": (f"Mean RM, {DEPTH_LABEL}", 1),
        "rm_residual": ("Residual RM", 1),
        "rm_scatter": ("RM scatter", 1),
        "qufit_p0": ("Intrinsic P / I, %", 100),
        "qufit_sigma_rm": ("RM dispersion", 1),
    }
    shown = {name: how for name, how in shown.items() if name in table.colnames and np.isfinite(table[name]).any()}
    size, size_title, digits = ("n_beams", "Beams", 1) if "n_beams" in table.colnames else ("n_sources", "Sources", 0)
    rows = [["Region", size_title, *(title for title, _ in shown.values()), "Flags"]]
    for row in table[:_SHOWN_REGIONS]:
        values = (with_error(factor * row[name], factor * row[f"{name}_err"]) for name, (_, factor) in shown.items())
        rows.append([str(row["name"]), f"{row[size]:.{digits}f}", *values, flag_names(row["flags"])])
    return rows


def write_report(path: Path, summary: Summary, guide: Guide, parset: str) -> None:
    """Writes the page, with the figures that the summary lists inside it. `parset` is the run's resolved one."""
    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    figures = {
        image.name: (base64.b64encode(image.read_bytes()).decode(), image.name, caption, wide)
        for image, caption, wide in summary.figures
    }
    page = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        summary=summary,
        guide=guide,
        version=VERSION,
        warnings=summary.warnings(),
        flags=[
            (flag, MEANINGS[flag], summary.flags[flag], summary.flagged[flag]) for flag in Flag if summary.flags[flag]
        ],
        regions=_region_rows(summary.regions) if summary.regions else [],
        region_count=len(summary.regions or ()),
        main_figure=figures.pop(guide.main_figure, None),
        figures=figures.values(),
        parset=parset,
    )
    path.write_text(page, encoding="utf-8", errors="backslashreplace")
