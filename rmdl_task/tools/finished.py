"""Going back to a finished run, to look closer without running it again."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..driver.files import open_source
from ..driver.folder import MANIFEST, PARSET, read_manifest
from ..driver.identity import input_files, stamps
from ..driver.plan import Plan, make_plan, with_models
from ..errors import InputError
from ..parset.bands import split_bands
from ..parset.options import Settings
from ..parset.reader import read_settings


def finished_settings(out_dir: Path, prefix: str) -> Settings:
    """Reads a finished run's settings, less all that would train, download or write. Raises `InputError`."""
    if not (manifest := read_manifest(out_dir / f"{prefix}{MANIFEST}")):
        raise InputError(
            f"{out_dir} holds no finished run: there is no {prefix}{MANIFEST}. Check the folder and --prefix."
        )
    settings = read_settings(out_dir / f"{prefix}{PARSET}", {"out_dir": out_dir})
    paths = input_files(settings)
    if changed := [path for path, mark in zip(paths, stamps(paths), strict=True) if mark not in manifest["inputs"]]:
        raise InputError(f"{changed[0]} has changed since the run in {out_dir}. Run rmdl_task again first.")
    if settings.sources or not any(name.startswith(f"{prefix}field_leakage") for name in manifest["files"]):
        settings = replace(settings, field_calibration="none")
    if settings.sources:
        # The run's own spectra, so that nothing is extracted or corrected again.
        unset = dict.fromkeys(("sources", "leakage_q", "leakage_u", "ionosphere"))
        settings = split_bands(settings)[0]
        settings = replace(settings, spectra=str(out_dir / f"{prefix}polspectra.fits"), **unset)  # type: ignore[arg-type]
    return replace(settings, train=False, galactic_rm="none", write_cubes=False, redshift=None)


@contextmanager
def reopened(settings: Settings) -> Iterator[Plan]:
    """Gives the plan of a finished run, whose tiles can be read until the block ends."""
    with tempfile.TemporaryDirectory() as scratch:
        yield with_models(make_plan(settings, open_source(settings, Path(scratch))[0], Path(scratch)))
