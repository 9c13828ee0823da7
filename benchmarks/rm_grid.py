"""Time, memory and accuracy of an RM grid on simulated POSSUM tiles.

    python benchmarks/rm_grid.py FOLDER

The large tile takes 4 GB in a temporary folder within FOLDER.
"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np
from astropy.table import Table
from scipy.spatial import KDTree
from speed_jobs import ALL, LEARNED, command, measure

from rmdl_task.faraday.flags import Flag
from rmdl_task.tools.mock_survey import BAND_NOISE_JY, BEAM_PIXELS, SurveySources, write_survey

# The side in pixels, the sources in the tile, and for each run how many of them it lists and its stages.
TILES = (
    (256, 100, [(100, LEARNED)]),
    (512, 2200, [(2000, LEARNED)]),
    (1024, 3300, [(3000, ALL), (3000, LEARNED)]),
)
CLEAR_SNR, NEAR_BEAMS = 8, 2


def forget(paths):
    """So that each run reads the cubes from the disk."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def accuracy(truth, rows, kind):
    """Figures of merit of the rows of one `kind`, which are the first sources of `truth`."""
    flux, total, rm = (values[: len(rows)] for values in (truth.polarised_jy, truth.total_jy, truth.rm_radm2))
    kind = kind & (rows["flags"] & Flag.EDGE == 0)
    kept, found = kind & (rows["flags"] & Flag.BLENDED == 0), np.isfinite(rows["unet_rm"])
    clear, faint = kept & (flux > CLEAR_SNR * BAND_NOISE_JY), kept & (flux > 0) & ~found
    sigmas = (np.abs(rows["unet_rm"] - rm) / rows["unet_rm_err"])[clear & found]
    ratio = np.median(rows["unet_pol_int"][clear & found] / flux[clear & found])
    return {
        "Sources, not at an edge": f"{kind.sum()}",
        "Flagged `BLENDED`, and left out below": f"{1 - kept.sum() / kind.sum():.1%}",
        f"Given an RM, of those over S/N {CLEAR_SNR}": f"{np.mean(found[clear]):.1%}",
        "RMs within their 1 sigma": f"{np.mean(sigmas < 1):.1%}",
        "RMs over 4 sigma off": f"{np.mean(sigmas > 4):.1%}",
        "Measured over true polarised intensity": f"{ratio:.3f}",
        "Stokes I within 3%": f"{np.mean(np.abs(rows['stokes_i_model'] / total - 1)[kept] < 0.03):.1%}",
        "Unpolarised sources given an RM": f"{(found & kept & (flux == 0)).sum()} of {(kept & (flux == 0)).sum()}",
        "Undetected sources under their 95% limit": f"{(flux < rows['pol_int_limit'])[faint].sum()} of {faint.sum()}",
    }


def by_neighbours(truth, rows):
    """`accuracy` for sources that are alone, that have listed neighbours only, and that have an unlisted one."""
    beams = np.c_[truth.x, truth.y] / BEAM_PIXELS
    listed, unlisted = (
        KDTree(others).query_ball_point(beams[: len(rows)], NEAR_BEAMS, return_length=True)
        for others in np.split(beams, [len(rows)])
    )
    kinds = {
        "Alone": listed + unlisted == 1,
        "Listed neighbours": (listed > 1) & (unlisted == 0),
        "An unlisted one": unlisted > 0,
    }
    return {name: accuracy(truth, rows, kind) for name, kind in kinds.items()}


def main(parent):
    columns = {}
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
            rows = Table.read("out/spectra.fits", mask_invalid=False)
            if size == TILES[-1][0]:
                columns = by_neighbours(truth, rows) | columns
            elif count > taken:
                columns["The crowded tile"] = accuracy(truth, rows, np.ones(taken, bool))
    print(f"\n| | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    for figure in columns["Alone"]:
        print(f"| {figure} | {' | '.join(column[figure] for column in columns.values())} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder.absolute())
