"""Structure functions, scatters and mean QU-fits against the truth; the moments and noise of a filled field.

python benchmarks/screens.py [maps] [grids] [qufit] [moments] [noise] [--seeds N]
"""

import argparse
import contextlib
import logging
import tempfile
from pathlib import Path

import numpy as np
import torch
from astropy.io import fits
from astropy.table import Table
from pooling import QUIET, SIGMA, print_table
from scipy import ndimage

import rmdl_task
from rmdl_task.faraday.simulate.extended import Emission, turbulence
from rmdl_task.faraday.simulate.sources import Sources, observe
from rmdl_task.faraday.telescopes import MGCLS, even_band
from rmdl_task.imaging.screen.scatter import source_scatter
from rmdl_task.imaging.screen.structure_function import structure_function
from rmdl_task.tools.mock_cubes import PIXEL_DEG, write_mock_cubes

BEAM, SIZE, INSIDE = 3.0, 168, np.s_[9:159, 9:159]
LOFAR = even_band(120e6, 168e6, 120)
# The S/N a beam; the screen's rms in resolutions; and its outer scale in beams, 0 for a gradient, or minus the FWHM
# of a Gaussian correlation.
SCREENS = {
    "S/N 20": (20, 0.15, 25),
    "S/N 7": (7, 0.15, 25),
    "S/N 5": (5, 0.15, 25),
    "S/N 3": (3, 0.15, 25),
    "S/N 3, strong screen": (3, 0.4, 25),
    "S/N 4, eddies of 6 beams": (4, 0.15, 6),
    "S/N 4, a gradient": (4, 0.4, 0),
    "S/N 4, smooth bumps of 5 beams": (4, 0.2, -5),
}
QUFITS = ((8, 8), (20, 8), (20, 3), (20, 0))  # the S/N, and sigma_RM
BANDS = {
    "MGCLS, 12 channels": MGCLS,
    "L band, 32": even_band(900e6, 1670e6, 32),
    "Single dish, 118": even_band(1280e6, 1750e6, 118),
    "LOFAR, 120": LOFAR,
}
SHEETS = {
    "Two, at S/N 30 and 20": ((30, -2), (20, 2)),
    "Two, at S/N 5 and 4": ((5, -2), (4, 2)),
    "Two, at S/N 500 and 300": ((500, -2), (300, 2)),
    "Five, at S/N 15, half a resolution apart": tuple((15, depth / 2) for depth in range(5)),
}


def beam_noise(rng, *shape):
    smooth = ndimage.gaussian_filter(rng.standard_normal(shape), BEAM / 2.3548 / 2**0.5, mode="wrap", axes=(-2, -1))
    return SIGMA * smooth / smooth.std()


def run_region(rng, signal, total, shape, **keys):
    """On MGCLS cubes of these (channel, y, x) signals."""
    q, u, i = beam_noise(rng, 3, *signal.shape)
    Path("region.reg").write_text(f"image\n{shape}\n")
    files = write_mock_cubes(Path(), MGCLS, signal + q + 1j * u, total + i, BEAM)
    return rmdl_task.run(**files, **QUIET, apertures="region.reg", phi_max=250, **keys)


def true_structure(rm, pixels):
    steps = pixels * np.exp(1j * np.pi * np.arange(12) / 12)
    return np.mean([np.nanmean((rm - ndimage.shift(rm, (s.real, s.imag), cval=np.nan)) ** 2) for s in steps])


def on_map(seed, snr, rms, outer_beams):
    rng, shape, whole = np.random.default_rng(seed), (SIZE, SIZE), (slice(None), slice(None))
    if outer_beams > 0:
        pattern = turbulence(rng, shape, (BEAM, BEAM), outer_beams)
    elif outer_beams:
        pattern = ndimage.gaussian_filter(rng.standard_normal(shape), -outer_beams * BEAM / 2.3548 / 2**0.5)
    else:
        pattern = np.indices(shape)[1] - SIZE / 2
    rm = 20 + rms * MGCLS.resolution_radm2 * pattern / pattern.std()
    truth = Emission(np.full(shape, snr * SIGMA / len(MGCLS) ** 0.5), rm, np.full(shape, 0.4))
    cubes = (part.reshape(-1, *shape) for part in (truth.polarisation(MGCLS, *whole), truth.total(MGCLS, *whole, 0.3)))
    rows = Table.read(run_region(rng, *cubes, "box(84.5,84.5,150,150,0)", stages="pool")["structure_function"])
    beams = np.array(rows["separation"]) / 3600 / PIXEL_DEG / BEAM
    true = np.array([true_structure(rm[INSIDE], BEAM * each) for each in beams])
    found = {}
    for title, part in (("2 to 4", (beams > 2) & (beams < 4)), ("4 to 12", (beams > 4) & (beams < 12))):
        found[f"{title} beams: measured / true"] = np.mean((rows["value"] / true)[part])
        plain = rows["value"] + rows["noise"] - rows["smoothed_away"]
        found[f"{title} beams: uncorrected / true"] = np.mean((plain / true)[part])
    return found | {"Within 1 sigma, %": 100 * np.mean(np.abs(rows["value"] - true) < rows["value_err"])}


def on_grid(seed, count):
    """Sources with 6 rad/m2 of their own and errors of 1 to 6, behind a screen of 8 rad/m2 with eddies of 0.3 deg."""
    rng = np.random.default_rng(seed)
    place, noise = np.radians(rng.uniform(-1.5, 1.5, (count, 2))), rng.uniform(1, 6, count)
    waves, length = rng.standard_normal((2, 400)), np.radians(0.3)
    screen = 8 * (2 / 400) ** 0.5 * np.cos(place @ waves / length + rng.uniform(0, 2 * np.pi, 400)).sum(1)
    own = 6 * rng.standard_normal(count) + noise * rng.standard_normal(count)
    rows = structure_function(np.c_[place, np.sqrt(1 - (place**2).sum(1))], screen + own, noise)
    true = 2 * 6**2 + 2 * 8**2 * (1 - np.exp(-0.5 * (np.radians(rows["separation"] / 3600) / length) ** 2))
    scatter = source_scatter(own, noise)
    return {
        "Structure function / true": np.mean(rows["value"] / true),
        "Within 1 sigma, %": 100 * np.mean(np.abs(rows["value"] - true) < rows["value_err"]),
        "Scatter / true": scatter["rm_scatter"] / 6,
        "Its own within 1 sigma, %": 100 * (abs(scatter["rm_scatter"] - 6) < scatter["rm_scatter_err"]),
    }


def spectra_of(band, flux, rm, angle, dispersion):
    """(channel, spectrum), from values (component, spectrum)."""
    parts = (
        torch.tensor(np.array(part), dtype=torch.float32) for part in np.broadcast_arrays(flux, rm, angle, dispersion)
    )
    return observe(band, Sources(*parts, index=torch.full((1,), -0.7))).numpy()


def qufit_means(seed, snr, dispersion, fraction=0.4):
    rng, shape = np.random.default_rng(seed), (len(MGCLS), 33, 33)
    signal = spectra_of(MGCLS, [[1.0]], 20.0, 0.4, dispersion)[..., None]
    total = (MGCLS.freq_hz[:, None, None] / MGCLS.reference_hz) ** -0.7
    intrinsic = np.abs(signal[-1] / total[-1]) * np.exp(2 * (dispersion * MGCLS.lambda_sq_m2[-1]) ** 2)
    scale = snr * SIGMA / np.linalg.norm(signal) * np.ones(shape)
    np.savetxt("noise.txt", np.full(len(MGCLS), SIGMA))
    found, cubes = {}, (signal * scale, total * intrinsic / fraction * scale)
    for title, models in (("Default models", None), ("Screen alone", "screen")):
        keys = {"stages": "qufit", "qufit_models": models, "noise_file": "noise.txt"}
        (row,) = Table.read(run_region(rng, *cubes, "circle(17,17,15)", **keys)["apertures"])
        for name, true in (("p0", fraction), ("sigma_rm", dispersion)):
            found[f"{title}: {name}"] = row[f"qufit_{name}"]
            found[f"{title}: {name}, sigmas off"] = (row[f"qufit_{name}"] - true) / row[f"qufit_{name}_err"]
    return found


def with_faint_sheet(seed, snr, count=300):
    """Sheets at S/N 30 and 20 at -3 and 4 rad/m2, and a third at 10."""
    rng, noise = np.random.default_rng(seed), len(LOFAR) ** -0.5
    flux, rm = np.array([[30], [20], [snr]]) * noise, np.array([[-3.0], [4.0], [10.0]])
    data = spectra_of(LOFAR, flux, rm, rng.uniform(0, np.pi, (3, count)), 0.0)
    q, u = rng.standard_normal((2, *data.shape))
    found = rmdl_task.analyse(LOFAR.freq_hz, data.real + q, data.imag + u, 1.0, stages="rmclean, unet", phi_max=30)
    mean = np.average(rm, weights=flux)
    true = {
        "pol_int_total": flux.sum(),
        "rm_mean": mean,
        "rm_dispersion": np.average((rm - mean) ** 2, weights=flux) ** 0.5,
    }
    row = {"Found, %": 100 * np.mean(found["unet_n_components"] == 3)}
    for name, value in true.items():
        row[f"`unet_{name}`"] = np.median((found[f"unet_{name}"] - value) / found[f"unet_{name}_err"])
    return row | {"`rmclean_m0` / true": np.median(found["rmclean_m0"]) / flux.sum()}


def filled_noise(seed, sheets):
    """The measured noise over the true one, where sheets of these S/Ns and depths (in resolutions) fill the field."""
    rng, shape, found = np.random.default_rng(seed), (72, 72), {}
    for title, band in BANDS.items():
        q, u = beam_noise(rng, 2, len(band), *shape)
        cube = q + 1j * u
        for snr, depth in sheets:
            size, rm, angle = (turbulence(rng, shape, (2 * BEAM,) * 2, 12) for _ in range(3))
            flux = snr * SIGMA / len(band) ** 0.5 * np.exp(0.2 * size)
            sheet = Emission(flux, band.resolution_radm2 * (depth + 0.15 * rm), 0.4 * angle)
            cube += sheet.polarisation(band, slice(None), slice(None)).reshape(cube.shape)
        try:
            files = rmdl_task.run(
                **write_mock_cubes(Path(), band, cube, None, BEAM), **QUIET, stages="cnn", threshold=1e5
            )
            found[title] = np.median(fits.getdata(files["noise"])) / SIGMA * len(band) ** 0.5
        except rmdl_task.InputError:
            found[title] = np.nan
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["maps", "grids", "qufit", "moments", "noise"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("rmdl_task").addHandler(logging.NullHandler())
    torch.set_num_threads(1)
    seeds = range(options.seeds)
    tables = {
        "maps": ("Screen", on_map, SCREENS, seeds),
        "grids": ("Sources", on_grid, {count: (count,) for count in (30, 300, 3000)}, range(40 * options.seeds)),
        "qufit": ("S/N, sigma_RM", qufit_means, {str(case)[1:-1]: case for case in QUFITS}, seeds[:1]),
        "moments": ("S/N of the third", with_faint_sheet, {snr: (snr,) for snr in (0, 2, 4, 6, 8)}, seeds[:1]),
        "noise": ("Sheets", filled_noise, {name: (sheets,) for name, sheets in SHEETS.items()}, seeds[:1]),
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for title, measure, cases, own_seeds in (tables[part] for part in options.parts):
            print_table(title, {name: [measure(seed, *case) for seed in own_seeds] for name, case in cases.items()})


if __name__ == "__main__":
    main()
