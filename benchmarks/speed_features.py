"""What each feature adds to a default run: the table `features` of speed.py."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import speed_jobs as jobs
from astropy.io import fits
from astropy.table import Table
from speed_jobs import cpu_s

from rmdl_task.faraday.telescopes import MGCLS, POSSUM, even_band

sys.path.append(str(Path(__file__).absolute().parent.parent / "tests"))
from surveys import Sky, write_cubes, write_table

BEAM_PIXELS, SPACING_PIXELS, LEAKAGE = 4, 32, 0.015
# MGCLS's band in even channels, and POSSUM's; each with the side of its field in pixels.
FIELDS = {"12 channels": (even_band(*MGCLS.freq_hz[[0, -1]], 12), 1024), "288 channels": (POSSUM, 320)}
SMALL_SIDE = 192
REGIONS = ("box({half},{half},{half},{half},0)", "panda({half},{half},0,360,2,0,{half},3)")
BY_HAND = {"field_calibration": "none"}


def with_psfs(keys):
    """The same cubes under CASA's names, as if nothing had been cleaned."""
    for name in keys.values():
        cube, header = fits.getdata(name, header=True)
        y, x = np.indices(cube.shape[1:]) - len(cube[0]) // 2
        psf = (16 ** -((x * x + y * y) / BEAM_PIXELS**2)).astype(np.float32)
        for part, values in {"image": cube, "residual": cube, "model": 0 * cube, "psf": psf + 0 * cube}.items():
            fits.writeto(name.replace(".fits", f".{part}.fits"), values, header, overwrite=True)
    return {key: name.replace(".fits", ".image.fits") for key, name in keys.items()}


def field_times(band, side):
    """Yields each feature with the CPU seconds of the run with it and without it."""

    def timed(keys, job=jobs.command):
        return cpu_s(job, {"phi_max": 1000} | keys)

    def cubes(sky, leakage=0.0):
        return write_cubes("tile", rng, sky, band, sky.spectra(band, leakage), side, 2.3 * 0.5 * BEAM_PIXELS / side)

    rng, listed = np.random.default_rng(0), {"sources": "list.csv"}
    sky = Sky.draw(rng, side // SPACING_PIXELS)
    sky = replace(sky, total=sky.total * 3 / len(band) ** 0.5)
    keys = cubes(sky)
    maps, grid = timed(keys | BY_HAND), timed(keys | listed | BY_HAND)
    yield "Field calibration of clean cubes, for maps", timed(keys), maps
    yield "PSFs, for maps", timed((restored := with_psfs(keys)) | BY_HAND), maps
    yield "PSFs, with `sources`", timed(restored | listed | BY_HAND), grid
    Path("regions.reg").write_text("\n".join(["image", *REGIONS]).format(half=side // 2))
    regions = {"apertures": "regions.reg"}
    yield "`apertures` on maps: pooling, 7 regions, their structure functions", timed(keys | regions | BY_HAND), maps
    yield "`apertures` with `sources`", timed(keys | listed | regions | BY_HAND), grid
    Table({"ra": sky.where.ra.deg, "dec": sky.where.dec.deg, "rm": sky.rm, "rm_err": 1 + 0 * sky.rm}).write(
        "rms.csv", overwrite=True
    )
    yield "A catalogue as the foreground, for maps", timed(keys | BY_HAND | {"galactic_rm": "rms.csv"}), maps

    pairs = np.where(np.arange(len(sky.rm)) % 2, np.roll(sky.offset, 1) + 2.3 * BEAM_PIXELS / side, sky.offset)
    yield (
        "`sources` that are all in pairs, a beam apart",
        timed(cubes(replace(sky, offset=pairs)) | listed | BY_HAND),
        grid,
    )
    keys = cubes(sky, LEAKAGE)
    yield "Field calibration of leaking cubes, for maps", timed(keys), maps
    yield "Field calibration of leaking cubes, with `sources`", timed(keys | listed), grid
    clean, leaking = (
        {"spectra": write_table(f"{own}.fits", rng, sky, band, sky.spectra(band, own))} for own in (0, LEAKAGE)
    )
    yield (
        "Field calibration of a leaking table, by `rmdl_task.run`",
        timed(leaking, jobs.python_run),
        timed(clean | BY_HAND, jobs.python_run),
    )


def features(side):
    """CPU seconds of a default run with each feature, and without it."""
    sizes = [(name, band, pixels) for name, (band, large) in FIELDS.items() for pixels in (SMALL_SIDE, side(large))]
    yield ["Feature", *(f"{name}, {pixels}²" for name, _, pixels in sizes)]
    for row in zip(*[list(field_times(band, pixels)) for _, band, pixels in sizes], strict=True):
        yield [row[0][0], *(f"{with_it:.1f} / {without:.1f}" for _, with_it, without in row)]
