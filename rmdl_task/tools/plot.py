"""`rmdl_tools plot`: the spectrum of one position in a finished run."""

from pathlib import Path
from typing import cast

from ..driver.execute import prepared, threads
from ..driver.plan import Plan
from ..errors import InputError
from ..inputs.cubes.source import CubeSource
from ..inputs.positions import pixel_of
from ..inputs.tables import TableSource
from ..outputs.figures.spectrum import spectrum_figure
from ..outputs.views import SpectrumView, pixel_view, row_view
from .finished import finished_settings, reopened


def _view(plan: Plan, position: str) -> SpectrumView | None:
    if not plan.settings.spectra:
        field = cast(CubeSource, plan.source).field
        return pixel_view(plan.setups[0], field, *pixel_of(position, field.grid))
    source = cast(TableSource, plan.source)
    if position not in (names := source.names):
        raise InputError(
            f"The run has no spectrum named {position!r}. Give a name from spectra.fits, such as {names[0]!r}."
        )
    return row_view(plan.setups, source, names.index(position))


def plot_position(out_dir: Path, prefix: str, position: str, output: Path) -> None:
    """Draws the figure into `output`. `position` is a pixel, a sky position, or the name of a spectrum."""
    settings = finished_settings(out_dir, prefix)
    with prepared(settings), reopened(settings) as plan, threads(1):
        view = _view(plan, position)
    if view is None:
        raise InputError(f"There are no data at {position!r}: it is blank or masked. Choose another position.")
    try:
        spectrum_figure(view).savefig(output, dpi=150)
    except (OSError, ValueError) as error:
        raise InputError(f"--output {output} cannot be written: {error}.") from error
