"""A known sky, imaged by WSClean. See .ci/run for what it needs."""

import numpy as np
import observe
import pytest
from astropy.table import Table
from fields import run

from rmdl_task.faraday.flags import Flag

pytestmark = pytest.mark.programs


def test_a_cleaned_point_and_an_uncleaned_halo():
    keys, sources = observe.image(), (observe.POINT, observe.HALO)
    found = run(**keys, stages="rmclean, unet, cnn", catalogue=True, plots=True)
    scale = (found.header("pool_rm")["REFFREQ"] / observe.REFERENCE_HZ) ** observe.INDEX
    for row, (*_, flux, rm) in zip(Table.read(found["files"]["apertures"]), sources, strict=True):
        assert row["pol_flux"] == pytest.approx(observe.FRACTION * flux * scale, rel=0.1)
        assert row["frac_pol"] == pytest.approx(observe.FRACTION, rel=0.1)
        assert row["stokes_i_index"] == pytest.approx(observe.INDEX, abs=0.2)
        assert row["rm_mean"] == pytest.approx(rm, abs=4) and not row["flags"] & Flag.UNCLEANED
    assert np.isfinite(found["pool_rm"][observe.empty_sky()]).mean() < 0.01

    halo = Table.read(run(**keys, psf="none")["files"]["apertures"])[1]
    assert halo["flags"] & Flag.UNCLEANED
    assert halo["pol_flux"] == pytest.approx(observe.FRACTION * observe.HALO[3] * scale, abs=2 * halo["pol_flux_err"])
