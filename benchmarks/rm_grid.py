"""Time, memory and accuracy of an RM grid on simulated POSSUM tiles.

    python benchmarks/rm_grid.py FOLDER

The large tile takes 15 GB in a temporary folder within FOLDER. Start-up is counted.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from astropy.table import Table
from speed import metered

from rmdl_task.tools.grid_demo import compare_grid
from rmdl_task.tools.mock_survey import SurveySources, write_survey

# The side in pixels, the sources in the tile, and for each run how many of them it lists and its stages.
TILES = (
    (256, 100, [(100, "unet,cnn")]),
    (2048, 10_000, [(100, "unet,cnn"), (10_000, "unet,cnn"), (10_000, "rmclean,unet,cnn")]),
)
COMMON = ("phi_max=1000", "galactic_rm=25", "plots=false", "workers=1", "overwrite=true")


def forget(paths):
    """So that each run reads the cubes from the disk."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(parent):
    print("| Cubes | GB | Sources | Stages | CPU, s | Wall, s | Peak MB |\n|---|---|---|---|---|---|---|")
    for size, count, runs in TILES:
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            folder, rng = Path(scratch).absolute(), np.random.default_rng(0)
            truth = SurveySources.draw(rng, count, size)
            keys = write_survey(folder, truth, size, rng)
            cubes, listed = [keys[f"stokes_{stokes}"] for stokes in "iqu"], Table.read(keys["sources"])
            for taken, stages in runs:
                listed[:taken].write(keys["sources"], format="votable", overwrite=True)
                forget(cubes)
                arguments = [f"{key}={path}" for key, path in keys.items()]
                cpu_s, wall_s, peak_mb = metered(folder, "rmdl_task", *arguments, *COMMON, f"stages={stages}")
                gigabytes = sum(path.stat().st_size for path in cubes) / 1e9
                cells = f"{size}²", f"{gigabytes:.1f}", taken, stages, *(round(x) for x in (cpu_s, wall_s, peak_mb))
                print("|", " | ".join(map(str, cells)), "|", flush=True)
            figures = compare_grid(truth, folder / "rmdl_out" / "spectra.fits")
    print(*(f"{name}: {value:.4g}" for name, value in figures.items()), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
