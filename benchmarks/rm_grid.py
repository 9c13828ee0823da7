"""Time, memory and accuracy of an RM grid on simulated POSSUM tiles.

    python benchmarks/rm_grid.py FOLDER

The large tile takes 15 GB in a temporary folder within FOLDER.
"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np
from astropy.table import Table
from speed_jobs import ALL, LEARNED, command, measure

from rmdl_task.tools.grid_demo import compare_grid
from rmdl_task.tools.mock_survey import SurveySources, write_survey

# The side in pixels, the sources in the tile, and for each run how many of them it lists and its stages.
TILES = (
    (256, 100, [(100, LEARNED)]),
    (2048, 10_000, [(100, LEARNED), (10_000, LEARNED), (10_000, ALL)]),
)


def forget(paths):
    """So that each run reads the cubes from the disk."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(parent):
    print("| Cubes | GB | Sources | Stages | CPU, s | Peak MB |\n|---|---|---|---|---|---|")
    for size, count, runs in TILES:
        with tempfile.TemporaryDirectory(dir=parent) as scratch, contextlib.chdir(scratch):
            rng = np.random.default_rng(0)
            truth = SurveySources.draw(rng, count, size)
            keys = write_survey(Path(), truth, size, rng)
            cubes, listed = [keys[f"stokes_{stokes}"] for stokes in "iqu"], Table.read(keys["sources"])
            gigabytes = sum(path.stat().st_size for path in cubes) / 1e9
            for taken, stages in runs:
                listed[:taken].write(keys["sources"], format="votable", overwrite=True)
                forget(cubes)
                cpu_s, peak_mb = measure(command, keys | {"phi_max": 1000, "stages": stages}, fresh=True)
                print(f"| {size}² | {gigabytes:.1f} | {taken} | {stages} | {cpu_s:.0f} | {peak_mb:.0f} |", flush=True)
            figures = compare_grid(truth, Path("out/spectra.fits"))
    print(*(f"{name}: {value:.4g}" for name, value in figures.items()), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder.absolute())
