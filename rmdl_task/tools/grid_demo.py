"""The second demo: an RM grid of a simulated POSSUM tile, compared with the truth."""

from pathlib import Path

import numpy as np
from astropy.table import Table

from ..driver.job import run_job
from ..faraday.flags import Flag
from ..parset.reader import read_settings
from .demo import claim_folder, demo_text, write_parset
from .mock_survey import BAND_NOISE_JY, GALACTIC_RADM2, SurveySources, write_survey, write_tile

SIZE, COUNT = 320, 120
MARK = "# The rmdl_task demo: a simulated RM grid."
_CLEAR_SNR, _SECOND_TILE_COLUMN = 8, 200


def compare_grid(truth: SurveySources, spectra: Path) -> dict[str, float]:
    """Computes figures of merit of a run's spectra.fits, on the sources that are neither blended nor at an edge."""
    rows = Table.read(spectra, mask_invalid=False)
    alone, has_rm = rows["flags"] & (Flag.BLENDED | Flag.EDGE) == 0, np.isfinite(rows["unet_rm"])
    clear, empty = alone & (truth.polarised_jy > _CLEAR_SNR * BAND_NOISE_JY), alone & (truth.polarised_jy == 0)
    miss, seen, faint = np.abs(rows["unet_rm"] - truth.rm_radm2), clear & has_rm, alone & ~empty & ~has_rm
    return {
        "% flagged as blended or at an edge, and left out": 100 * np.mean(~alone),
        f"% with an RM, of those over S/N {_CLEAR_SNR}": 100 * np.mean(has_rm[clear]),
        "Their median RM error, rad/m2": np.median(miss[seen]),
        "% of them within their 1 sigma (ideal 68)": 100 * np.mean((miss < rows["unet_rm_err"])[seen]),
        "Measured / true polarised intensity": np.median(rows["unet_pol_int"][seen] / truth.polarised_jy[seen]),
        "Measured / true Stokes I": np.median((rows["stokes_i_model"] / truth.total_jy)[alone]),
        "% of unpolarised sources given an RM": 100 * np.mean(has_rm[empty]),
        "% of undetected ones under their limit": 100 * np.mean((truth.polarised_jy < rows["pol_int_limit"])[faint]),
    }


def write_two_tiles(folder: Path) -> str:
    """Writes the cubes and source lists of two tiles that overlap, and returns words that say so."""
    claim_folder(folder, MARK)
    rng = np.random.default_rng(0)
    truth = SurveySources.draw(rng, COUNT * (SIZE + _SECOND_TILE_COLUMN) // SIZE, SIZE, SIZE + _SECOND_TILE_COLUMN)
    for name, first_column in (("east", 0), ("west", _SECOND_TILE_COLUMN)):
        (folder / name).mkdir(exist_ok=True)
        write_tile(folder / name, truth, SIZE, rng, first_column=first_column)
    return f"Wrote the cubes and a source list in each of {folder / 'east'} and {folder / 'west'}."


def run_grid_demo(folder: Path, inputs_only: bool = False) -> str:
    """Simulates and analyses the POSSUM tile.

    Args:
        folder: Where the cubes, the parset and the products go. It must be empty, new, or that of an earlier demo.
        inputs_only: Whether to stop once the inputs are written.

    Returns:
        The text to print: the comparison with the truth, or the files that were written.
    """
    parset, rng = claim_folder(folder, MARK), np.random.default_rng(0)
    truth = SurveySources.draw(rng, COUNT, SIZE)
    keys = write_survey(folder, truth, SIZE, rng)
    written = write_parset(parset, MARK, {**keys, "phi_max": 1000, "galactic_rm": GALACTIC_RADM2})
    if inputs_only:
        return written
    files = run_job(read_settings(parset))
    return demo_text("Against the truth:", compare_grid(truth, files["spectra"]), parset, files)
