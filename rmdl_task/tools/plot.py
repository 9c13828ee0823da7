"""`rmdl_tools plot`: the spectrum of one position in a finished run, and its QU-fits if the run made any."""

from pathlib import Path
from typing import cast

from matplotlib.figure import Figure

from ..driver.execute import prepared, threads
from ..driver.plan import Plan
from ..errors import InputError
from ..inputs.cubes.source import CubeSource
from ..inputs.positions import pixel_of
from ..inputs.tables import TableSource
from ..outputs.figures.corner import corner_figure
from ..outputs.figures.qufit import fits_figure
from ..outputs.figures.saving import save_for_print
from ..outputs.figures.spectrum import spectrum_figure
from ..outputs.headers import provenance
from ..outputs.posterior_view import PosteriorView, posterior_view
from ..outputs.qufit_tables import write_samples
from ..outputs.views import Chosen, chosen_pixel, chosen_row, spectrum_view
from .finished import finished_settings, reopened


def _chosen(plan: Plan, position: str) -> Chosen:
    if not plan.settings.spectra:
        field = cast(CubeSource, plan.source).field
        return chosen_pixel(plan.setups[0], field, *pixel_of(position, field.grid))
    source = cast(TableSource, plan.source)
    if position not in (names := source.names):
        raise InputError(
            f"The run has no spectrum named {position!r}. Give a name from spectra.fits, such as {names[0]!r}."
        )
    return chosen_row(plan.setups, source, names.index(position))


def _posterior_figures(view: PosteriorView, model: str | None) -> dict[str, Figure]:
    shown = next(one for one in view.models if model in (None, one.name))
    return {"_qufit": fits_figure(view), "_corner": corner_figure(view, shown)}


def plot_position(
    out_dir: Path, prefix: str, position: str, output: Path, model: str | None = None, samples: Path | None = None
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
    with prepared(settings), reopened(settings) as plan, threads(1):
        chosen = _chosen(plan, position)
        view, posterior = spectrum_view(chosen), chosen.setup.qufit and posterior_view(chosen)
    if view is None:
        raise InputError(f"There are no data at {position!r}: it is blank or masked. Choose another position.")
    figures = {"": spectrum_figure(view)} | (_posterior_figures(posterior, model) if posterior else {})
    written, key = [output.parent / f"{output.stem}{ending}{output.suffix}" for ending in figures], f"--output {output}"
    try:
        for path, figure in zip(written, figures.values(), strict=True):
            save_for_print(figure, path)
        if samples and posterior:
            key = f"--samples {samples}"
            write_samples(samples, posterior, provenance(settings, []))
            written.append(samples)
    except (OSError, ValueError) as error:
        raise InputError(f"{key} cannot be written: {error}.") from error
    return written
