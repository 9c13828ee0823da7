"""Our RM-Tools stages against RM-Tools' own commands, and past its traps."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from fields import BAND, RM, SIGMA, X, Y, edit, point_source, run, write
from signals import angle_offset, component

from rmdl_task.analysis.rm_tools import synthesis as synthesis_module
from rmdl_task.analysis.rm_tools.rmclean import rmclean
from rmdl_task.analysis.rm_tools.synthesis import Synthesis, Weighted
from rmdl_task.faraday.flags import Flag


def test_products_equal_those_of_the_rm_tools_commands():
    keys, sigma = write(*(cube[:, 6:16, 15:27] for cube in point_source())), SIGMA * np.linspace(0.8, 1.4, len(BAND))
    np.savetxt("freq.txt", BAND.freq_hz)
    np.savetxt("noise.txt", sigma)
    ours = run(**keys, noise_file="noise.txt", stages="rmclean", phi_max=300, phi_step=4, threshold=0, write_cubes=True)
    for command in (
        "rmsynth3d Q.fits U.fits freq.txt -l 300 -d 4 -w variance -n noise.txt",
        f"rmclean3d FDF_real_dirty.fits RMSF_real.fits -c {3 * (sigma**-2).sum() ** -0.5:.12f}",
        "rmtools_peakfitcube FDF_clean_real.fits freq.txt peak_ -p",
    ):
        program, *arguments = command.split()
        subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True, capture_output=True)

    cubes = [
        "FDF_real_dirty",
        "FDF_im_dirty",
        "FDF_tot_dirty",
        "RMSF_real",
        "RMSF_im",
        "FDF_clean_real",
        "FDF_clean_im",
        "FDF_CC_tot",
    ]
    for name in [*cubes, "FDF_maxPI", "FDF_peakRM", "RMSF_FWHM", "CLEAN_nIter"]:
        theirs = fits.getdata(f"{name}.fits").squeeze()
        # Rounding can swap the order of two equally high clean components.
        share = 1e-2 if "CC" in name else 1e-3 if "clean" in name else 1e-5
        np.testing.assert_allclose(ours[name], theirs, atol=share * np.abs(theirs).max(), err_msg=name)
    np.testing.assert_allclose(
        ours["phiPeakPIfit_rm2"], fits.getdata("peak_phiPeakPIfit_rm2.fits").squeeze(), atol=0.01
    )
    assert (
        np.nanmax(np.abs(angle_offset(ours["polAngle0Fit_deg"], fits.getdata("peak_polAngle0Fit_deg.fits").squeeze())))
        < 0.05
    )
    assert ours.header("FDF_real_dirty")["LAMSQ0"] == pytest.approx(fits.getheader("FDF_real_dirty.fits")["LAMSQ0"])


def spectra(values, sigma=1.0):
    return Weighted.of(values.real, values.imag, np.broadcast_to(sigma, values.shape))


@pytest.mark.parametrize("pixels", [1, 5])
def test_matrix_and_direct_calls_agree(pixels, monkeypatch):
    data = spectra(component(BAND, np.linspace(40, 90, pixels)).astype(np.complex64))
    by_matrix = Synthesis(BAND, 200, 2).dirty(data)
    monkeypatch.setattr(synthesis_module, "_MATRIX_CHANNELS", 0)
    np.testing.assert_allclose(Synthesis(BAND, 200, 2).dirty(data), by_matrix, atol=1e-5)


def test_depth_axis_is_symmetric_so_that_40_reads_40():
    synthesis = Synthesis(BAND, 255.7, 1)
    assert synthesis.peak(synthesis.dirty(spectra(component(BAND, 40))))["FDF_peakRM"] == 40


def test_cleaning_stops_at_each_pixels_own_cutoff():
    noise = np.array([1, 1e-6])
    maps = rmclean(Synthesis(BAND, 200, 1), spectra(30 * component(BAND, [0, 0]) * noise), noise, 3, 0.1, 1000).maps
    assert maps["CLEAN_nIter"].tolist() == [22, 22]
    assert maps["ampPeakPIfitEff"] == pytest.approx((900 - 2.3) ** 0.5 * noise, rel=1e-3)


def test_errors_and_angles_follow_each_pixels_own_channels():
    values = 30 * component(BAND, [20, 20], 0.6)
    values[12:, 1] = np.inf
    both = rmclean(Synthesis(BAND, 300, 1), spectra(values), np.ones(2), 3, 0.1, 1000).maps
    low_band = type(BAND).of(BAND.freq_hz[:12])
    alone = rmclean(Synthesis(low_band, 300, 1), spectra(values[:12, 1:]), np.ones(1), 3, 0.1, 1000).maps
    for name, expected in alone.items():
        assert both[name][1] == pytest.approx(expected[0], rel=1e-3), name
    assert both["dPhiPeakPIfit_rm2"][1] > 1.4 * both["dPhiPeakPIfit_rm2"][0]


def test_an_rm_beyond_the_range_and_unfinished_cleaning_are_flagged():
    keys = write()
    assert run(**keys, stages="rmclean", phi_max=abs(RM) - 25)["flags"][Y, X] & Flag.BEYOND_RANGE
    assert run(**keys, stages="rmclean", clean_max_iter=3)["flags"][Y, X] == Flag.CLEAN_LIMIT
    edit("Q", lambda file: file[0].data[0, 4:, Y, X : X + 2].fill(np.nan))
    edit("Q", lambda file: file[0].data[0, 3, Y, X : X + 1].fill(np.nan))
    products = run(**keys, stages="rmclean")
    assert (products["flags"][Y, X : X + 2] & 3).tolist() == [Flag.NO_DATA | Flag.FEW_CHANNELS, Flag.FEW_CHANNELS]
    assert np.isnan(products["FDF_maxPI"][Y, X])
