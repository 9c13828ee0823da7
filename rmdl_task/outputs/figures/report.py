"""The report: one self-contained page that says whether to trust a run."""

import base64
from pathlib import Path

import jinja2
import numpy as np
from astropy.table import Table

from ...faraday.flags import MEANINGS, Flag
from ...version import VERSION
from ..summary import Summary
from .saving import DEPTH_LABEL, Gallery

_SHOWN_REGIONS = 50


def _with_error(value: float, error: float) -> str:
    """To two digits of the error."""
    if not (np.isfinite(value) and error > 0):
        return ""
    digits = max(0, 1 - int(np.floor(np.log10(error))))
    return f"{value:.{digits}f} \u00b1 {error:.{digits}f}"


def _region_rows(table: Table) -> list[list[str]]:
    """The titles, and then the first rows of apertures.fits."""
    shown = {
        "stokes_i_flux": ("I, mJy", 1e3),
        "pol_flux": ("P, mJy", 1e3),
        "frac_pol": ("P / I, %", 100),
        "rm_mean": (f"Mean RM, {DEPTH_LABEL}", 1),
        "rm_residual": ("Residual RM", 1),
        "rm_scatter": ("RM scatter", 1),
        "qufit_p0": ("p0, %", 100),
        "qufit_sigma_rm": ("sigma_RM", 1),
    }
    shown = {name: how for name, how in shown.items() if name in table.colnames and np.isfinite(table[name]).any()}
    size, size_title, digits = ("n_beams", "Beams", 1) if "n_beams" in table.colnames else ("n_sources", "Sources", 0)
    rows = [["Region", size_title, *(title for title, _ in shown.values()), "Flags"]]
    for row in table[:_SHOWN_REGIONS]:
        values = (_with_error(factor * row[name], factor * row[f"{name}_err"]) for name, (_, factor) in shown.items())
        flags = ", ".join(str(flag.name) for flag in Flag(int(row["flags"])))
        rows.append([str(row["name"]), f"{row[size]:.{digits}f}", *values, flags])
    return rows


def write_report(
    path: Path,
    title: str,
    summary: Summary,
    dropped: tuple,
    agreement: dict[str, str],
    gallery: Gallery,
    parset: str,
) -> None:
    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        title=title,
        version=VERSION,
        facts=summary.facts,
        warnings=summary.warnings(),
        flags=[(flag, MEANINGS[flag], summary.flags[flag]) for flag in Flag],
        dropped=dropped,
        agreement=agreement,
        regions=_region_rows(summary.regions) if summary.regions else [],
        region_count=len(summary.regions or ()),
        figures=[
            (base64.b64encode(image.read_bytes()).decode(), image.name, caption, wide)
            for image, caption, wide in gallery.entries
        ],
        parset=parset,
    )
    path.write_text(page, encoding="utf-8", errors="backslashreplace")
