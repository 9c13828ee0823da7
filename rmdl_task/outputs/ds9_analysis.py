"""rmdl.ds9: a DS9 analysis file, with which a key press draws the spectrum and the fit under the pointer."""

from pathlib import Path

# DS9 fills in the words that start with $. `$plot(stdin)` opens a window only for a line that starts with ERROR:.
_TASK = """\
# Load this with ds9 IMAGE -analysis load {name}, or from DS9's Analysis menu. Keep it beside the products.
Draw the spectrum and its fit
*
bind s
rmdl_tools ds9 {{$dir}} --prefix={prefix} {{--xpa=$xpa_method}} --x={x} --y={y} | $plot(stdin)
"""


def write_analysis_file(path: Path, prefix: str, on_sky: bool) -> None:
    """On the sky it works with any image of the field. Otherwise the image must be one of the run's maps."""
    x, y = (f"${axis}(wcs,icrs,degrees)d" if on_sky else f"${axis}(image)" for axis in "xy")
    path.write_text(_TASK.format(name=path.name, prefix=prefix, x=x, y=y), encoding="utf-8")
