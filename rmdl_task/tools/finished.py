"""Going back to a finished run, to look closer without running it again."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..driver.folder import MANIFEST, PARSET, read_manifest
from ..driver.identity import input_files, stamps
from ..driver.plan import Plan, make_plan, with_models
from ..driver.spectra_run import as_pixel, spectrum_setups
from ..errors import InputError
from ..inputs.files import find_files
from ..inputs.positions import pixel_of
from ..inputs.spectrum import read_spectrum
from ..outputs.presentation import pixel_view, spectrum_view
from ..outputs.table_sink import UNIT
from ..parset.options import Settings
from ..parset.reader import read_settings


def finished_settings(out_dir: Path, prefix: str) -> Settings:
    """The run's own settings, less everything that would train, download or write."""
    if not (manifest := read_manifest(out_dir / f"{prefix}{MANIFEST}")):
        raise InputError(
            f"{out_dir} holds no finished run: there is no {prefix}{MANIFEST}. Check the folder and --prefix."
        )
    settings = read_settings(out_dir / f"{prefix}{PARSET}", {"out_dir": out_dir})
    paths = input_files(settings)
    if changed := [path for path, mark in zip(paths, stamps(paths), strict=True) if mark not in manifest["inputs"]]:
        raise InputError(f"{changed[0]} has changed since the run in {out_dir}. Run rmdl_task again first.")
    return replace(settings, train=False, galactic_rm="none", write_cubes=False)


@contextmanager
def reopened(settings: Settings) -> Iterator[Plan]:
    with tempfile.TemporaryDirectory() as scratch:
        yield with_models(make_plan(settings, Path(scratch)))


def plot_position(out_dir: Path, prefix: str, position: str, output: Path) -> None:
    from ..outputs.figures.spectrum import spectrum_figure

    settings = finished_settings(out_dir, prefix)
    if settings.spectra:
        paths = {path.stem: path for path in find_files(settings.spectra, "spectra")}
        if position not in paths:
            raise InputError(
                f"The run has no spectrum named {position!r}. "
                f"Give a file's name less its ending, such as {next(iter(paths))!r}."
            )
        spectrum = read_spectrum(paths[position])
        view = spectrum_view(spectrum_setups(settings, [spectrum])[0], as_pixel(spectrum), position, UNIT)
    else:
        with reopened(settings) as plan:
            view = pixel_view(plan, *pixel_of(position, plan.field.grid))
    if view is None:
        raise InputError(f"There are no data at {position!r}: it is blank or masked. Choose another position.")
    try:
        spectrum_figure(view).savefig(output, dpi=150)
    except (OSError, ValueError) as error:
        raise InputError(f"--output {output} cannot be written: {error}.") from error
