"""`rmdl_tools ds9`, which a run's DS9 analysis file calls: it shows a position's figures in a window of that DS9."""

import subprocess
import textwrap
from pathlib import Path
from tempfile import TemporaryDirectory

from ..errors import InputError
from .plot import plot_position

_SCREEN_DPI = 80


def show_in_ds9(out_dir: Path, prefix: str, xpa: str, x: str, y: str) -> None:
    """Draws the figures of `rmdl_tools plot`, and sends them to the DS9 at the XPA address `xpa`.

    `x` and `y` are ICRS degrees that end in d, or DS9's own pixels, which count from 1. Errors are printed in the form
    that makes DS9 show them.
    """
    position = f"{x} {y}" if x.endswith("d") else f"{round(float(x)) - 1} {round(float(y)) - 1}"
    try:
        with TemporaryDirectory() as folder:
            figures = plot_position(out_dir, prefix, position, Path(folder) / "spectrum.png", dpi=_SCREEN_DPI)
            page = Path(folder) / "spectrum.html"
            images = "".join(f'<p><img src="{figure.name}"></p>' for figure in figures)
            page.write_text(f"<html><body>{images}</body></html>", encoding="utf-8")
            subprocess.run(["xpaset", "-p", xpa, "web", page.as_uri()], check=True, stdin=subprocess.DEVNULL)
    except InputError as error:
        print(textwrap.fill(f"ERROR: {error}", 78))
    except (FileNotFoundError, subprocess.CalledProcessError):
        print("ERROR: xpaset cannot send the figure to DS9. It is in Debian's xpa-tools.")
