"""The report: one self-contained page that says whether to trust a run."""

import base64
from pathlib import Path

import jinja2

from ...faraday.flags import MEANINGS, Flag
from ...version import VERSION
from ..summary import Summary
from .saving import Gallery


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
        figures=[
            (base64.b64encode(image.read_bytes()).decode(), image.name, caption, wide)
            for image, caption, wide in gallery.entries
        ],
        parset=parset,
    )
    path.write_text(page, encoding="utf-8", errors="backslashreplace")
