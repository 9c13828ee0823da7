"""What is timed: each of our interfaces and each peer, on the files in the current folder; and the meters."""

import importlib.util
import multiprocessing
import os
import re
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
from astropy.io import fits
from speed_inputs import SIGMA_JY

import rmdl_task
from rmdl_task import cli

ALL, LEARNED = "synthesis,rmclean,unet,cnn", "unet,cnn"
COMMON = {"galactic_rm": "none", "plots": False, "device": "cpu", "workers": 1, "memory_limit": "1GB", "out_dir": "out"}
_PEER_CELLS = 10  # a resolution: the default of both peers, and coarser than ours
_OUR_MODULES = ["driver.files", "analysis.stages.rmclean", "analysis.stages.unet", "analysis.stages.cnn"]
_OUR_MODULES += ["outputs.catalogue", "outputs.figures.sky_maps", "tools.plot", "tools.sky_map", "tools.injection"]
_PEER_MODULES = [f"RMtools_3D.{name}" for name in ("do_RMsynth_3D", "do_RMclean_3D", "RMpeakfit_3D")]
_PEER_MODULES += [f"RMtools_1D.do_{name}_1D" for name in ("RMsynth", "RMclean")]
_PEER_MODULES += [f"rm_lite.tools_{kind}.{name}" for kind in ("1d", "3d") for name in ("rmsynth", "rmclean")]


def import_everything():
    """So that a fork of this process has nothing left to import."""
    for name in (*(f"rmdl_task.{name}" for name in _OUR_MODULES), *_PEER_MODULES):
        importlib.import_module(name)


def _metered(job, arguments):
    with Path("log.txt").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    began = time.process_time()
    spent_s = job(*arguments) or time.process_time() - began
    return spent_s, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(job, *arguments, fresh=False):
    """CPU seconds, or those that the job returns, and peak MB. It runs in a fork, or in a `fresh` interpreter."""
    sys.stdout.flush()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn" if fresh else "fork")) as pool:
        return pool.submit(_metered, job, arguments).result()


def cpu_s(job, *arguments):
    """Without the imports."""
    return measure(job, *arguments)[0]


def programs_cpu_s(*commands):
    """Of whole programs, from start to exit."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    for program, *arguments in commands:
        subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def new_run(keys):
    """The command's arguments. The last run's products are removed, or it would find that it is finished."""
    shutil.rmtree("out", ignore_errors=True)
    return [f"{key}={value}" for key, value in (COMMON | keys).items()]


def command(keys):
    if cli.main(new_run(keys)):
        raise RuntimeError(Path("log.txt").read_text())


def tool(*arguments):
    if cli.tools(list(arguments)):
        raise RuntimeError(Path("log.txt").read_text())


def python_run(keys):
    new_run(keys)
    rmdl_task.run(**COMMON | keys)


def python_analyse(stages):
    q, u, i = (fits.getdata(f"{stokes}.fits")[0] for stokes in "QUI")
    rmdl_task.analyse(np.loadtxt("freq.txt"), q, u, SIGMA_JY, i, stages=stages, device="cpu")


def has_casa():
    return all(importlib.util.find_spec(name) for name in ("casatasks", "casadata"))


def casa_task(keys):
    """What CASA's generated wrapper calls, with CASA and its logger loaded. Returns the CPU seconds after that."""
    data, config = Path(importlib.util.find_spec("casadata").origin).parent / "__data__", Path("casa.py").absolute()
    config.write_text(f"measurespath = {str(data)!r}\nmeasures_auto_update = False\ndata_auto_update = False\n")
    os.environ.update(HOME=str(config.parent), CASASITECONFIG=str(config))  # or it would try to download
    sys.argv = sys.argv[:1]
    importlib.import_module("casatasks")
    from rmdl_task.casa.task_rmdl import OPTIONS, casa_default, rmdl

    Path("parset.in").write_text("\n".join(new_run(keys)))
    began = time.process_time()
    rmdl("parset.in", *map(casa_default, OPTIONS.values()))
    return time.process_time() - began


def _depths_radm2(band):
    return band.default_phi_max_radm2, band.resolution_radm2 / _PEER_CELLS


def rm_tools_commands(band):
    """Synthesis, RMCLEAN to 3 sigma and the peak maps, over the band's default range."""
    return [
        "rmsynth3d Q.fits U.fits freq.txt -l {} -d {}".format(*_depths_radm2(band)).split(),
        f"rmclean3d FDF_real_dirty.fits RMSF_real.fits -c {3 * SIGMA_JY / len(band) ** 0.5:.12f}".split(),
        ["rmtools_peakfitcube", "FDF_clean_real.fits", "freq.txt", "peak_", "-p"],
    ]


def rm_tools(band):
    for sys.argv in rm_tools_commands(band):
        entry_points(group="console_scripts")[sys.argv[0]].load()()


def rm_lite(band):
    import dask
    from rm_lite.tools_3d.rmclean import run_rmclean_from_synth
    from rm_lite.tools_3d.rmsynth import rmsynth_3d

    cubes = (fits.getdata(f"{stokes}.fits")[0].astype(np.float32) for stokes in "QU")
    q, u = (dask.array.from_array(cube, chunks=(-1, 50, -1)) for cube in cubes)
    phi_max, step = _depths_radm2(band)
    with dask.config.set(scheduler="synchronous"):
        dirty = rmsynth_3d(
            q, u, band.freq_hz, np.full(len(band), SIGMA_JY**-2), phi_max_radm2=phi_max, d_phi_radm2=step
        )
        cleaned = run_rmclean_from_synth(dirty, auto_mask=5, auto_threshold=3, max_iter=1000)
        fits.writeto("rm_lite_rm.fits", cleaned.peak_rm_map.compute(), overwrite=True)


def _rows(count):
    names = ("freq", *(f"stokes{stokes}{end}" for end in ("", "_error") for stokes in "IQU"))
    return [[np.array(row[name], float) for name in names] for row in fits.getdata("table.fits")[:count]]


def rm_tools_1d(count, phi_max_radm2):
    from RMtools_1D.do_RMclean_1D import run_rmclean
    from RMtools_1D.do_RMsynth_1D import run_rmsynth

    rows, began = _rows(count), time.process_time()
    for row in rows:
        run_rmclean(*run_rmsynth(row, phiMax_radm2=phi_max_radm2, nBits=64), -3)
    return time.process_time() - began


def rm_lite_1d(count, phi_max_radm2):
    from rm_lite.tools_1d.rmclean import run_rmclean_from_synth
    from rm_lite.tools_1d.rmsynth import run_rmsynth

    rows, began = _rows(count), time.process_time()
    for freq_hz, i, q, u, sigma_i, sigma_q, sigma_u in rows:
        dirty = run_rmsynth(freq_hz, q + 1j * u, sigma_q + 1j * sigma_u, i, sigma_i, phi_max_radm2=phi_max_radm2)
        run_rmclean_from_synth(dirty, auto_mask=5, auto_threshold=3, max_iter=1000)
    return time.process_time() - began
