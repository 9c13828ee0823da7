"""Our RM-Tools stages against RM-Tools' own commands, and past its traps."""

import ast
import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from fields import BAND, RM, SIGMA, X, Y, edit, point_source, run, write
from RMutils import util_RM
from signals import angle_offset, component, observed

import rmdl_task
from rmdl_task.analysis.rm_tools import transform
from rmdl_task.analysis.rm_tools.complexity import sigma_add
from rmdl_task.analysis.rm_tools.hogbom import Loop
from rmdl_task.analysis.rm_tools.peak import measure_peaks
from rmdl_task.analysis.rm_tools.rmclean import rmclean
from rmdl_task.analysis.rm_tools.synthesis import Synthesis, Weighted
from rmdl_task.faraday.band import Band
from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.telescopes import LOFAR_HBA, MGCLS, POSSUM, even_band

LOOP = Loop(3, 0.1, 1000)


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
    monkeypatch.setattr(transform, "_MATRIX_CHANNELS", 0)
    np.testing.assert_allclose(Synthesis(BAND, 200, 2).dirty(data), by_matrix, atol=1e-5)


BANDS = {
    "few channels": (MGCLS, 5, 45),  # with the range, and the cells a resolution
    "POSSUM": (POSSUM, 150, 13),
    "a narrow range": (POSSUM, 1.5, 45),
    "LOFAR": (LOFAR_HBA, 60, 10),
    "high sidelobes": (Band.of(1e6 * np.r_[700.5:760, 900.5:1000], 1e6), 40, 20),
    "too many for a matrix": (even_band(856e6, 1712e6, 600), 60, 5),
}


def hard_cases(band, phi_max, rng, each=8):
    """Noise, faint, bright, blended and far-apart sources, and some at or beyond the ends; every other has flags."""
    resolution = band.resolution_radm2
    rm = rng.uniform(-phi_max, phi_max, (6, each))
    rm[5] = phi_max * np.sign(rm[5]) + resolution * rng.uniform(-0.5, 2, each) * np.sign(rm[5])
    other = rm + resolution * rng.uniform(0.5, 3, rm.shape)
    other[4] = rng.uniform(-phi_max, phi_max, each)
    snr, share = np.repeat([[1e-6, 6, 300, 60, 60, 40], [0, 0, 0, 0.5, 0.95, 0]], each, 1)
    signal = component(band, rm.ravel()) + share * component(band, other.ravel(), rng.uniform(0, np.pi, rm.size))
    data = observed(signal, snr, rng)[0].astype(np.complex64)
    data[:, ::2][rng.random(data[:, ::2].shape) < 0.2] = np.nan
    return data


def full_run(band, depths, doubled, spectrum):
    """RM-Tools as it is installed, on every depth of one spectrum with unit noise in each channel."""
    lambda_sq, spectrum = band.lambda_sq_m2[np.isfinite(spectrum)], spectrum[np.isfinite(spectrum)].astype(complex)
    fwhm, noise, mean = 3.8 / np.ptp(lambda_sq), len(spectrum) ** -0.5, lambda_sq.mean()
    dirty, rmsf = (
        util_RM.do_rmsynth_planes(values.real, values.imag, lambda_sq, axis, nBits=64, eps=1e-9).FDFcube
        for values, axis in ((spectrum, depths), (np.ones_like(spectrum), doubled))
    )
    cleaned = util_RM.do_rmclean_hogbom(dirty, depths, rmsf, doubled, np.array(fwhm), 3 * noise, window=np.nan)
    found = util_RM.measure_FDF_parms(cleaned.cleanFDF, depths, fwhm, noise, lambda_sq, mean)
    peak = np.abs(dirty).argmax()
    return found | {"CLEAN_nIter": cleaned.iterCountArr, "FDF_maxPI": abs(dirty[peak]), "FDF_peakRM": depths[peak]}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", BANDS)
def test_peak_maps_equal_those_of_a_full_run(name, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
    band, resolutions, cells = BANDS[name]
    phi_max = resolutions * band.resolution_radm2
    synthesis = Synthesis(band, phi_max, band.resolution_radm2 / cells)
    data = hard_cases(band, phi_max, np.random.default_rng(0))
    noise = np.isfinite(data).sum(0) ** -0.5
    rows = [full_run(band, synthesis.depths_radm2, synthesis.doubled_depths_radm2, column) for column in data.T]
    theirs = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    errors = {"FDF_maxPI": noise, "ampPeakPIfitEff": noise, "snrPIfit": 1}
    errors |= dict.fromkeys(("phiPeakPIfit_rm2", "dPhiPeakPIfit_rm2"), theirs["dPhiPeakPIfit_rm2"])
    errors |= dict.fromkeys(("polAngle0Fit_deg", "dPolAngle0Fit_deg"), theirs["dPolAngle0Fit_deg"])

    for every_depth, share in ((True, 0.03), (False, 0.1)):
        for pixels in (slice(0, None, 2), slice(1, None, 2)):  # with flags, and without
            part = spectra(data[:, pixels])
            ours = synthesis.dirty_peak(part) | rmclean(synthesis, part, noise[pixels], LOOP, every_depth).maps
            assert (ours["FDF_peakRM"] == theirs["FDF_peakRM"][pixels]).all()
            assert not every_depth or (ours["CLEAN_nIter"] == theirs["CLEAN_nIter"][pixels]).all()
            for key, error in errors.items():
                error = np.abs(np.broadcast_to(error, len(rows))[pixels])
                np.testing.assert_allclose(ours[key] / error, theirs[key][pixels] / error, 0, share, err_msg=key)


def test_only_the_stretch_with_signal_is_cleaned_unless_there_is_more():
    rng, synthesis = np.random.default_rng(3), Synthesis(POSSUM, 8000, 4)
    signal = component(POSSUM, np.full(20, 3000.0)) + (np.arange(20) < 5) * 0.3 * component(POSSUM, np.full(20, -2000))
    data, noise = spectra(observed(signal, 50, rng)[0].astype(np.complex64)), np.full(20, len(POSSUM) ** -0.5)
    near, whole = (rmclean(synthesis, data, noise, LOOP, every_depth) for every_depth in (False, True))
    far = np.abs(synthesis.depths_radm2 - 3000) > 1000
    assert (near.components[:5] == whole.components[:5]).all()
    assert near.components[5:, far].any(1).mean() < 0.3 < whole.components[5:, far].any(1).mean()
    assert np.abs(near.spectrum - whole.spectrum).max() < noise[0]


@pytest.mark.parametrize("step", [1.1, 3.3, 4.1, 6, 11])
@pytest.mark.parametrize("phi_max", [30, 297, 1000])
def test_interpolation_gives_every_depth_and_the_highest(phi_max, step):
    data = hard_cases(POSSUM, phi_max, np.random.default_rng(1), each=50)
    fast, full = (Synthesis(POSSUM, phi_max, step, every_depth) for every_depth in (False, True))
    dirty, scale = full.dirty(spectra(data)), np.nanmean(np.abs(data), 0)
    assert (np.abs(fast.dirty(spectra(data)) - dirty).max(1) < 3e-6 * scale).all()
    peak = fast.dirty_peak(spectra(data))
    at_peak = np.abs(dirty[np.arange(len(dirty)), np.searchsorted(full.depths_radm2, peak["FDF_peakRM"])])
    for height in (at_peak, peak["FDF_maxPI"]):
        assert (np.abs(height - np.abs(dirty).max(1)) < 3e-6 * scale).all()


@pytest.mark.parametrize("second", [0, 0.05, 0.5])
@pytest.mark.parametrize("band", [MGCLS, POSSUM])
def test_sigma_add_equals_that_of_rm_tools(band, second):
    values, scale = observed(component(band, 30, 0.4) + second * component(band, 120), 200, np.random.default_rng(2))
    values, sigma, peak = values[:, 0], np.linspace(0.8, 1.3, len(band)), (scale[0], np.degrees(0.4), 30)
    theirs = util_RM.measure_qu_complexity(band.freq_hz, values.real, values.imag, sigma, sigma, *peak)[0]
    assert sigma_add(band.freq_hz, values, sigma, *peak) == pytest.approx(theirs["sigmaAddC"], rel=1e-9)
    assert np.isnan(sigma_add(band.freq_hz, values, sigma, np.nan, np.nan, np.nan))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_peak_measures_equal_those_of_rm_tools():
    """From noise to bright sources, with peaks at and beyond the ends of the axis."""
    rng, depths, lambda_sq = np.random.default_rng(0), np.arange(-100.0, 101, 4), MGCLS.lambda_sq_m2
    shape = np.exp(-(((depths - rng.uniform(-130, 130, (300, 1))) / 25) ** 2) + 2j * np.pi * rng.random((300, 1)))
    spectra = shape * rng.uniform(0, 7, (300, 1)) ** 2 + 0.05 * rng.standard_normal(shape.shape)
    fwhm, counted, lambda0_sq = rng.uniform(40, 60, 300), rng.random((12, 300)) > 0.2, rng.uniform(0.05, 0.07, 300)
    ours = measure_peaks(spectra, depths, fwhm, lambda_sq, counted, lambda0_sq)
    theirs = [
        util_RM.measure_FDF_parms(spectrum, depths, width, 1.0, lambda_sq[own], mean)
        for spectrum, width, own, mean in zip(spectra, fwhm, counted.T, lambda0_sq, strict=True)
    ]
    assert 5 < np.isnan(ours["phiPeakPIfit_rm2"]).sum() < 100
    for name, values in ours.items():
        np.testing.assert_allclose(values, [row[name] for row in theirs], rtol=1e-6, err_msg=name)


def test_depth_axis_is_symmetric_so_that_40_reads_40():
    synthesis = Synthesis(BAND, 255.7, 1)
    assert synthesis.peak(synthesis.dirty(spectra(component(BAND, 40))))["FDF_peakRM"] == 40


def test_cleaning_stops_at_each_pixels_own_cutoff():
    noise = np.array([1, 1e-6])
    maps = rmclean(Synthesis(BAND, 200, 1), spectra(30 * component(BAND, [0, 0]) * noise), noise, LOOP, False).maps
    assert maps["CLEAN_nIter"].tolist() == [22, 22]
    assert maps["ampPeakPIfitEff"] == pytest.approx((900 - 2.3) ** 0.5 * noise, rel=1e-3)


def test_errors_and_angles_follow_each_pixels_own_channels():
    values = 30 * component(BAND, [20, 20], 0.6)
    values[12:, 1] = np.inf
    both = rmclean(Synthesis(BAND, 300, 1), spectra(values), np.ones(2), LOOP, False).maps
    low_band = type(BAND).of(BAND.freq_hz[:12])
    alone = rmclean(Synthesis(low_band, 300, 1), spectra(values[:12, 1:]), np.ones(1), LOOP, False).maps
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


def rm_of_the_1d_commands(columns, **options):
    """The RM and its error that rmsynth1d and rmclean1d give; and the model of Stokes I that they divide by."""
    from RMtools_1D.do_RMclean_1D import run_rmclean
    from RMtools_1D.do_RMsynth_1D import run_rmsynth

    found, arrays = run_rmsynth(columns, phiMax_radm2=300, dPhi_radm2=1, weightType="variance", nBits=64, **options)
    cleaned, _ = run_rmclean(found, arrays, -3, nBits=64)
    model = np.polyval(np.array(found["polyCoeffs"].split(","), float)[:-1], np.log10(columns[0] / found["freq0_Hz"]))
    return cleaned["phiPeakPIfit_rm2"], cleaned["dPhiPeakPIfit_rm2"], (columns[0] / found["freq0_Hz"]) ** model


def test_rmsynth1d_gives_our_rm_only_without_its_division_by_stokes_i():
    total, sigma = (BAND.freq_hz / 1e9) ** -2, np.full(len(BAND), 1e-3)
    seen = 0.05 * total * (component(BAND, 40, 0.5) + 0.4 * component(BAND, 75, 1.2))[:, 0]
    columns = [BAND.freq_hz, total, seen.real, seen.imag, sigma, sigma, sigma]

    def ours(*values):
        np.savetxt("a.txt", np.transpose(values))
        return run(spectra="a.txt", stages="rmclean", phi_step=1)["spectra"]["phiPeakPIfit_rm2"][0]

    undivided, error, _ = rm_of_the_1d_commands(columns, noStokesI=True)
    divided, _, model = rm_of_the_1d_commands(columns, polyOrd=2)
    assert abs(divided - undivided) > 2 * error
    assert ours(*columns) == pytest.approx(undivided, abs=0.1 * error)
    fractions = (values / model for values in (seen.real, seen.imag, sigma, sigma))
    assert ours(BAND.freq_hz, *fractions) == pytest.approx(divided, abs=0.1 * error)


@pytest.mark.parametrize("name", ["m7", "m12"])
def test_the_rm_of_rm_tools_internal_models_is_the_edge_of_ours(name):
    import RMtools_1D

    # The file's priors need bilby, so only its function is taken.
    source = ast.parse(
        (Path(RMtools_1D.__file__).parent / "models_ns" / f"{name}.py").read_text().partition("\npriors")[0]
    )
    source.body, scope = [node for node in source.body if isinstance(node, ast.FunctionDef)], {"np": np}
    exec(compile(source, name, "exec"), scope)
    theirs = {"fracPol": 0.3, "psi0_deg": 20, "deltaRM_radm2": 30, "sigmaRM_radm2": 8, "sigmaRM_radm2_FG": 4}
    seen = scope["model"](theirs | {"RM_radm2": 10, "RM_screen": 10}, BAND.lambda_sq_m2)
    keys = {"stages": "qufit", "qufit_models": name, "phi_max": 200, "width_hz": 1e3 + 0 * BAND.freq_hz}
    (row,) = rmdl_task.analyse(BAND.freq_hz, seen.real, seen.imag, 1e-4, 1 + 0 * seen.real, **keys)["qufit"]
    assert row["rm_1"] - row["delta_1"] / 2 == pytest.approx(10, abs=1)
    assert row["delta_1"] == pytest.approx(30, abs=2)
