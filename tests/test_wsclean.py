"""A known sky, imaged by WSClean. See .ci/run for what it needs."""

import os
import subprocess
from pathlib import Path

import numpy as np
import observe
import pytest
from astropy.table import Table
from fields import run

from rmdl_task.faraday.flags import Flag

pytestmark = pytest.mark.programs


def test_a_cleaned_point_and_an_uncleaned_halo():
    environment = {"PATH": os.environ["PATH"], "HOME": str(Path.cwd()), "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run(["/usr/bin/python3", observe.__file__, "sky.ms"], check=True, env=environment, timeout=60)
    image = f"-size {observe.SIDE} {observe.SIDE} -scale {observe.CELL_ARCSEC}asec -weight briggs 0 -no-mf-weighting"
    clean = "-niter 2000 -mgain 0.8 -auto-threshold 8 -beam-size 20 -no-update-model-required"
    command = f"wsclean -j 1 -abs-mem 1 -name img {image} -pol IQU -channels-out 16 -use-wgridder {clean} sky.ms"
    subprocess.run(command.split(), check=True, env=environment, stdout=subprocess.DEVNULL, timeout=200)

    sources = observe.POINT, observe.HALO
    Path("both.reg").write_text("image;" + ";".join(f"circle({x + 1},{y + 1},{10 + w})" for x, y, w, *_ in sources))
    keys = {f"stokes_{stokes.lower()}": f"img-*-{stokes}-image.fits" for stokes in "IQU"}
    found = run(**keys, stages="rmclean, unet, cnn", apertures="both.reg", catalogue=True, plots=True)
    scale = (found.header("pool_rm")["REFFREQ"] / observe.REFERENCE_HZ) ** observe.INDEX
    for row, (*_, flux, rm) in zip(Table.read(found["files"]["apertures"]), sources, strict=True):
        assert row["pol_flux"] == pytest.approx(observe.FRACTION * flux * scale, rel=0.1)
        assert row["frac_pol"] == pytest.approx(observe.FRACTION, rel=0.1)
        assert row["stokes_i_index"] == pytest.approx(observe.INDEX, abs=0.2)
        assert row["rm_mean"] == pytest.approx(rm, abs=4) and not row["flags"] & Flag.UNCLEANED
    y, x = np.indices((observe.SIDE,) * 2)
    empty = np.all([np.hypot(x - at_x, y - at_y) > 15 + fwhm for at_x, at_y, fwhm, *_ in sources], 0)
    assert np.isfinite(found["pool_rm"][empty]).mean() < 0.01

    halo = Table.read(run(**keys, psf="none", apertures="both.reg")["files"]["apertures"])[1]
    assert halo["flags"] & Flag.UNCLEANED
    assert halo["pol_flux"] == pytest.approx(observe.FRACTION * observe.HALO[3] * scale, abs=2 * halo["pol_flux_err"])
