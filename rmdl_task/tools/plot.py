"""`rmdl_tools plot`: the spectrum of one position in a finished run, and its QU-fits if the run made any."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from matplotlib.figure import Figure

from ..driver.execute import prepared, threads
from ..driver.plan import Plan
from ..errors import InputError
from ..inputs.cubes.observation import open_observation
from ..inputs.cubes.source import CubeSource
from ..inputs.positions import is_pixel, pixel_of
from ..inputs.tables import TableSource
from ..outputs.figures.corner import corner_figure
from ..outputs.figures.qufit import fits_figure
from ..outputs.figures.saving import PRINT_DPI, save_for_print
from ..outputs.figures.spectrum import spectrum_figure
from ..outputs.headers import provenance
from ..outputs.posterior_view import PosteriorView, posterior_view
from ..outputs.qufit_tables import write_samples
from ..outputs.views import Chosen, chosen_pixel, chosen_row, spectrum_view
from .finished import finished_settings, reopened
from .own_files import check_replaceable, writing_into


def _chosen(plan: Plan, position: str) -> Chosen:
    if not plan.settings.spectra:
        field = cast(CubeSource, plan.source).field
        return chosen_pixel(plan.setups[0], field, *pixel_of(position, field.grid))
    source, grid = cast(TableSource, plan.source), None
    if plan.settings.stokes_q or plan.settings.cube:  # the run was on a source list, so pixels have a meaning
        with TemporaryDirectory() as scratch:
            grid = open_observation(plan.settings, Path(scratch)).grid if is_pixel(position) else None
    return chosen_row(plan.setups, source, source.row_of(position, grid))


def _posterior_figures(view: PosteriorView, model: str | None) -> dict[str, Figure]:
    shown = next(one for one in view.models if model in (None, one.name))
    return {"_qufit": fits_figure(view), "_corner": corner_figure(view, shown)}


def plot_position(
    out_dir: Path,
    prefix: str,
    position: str,
    output: Path,
    model: str | None = None,
    samples: Path | None = None,
    dpi: int = PRINT_DPI,
) -> list[Path]:
    """Draws the figures, and returns the files that it wrote.

    Args:
        position: A pixel, a sky position, or the name of a spectrum.
        output: The spectrum's figure. Those of QU-fitting have `_qufit` and `_corner` before its ending.
        model: That of the corner plot; else the likeliest.
        samples: Where to save the posterior samples, if anywhere.
    """
    settings = finished_settings(out_dir, prefix)
    if "qufit" not in settings.stages and (model or samples):
        raise InputError(f"--model and --samples need a run with the qufit stage, which that in {out_dir} lacks.")
    if model and model not in settings.qufit_models:
        raise InputError(f"--model {model} is none of the run's: {', '.join(settings.qufit_models)}.")
    check_replaceable([samples] if samples else [], f"--samples {samples}")
    with prepared(settings), reopened(settings) as plan, threads(1):
        chosen = _chosen(plan, position)
        view, posterior = spectrum_view(chosen), chosen.setup.qufit and posterior_view(chosen)
    if view is None:
        raise InputError(f"There are no data at {position!r}: it is blank or masked. Choose another position.")
    figures = {"": spectrum_figure(view)} | (_posterior_figures(posterior, model) if posterior else {})
    written = [output.parent / f"{output.stem}{ending}{output.suffix or '.png'}" for ending in figures]
    with writing_into(output.parent, f"--output {output}") as drafts:
        for path, figure in zip(written, figures.values(), strict=True):
            save_for_print(figure, drafts / path.name, dpi)
    if samples and posterior:
        with writing_into(samples.parent, f"--samples {samples}") as drafts:
            write_samples(drafts / samples.name, posterior, provenance(settings, []))
        written.append(samples)
    return written
