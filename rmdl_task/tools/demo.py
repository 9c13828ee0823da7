"""The demo: a simulated galaxy cluster as MGCLS would see it, analysed and compared with the truth."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from astropy.io import fits
from scipy import ndimage

from ..driver.job import run_job
from ..errors import InputError
from ..faraday.band import FWHM_PER_SIGMA
from ..faraday.simulate.sources import Sources, observe
from ..faraday.telescopes import MGCLS
from ..parset.reader import read_settings
from .mock_cubes import write_mock_cubes

SIZE, BEAM_PIXELS = 256, 3.5
CHANNEL_NOISE_JY, FOREGROUND_RADM2, SECOND_PEAK_RADM2 = 15e-6, 22.0, 90.0
FAINT_JY, REDSHIFT = 19e-6, 0.05
# DS9 counts pixels from 1.
REGIONS = """# Region file format: DS9
image
ellipse(220,162,9,30,20) # text={West relic, shock}
polygon(178,186,189,202,171,214,162,199) # text={West relic, faint}
ellipse(48,89,12,30,26) # text={East relic}
circle(136,154,24) # text={Galaxy}
circle(128,45,25) # text={Empty sky}
"""
MARK = "# The rmdl_task demo: a simulated cluster."


@dataclass(frozen=True)
class Cluster:
    """Maps of the truth."""

    relics: np.ndarray  # polarised intensity, Jy/beam, as is the galaxy's
    galaxy: np.ndarray
    rm: np.ndarray
    b_angle_rad: np.ndarray
    dispersion: np.ndarray


def make_cluster(rng: np.random.Generator) -> Cluster:
    """Draws two relics and a radio galaxy behind a random Faraday screen."""
    y, x = np.indices((SIZE, SIZE)) - SIZE / 2
    radius, azimuth = np.hypot(x, y), np.arctan2(y, x)
    relics = np.zeros((SIZE, SIZE))
    for direction, distance, reach, peak_jy in ((0.35, 100, 0.42, 260e-6), (3.6, 92, 0.33, 180e-6)):
        # Sharp on the outside, where the shock is, and fading inwards.
        across = np.exp(-0.5 * ((radius - distance) / np.where(radius > distance, 3, 9)) ** 2)
        relics += peak_jy * across * np.exp(-0.5 * (np.angle(np.exp(1j * (azimuth - direction))) / reach) ** 4)
    # Downstream of the first shock, and along it, the relic goes on at a S/N of 2 to 4 a beam.
    depth, along = (100 - radius) / 38, np.angle(np.exp(1j * (azimuth - 0.3))) / 1.1
    relics += (
        FAINT_JY * (1 - 0.5 * depth) * ndimage.gaussian_filter(1.0 * (np.hypot(depth, along) < 1) * (depth > 0), 2)
    )
    galaxy = sum(400e-6 * np.exp(-0.5 * (((x - x0) / 7) ** 2 + ((y - y0) / 5) ** 2)) for x0, y0 in ((-4, 22), (18, 28)))
    screen = ndimage.gaussian_filter(rng.standard_normal((SIZE, SIZE)), 14, mode="wrap")
    # East is towards -x, so the tangent to a circle has the position angle of the azimuth.
    b_angle = np.where(radius < 55, np.radians(105), azimuth)
    dispersion = np.where(radius < 55, 0, np.clip((92 - radius) / 2, 0, 9)) * np.clip(relics / FAINT_JY - 1, 0, 1)
    return Cluster(relics, np.asarray(galaxy), FOREGROUND_RADM2 + 12 * screen / screen.std(), b_angle, dispersion)


def observe_cluster(cluster: Cluster, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Simulates Q + iU and Stokes I, each (channel, y, x) in Jy/beam, with noise that is correlated within the beam."""

    def pair(first: np.ndarray, second: np.ndarray) -> torch.Tensor:
        return torch.tensor(np.stack([first.ravel(), second.ravel()]))

    def noise() -> np.ndarray:
        smooth = ndimage.gaussian_filter(
            rng.standard_normal((len(MGCLS), SIZE, SIZE)), BEAM_PIXELS / FWHM_PER_SIGMA, mode="wrap", axes=(1, 2)
        )
        return CHANNEL_NOISE_JY * smooth / smooth.std()

    angle, index = cluster.b_angle_rad + np.pi / 2, np.where(cluster.galaxy > cluster.relics, -0.7, -1.1)
    sources = Sources(
        flux=pair(cluster.relics + cluster.galaxy, 0.6 * cluster.galaxy),
        rm_radm2=pair(cluster.rm, cluster.rm + SECOND_PEAK_RADM2),
        angle_rad=pair(angle, angle + 1),
        dispersion_radm2=pair(cluster.dispersion, 0 * angle),
        index=torch.tensor(index.ravel()),
    )
    polarisation = observe(MGCLS, sources).numpy().reshape(-1, SIZE, SIZE)
    total = (cluster.relics / 0.4 + cluster.galaxy / 0.1) * (MGCLS.freq_hz[:, None, None] / MGCLS.reference_hz) ** index
    return polarisation + noise() + 1j * noise(), total + noise()


def compare_with_truth(cluster: Cluster, files: dict[str, Path]) -> dict[str, float]:
    """Computes figures of merit of a run's maps, by their labels."""
    maps = {name: fits.getdata(path) for name, path in files.items() if path.suffix == ".fits"}
    bright = maps["snr"] > 10
    relic, galaxy = bright & (cluster.relics > cluster.galaxy), bright & (cluster.galaxy > 100e-6)
    thin, empty = relic & (cluster.dispersion == 0), cluster.relics + cluster.galaxy < 1e-6
    miss = np.abs(maps["unet_rm_residual"] - (cluster.rm - FOREGROUND_RADM2))
    classical_miss = np.abs(maps["phiPeakPIfit_rm2"] - cluster.rm)
    angle_miss = np.abs((maps["unet_b_angle"] - np.degrees(cluster.b_angle_rad) + 90) % 180 - 90)
    snr = cluster.relics / CHANNEL_NOISE_JY * len(MGCLS) ** 0.5
    faint, half_resolution = (snr > 2) & (snr < 4) & (cluster.galaxy < 1e-6), MGCLS.resolution_radm2 / 2
    pooled_miss = np.abs(maps["pool_rm"] - cluster.rm)
    pooled = faint & np.isfinite(pooled_miss)
    return {
        "Relics: median RM error of the U-Net, rad/m2": np.median(miss[relic]),
        "Relics: the same for RMCLEAN": np.median(classical_miss[relic]),
        "Relics: % of RMs within their 1 sigma (ideal 68)": 100 * np.mean(miss[relic] < maps["unet_rm_err"][relic]),
        "Relics: median error of the field direction, deg": np.median(angle_miss[relic]),
        "Relics: polarised fraction at the shock (true 0.4)": np.median(maps["unet_frac_pol"][thin]),
        "Relics: % of thin pixels called complex": 100 * np.mean(maps["cnn_p_complex"][thin] > 0.5),
        "Galaxy: median RM error of the U-Net, rad/m2": np.median(miss[galaxy]),
        "Galaxy: the same for RMCLEAN": np.median(classical_miss[galaxy]),
        "Galaxy: % with both Faraday peaks found": 100 * np.mean(maps["unet_n_components"][galaxy] == 2),
        "Galaxy: % called complex": 100 * np.mean(maps["cnn_p_complex"][galaxy] > 0.5),
        "Faint relic (S/N 2 to 4): % with a right RM alone": 100 * np.mean(miss[faint] < half_resolution),
        "Faint relic: the same, pooled": 100 * np.mean(pooled_miss[faint] < half_resolution),
        "Faint relic: % within their 1 sigma": 100 * np.mean((pooled_miss < maps["pool_rm_err"])[pooled]),
        "Faint relic: polarised fraction (true 0.4)": np.nanmedian(maps["pool_frac_pol"][pooled]),
        "Empty sky: % detected (expected 0.01)": 100 * np.mean(np.isfinite(maps["unet_rm"][empty])),
        "Measured / true noise": np.median(maps["noise"]) / CHANNEL_NOISE_JY * len(MGCLS) ** 0.5,
    }


def claim_folder(folder: Path, mark: str) -> Path:
    """Starts a demo's parset with the line `mark`, and returns its path.

    A folder that holds anything else is refused.
    """
    parset = folder / "demo.in"
    ours = parset.is_file() and parset.read_bytes().startswith(mark.encode())
    if folder.exists() and any(folder.iterdir()) and not ours:
        raise InputError(f"{folder} holds other files, which the demo might replace. Give it a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    parset.write_text(mark, encoding="utf-8")
    return parset


def write_parset(parset: Path, mark: str, keys: dict) -> str:
    """Writes a demo's parset, and returns words that say so."""
    settings = {**keys, "out_dir": parset.parent / "products", "overwrite": "true"}
    lines = [mark, *(f'{key} = "{value}"' for key, value in settings.items()), ""]
    parset.write_text("\n".join(lines), encoding="utf-8")
    names = sorted(path.name for path in parset.parent.iterdir() if path.is_file())
    return f"Wrote {', '.join(names)} in {parset.parent}."


def demo_text(heading: str, figures: dict[str, float], parset: Path, files: dict[str, Path]) -> str:
    """Formats a demo's figures of merit for the terminal."""
    lines = [f"  {name:<52}{value:7.3g}" for name, value in figures.items()]
    return "\n".join([heading, *lines, f"The parset is {parset}. Open {files['report.html']}."])


def run_demo(folder: Path, inputs_only: bool = False) -> str:
    """Simulates and analyses the cluster.

    Args:
        folder: Where the cubes, the parset and the products go. It must be empty, new, or that of an earlier demo.
        inputs_only: Whether to stop once the inputs are written.

    Returns:
        The text to print: the comparison with the truth, or the files that were written.
    """
    parset, rng = claim_folder(folder, MARK), np.random.default_rng(0)
    cluster = make_cluster(rng)
    keys = write_mock_cubes(folder, MGCLS, *observe_cluster(cluster, rng), BEAM_PIXELS)
    (regions := folder / "regions.reg").write_text(REGIONS, encoding="utf-8")
    search = {"stages": "synthesis, rmclean, unet, cnn, pool", "phi_max": 256, "galactic_rm": FOREGROUND_RADM2}
    written = write_parset(parset, MARK, {**keys, **search, "redshift": REDSHIFT, "apertures": regions})
    if inputs_only:
        return written
    files = run_job(read_settings(parset))
    return demo_text(
        "Against the truth, where the S/N is over 10 unless it says otherwise:",
        compare_with_truth(cluster, files),
        parset,
        files,
    )
