"""Peak memory of runs on long tables, at the lowest `memory_limit`: python benchmarks/tables.py FOLDER [SCALE]

One run has a source list that lies nearly all off the image, and the other a PolSpectra table.
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table

from rmdl_task.faraday.telescopes import POSSUM
from rmdl_task.tools.mock_cubes import write_mock_cubes

LISTED, SPECTRA, SIZE = 50_000, 20_000, 64
KEYS = {"memory_limit": "100MB", "workers": 1, "stages": "unet", "phi_max": 500, "galactic_rm": 0, "plots": False}
# A child's peak memory starts from that of its parent, so a small go-between starts the run.
METER = "import os, subprocess, sys; child = subprocess.Popen(sys.argv[1:]); print(*os.wait4(child.pid, 0)[2][:3])"


def source_list(folder, count, rng):
    cubes = 1e-4 * rng.standard_normal((3, len(POSSUM), SIZE, SIZE))
    keys = write_mock_cubes(folder, POSSUM, cubes[0] + 1j * cubes[1], cubes[2])
    header, ra, dec = fits.getheader(keys["stokes_q"]), rng.uniform(0, 360, count), rng.uniform(-90, 30, count)
    ra[0], dec[0] = header["CRVAL1"], header["CRVAL2"]
    names = [f"SB10000_component_{number}a" for number in range(count)]
    Table({"name": names, "ra": ra, "dec": dec}).write(folder / "list.csv", overwrite=True)
    return keys | {"sources": folder / "list.csv"}


def polspectra(folder, count, rng):
    """One source in ten is polarised."""
    shape = count, len(POSSUM)
    signal = (np.arange(count) % 10 == 0)[:, None] * np.exp(2j * rng.normal(0, 50, (count, 1)) * POSSUM.lambda_sq_m2)
    values = {"I": 20.0, "Q": signal.real, "U": signal.imag}
    arrays = {f"stokes{name}": 1e-3 * (own + rng.standard_normal(shape, np.float32)) for name, own in values.items()}
    arrays |= {f"stokes{name}_error": np.broadcast_to(1e-3, shape) for name in values}
    columns = [fits.Column(name, "QE()", array=list(rows)) for name, rows in arrays.items()]
    columns += [fits.Column("freq", "QD()", array=[POSSUM.freq_hz] * count)]
    columns += [fits.Column(name, "D", array=rng.uniform(0, 30, count)) for name in ("ra", "dec")]
    fits.BinTableHDU.from_columns(columns).writeto(folder / "table.fits", overwrite=True)
    return {"spectra": folder / "table.fits"}


def main(folder, scale=1):
    for make, count in ((source_list, 10), (source_list, LISTED * scale), (polspectra, SPECTRA * scale)):
        (own := Path(folder).absolute() / f"{make.__name__}_{count}").mkdir(parents=True)
        keys = KEYS | make(own, count, np.random.default_rng(0))
        command = [sys.executable, "-m", "rmdl_task", *(f"{key}={value}" for key, value in keys.items())]
        began = time.monotonic()
        used = subprocess.run([sys.executable, "-c", METER, *command], cwd=own, capture_output=True, text=True)
        assert (own / "rmdl_out" / "rmdl_run.json").exists(), used.stderr
        peak_mb = float(used.stdout.split()[-1]) / 1024
        print(f"{make.__name__:12} {count:9} rows {peak_mb:6.0f} MB {time.monotonic() - began:6.0f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
