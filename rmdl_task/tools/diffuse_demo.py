"""The third demo: Galactic emission that fills a simulated LOFAR field, compared with the truth."""

from pathlib import Path

import numpy as np
from astropy.io import fits
from scipy import ndimage

from ..driver.job import run_job
from ..faraday.band import FWHM_PER_SIGMA
from ..faraday.simulate.extended import Emission, turbulence
from ..faraday.telescopes import even_band
from ..parset.reader import read_settings
from .demo import claim_folder, demo_text, write_parset
from .mock_cubes import write_mock_cubes

BAND = even_band(120e6, 168e6, 120)
SIZE, BEAM_PIXELS, PIXEL_DEG = 64, 3.0, 1.5 / 60
BAND_NOISE_JY = 100e-6
# Each sheet's typical S/N a beam; and the mean, the rms and the slope across the field of its depth, in rad/m2.
_SHEETS = ((24, -3.0, 0.25, 0.0), (20, 3.0, 0.15, 3.0))
REGIONS = "# Region file format: DS9\nimage\nbox(32.5,32.5,64,64,0) # text={Field}\n"
MARK = "# The rmdl_task demo: simulated Galactic emission."


def make_sheets(rng: np.random.Generator) -> list[Emission]:
    """Draws two thin sheets of polarised emission, each behind its own turbulent screen."""

    def pattern(beams: float) -> np.ndarray:
        return turbulence(rng, (SIZE, SIZE), (beams * BEAM_PIXELS,) * 2, 12 / beams)

    across = np.linspace(-0.5, 0.5, SIZE)
    return [
        Emission(
            snr * BAND_NOISE_JY * np.exp(0.3 * pattern(2)), mean + rms * pattern(2) + slope * across, pattern(4) / 3
        )
        for snr, mean, rms, slope in _SHEETS
    ]


def observe_sheets(sheets: list[Emission], rng: np.random.Generator) -> np.ndarray:
    """Simulates Q + iU, (channel, y, x) in Jy/beam, with noise that is correlated within the beam."""
    signal = sum(sheet.polarisation(BAND, slice(None), slice(None)) for sheet in sheets)
    width = BEAM_PIXELS / FWHM_PER_SIGMA / 2**0.5
    q, u = ndimage.gaussian_filter(rng.standard_normal((2, len(BAND), SIZE, SIZE)), width, mode="wrap", axes=(2, 3))
    return np.reshape(signal, q.shape) + (q + 1j * u) * BAND_NOISE_JY * len(BAND) ** 0.5 / q.std()


def true_moments(sheets: list[Emission]) -> dict[str, np.ndarray]:
    """Computes the true maps (y, x), by the names of the products that measure them."""
    flux, rm = np.array([sheet.pol_int for sheet in sheets]), np.array([sheet.rm_radm2 for sheet in sheets])
    mean = np.average(rm, 0, flux)
    dispersion = np.average((rm - mean) ** 2, 0, flux) ** 0.5
    return {"unet_pol_int_total": flux.sum(0), "unet_rm_mean": mean, "unet_rm_dispersion": dispersion}


def compare_moments(sheets: list[Emission], files: dict[str, Path]) -> dict[str, float]:
    """Computes figures of merit of a run's moments, by their labels."""

    def read(name: str) -> np.ndarray:
        return fits.getdata(files[name])

    truth = true_moments(sheets)
    figures = {"Measured / true noise": np.median(read("noise")) / BAND_NOISE_JY}
    figures["% of the pixels with both sheets found"] = 100 * np.mean(read("unet_n_components") == 2)
    for name, true in truth.items():
        figures[f"% of {name} within 1 sigma (ideal 68)"] = 100 * np.mean(abs(read(name) - true) < read(f"{name}_err"))
    return figures | {
        "rmclean_m0 / true intensity": np.nanmedian(read("rmclean_m0") / truth["unet_pol_int_total"]),
        "Median error of rmclean_m1, rad/m2": np.nanmedian(abs(read("rmclean_m1") - truth["unet_rm_mean"])),
    }


def run_diffuse_demo(folder: Path, inputs_only: bool = False) -> str:
    """Simulates and analyses the field of Galactic emission.

    Args:
        folder: Where the cubes, the parset and the products go. It must be empty, new, or that of an earlier demo.
        inputs_only: Whether to stop once the inputs are written.

    Returns:
        The text to print: the comparison with the truth, or the files that were written.
    """
    parset, rng = claim_folder(folder, MARK), np.random.default_rng(0)
    sheets = make_sheets(rng)
    keys = write_mock_cubes(folder, BAND, observe_sheets(sheets, rng), None, BEAM_PIXELS, PIXEL_DEG)
    (regions := folder / "regions.reg").write_text(REGIONS, encoding="utf-8")
    search = {"phi_max": 20, "phi_step": 0.1, "galactic_rm": "none", "write_cubes": "FDF_clean_tot"}
    written = write_parset(parset, MARK, {**keys, **search, "apertures": regions})
    if inputs_only:
        return written
    files = run_job(read_settings(parset))
    return demo_text("Against the truth:", compare_moments(sheets, files), parset, files)
