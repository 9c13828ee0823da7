"""Speed and memory of the whole command on a CPU, beside RM-Tools and rm-lite (pip install '.[benchmark]').

    python benchmarks/speed.py peers scale memory

A tenth of the pixels are lit, and a third of those hold two components. Start-up is counted for rmdl_task, and
taken out for the others.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from astropy.io import fits
from gpu import lit_spectra

from rmdl_task.faraday.simulate.sources import Draw
from rmdl_task.faraday.telescopes import MGCLS, POSSUM
from rmdl_task.tools.mock_cubes import mock_header

SIGMA_JY = 15e-6
# Run by a fresh interpreter, because a child's peak memory starts from that of its parent.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=open("log.txt", "w"))
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


def write_field(folder, band, size):
    y, x = np.ogrid[:size, :size]
    lit = np.hypot(x % 40 - 19.5, y % 40 - 19.5) < 40 * (0.1 / np.pi) ** 0.5
    draw, rng = Draw(0, torch.device("cpu")), np.random.default_rng(0)
    sizes = np.diff(np.r_[0 : lit.sum() : 2**21 // len(band), lit.sum()])
    sources = np.concatenate([lit_spectra(band, int(count), draw)[0].numpy() for count in sizes], 1)
    total = 5 * np.abs(sources).mean(0) * (band.freq_hz[:, None].astype(np.float32) / 1.2e9) ** -0.7
    for stokes, values in (("Q", sources.real), ("U", sources.imag), ("I", total)):
        cube = rng.standard_normal((1, len(band), size, size), np.float32)
        cube[0][:, lit] = values + (cube[0][:, lit] if stokes == "I" else 0)
        cube *= SIGMA_JY
        header = mock_header(band, stokes, cube.shape)
        header["CTYPE3"] = "FREQ"  # RM-Tools cannot find Obit's axis
        fits.writeto(folder / f"{stokes}.fits", cube, header, overwrite=True)
    np.savetxt(folder / "freq.txt", band.freq_hz)


def metered(folder, *command):
    """CPU seconds, wall seconds, and the peak memory in MB of the largest process."""
    began = time.monotonic()
    program = Path(sys.executable).with_name(command[0])
    cpu_s, peak_mb = subprocess.check_output(
        [sys.executable, "-c", METER, program, *map(str, command[1:])], cwd=folder
    ).split()
    return float(cpu_s), time.monotonic() - began, float(peak_mb)


def ours(folder, label, band, size, **keys):
    keys = {"stages": "unet,cnn", "workers": 1, "memory_limit": "1GB", "phi_max": 256, "phi_step": 1, **keys}
    fixed = ["stokes_q=Q.fits", "stokes_u=U.fits", "stokes_i=I.fits", "galactic_rm=none", "plots=false", "device=cpu"]
    with tempfile.TemporaryDirectory(dir=folder) as out:
        cpu_s, wall_s, peak_mb = metered(
            folder, "rmdl_task", *fixed, f"out_dir={out}", *(f"{key}={value}" for key, value in keys.items())
        )
    stages = next(line for line in (folder / "log.txt").read_text().splitlines() if "Time, s" in line)
    print(f"| {label} | {len(band)} | {size} | {size**2 / cpu_s:,.0f} | {wall_s:.1f} | {peak_mb:.0f} |", flush=True)
    print(stages, file=sys.stderr)


def rm_tools_cpu_s(folder, band):
    return sum(
        metered(folder, *command.split())[0]
        for command in (
            "rmsynth3d Q.fits U.fits freq.txt -l 256 -d 1",
            f"rmclean3d FDF_real_dirty.fits RMSF_real.fits -c {3 * SIGMA_JY / len(band) ** 0.5:.12f}",
            "rmtools_peakfitcube FDF_clean_real.fits freq.txt peak_ -p",
        )
    )


def rm_lite_cpu_s(folder, _band):
    return metered(folder, "python", Path(__file__).absolute().with_name("rm_lite_chain.py"), SIGMA_JY)[0]


def peers(folder):
    for band, size in ((MGCLS, 2048), (POSSUM, 640)):
        for name, cpu_s in (
            ("RM-Tools' three commands", rm_tools_cpu_s),
            ("rm-lite, synthesis and RMCLEAN", rm_lite_cpu_s),
        ):
            costs = []
            for side in (40, 200):
                write_field(folder, band, side)
                costs.append(cpu_s(folder, band))
            print(f"| {name} | {len(band)} | 200 | {(200**2 - 40**2) / (costs[1] - costs[0]):,.0f} | | |", flush=True)
        write_field(folder, band, 640)
        ours(folder, "All four stages", band, 640, stages="rmclean,unet,cnn")
        write_field(folder, band, size)
        ours(folder, "`unet`, `cnn`", band, size)


def scale(folder):
    for size in (1140, 3600):
        write_field(folder, MGCLS, size)
        ours(folder, "`unet`, `cnn`", MGCLS, size)
    ours(folder, "`unet`, `cnn`, two workers", MGCLS, 3600, workers=2)
    # What the machine itself allows: two cores may share caches and memory bandwidth.
    with ThreadPoolExecutor(2) as both:
        list(both.map(lambda _: ours(folder, "One worker, beside another such run", MGCLS, 3600), range(2)))


def memory(folder):
    write_field(folder, POSSUM, 1000)
    ours(folder, "3.5 GB of cubes, `memory_limit = 300MB`", POSSUM, 1000, memory_limit="300MB")
    write_field(folder, MGCLS, 320)
    ours(
        folder,
        "All four stages, `write_cubes`, `memory_limit = 300MB`",
        MGCLS,
        320,
        stages="rmclean,unet,cnn",
        write_cubes=True,
        memory_limit="300MB",
    )


def main():
    parts = {"peers": peers, "scale": scale, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    chosen = parser.parse_args().parts
    print("| Run | Channels | Side, pixels | Pixels a CPU-second | Wall time, s | Peak MB |\n|---|---|---|---|---|---|")
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
