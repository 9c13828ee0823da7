"""Small cubes with one known source, and ways to run the task on them."""

from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from signals import component, noise

import rmdl_task
from rmdl_task.faraday.telescopes import MGCLS, even_band
from rmdl_task.tools.mock_cubes import write_mock_cubes

BAND = even_band(900e6, 1500e6, 24)
SHAPE, Y, X = (30, 36), 11, 21
RM, ANGLE_DEG, FLUX, SIGMA, FRACTION = -53.0, 71.0, 0.02, 0.001, 0.25
QUIET = {"galactic_rm": "none", "plots": False, "catalogue": False, "workers": 1, "device": "cpu", "out_dir": "out"}


def point_source(band=BAND, beam_pixels=3.0, shape=SHAPE):
    """Q + iU and Stokes I."""
    rng, (y, x) = np.random.default_rng(3), np.indices(shape)
    beam = np.broadcast_to(beam_pixels, len(band))[:, None, None]
    image = FLUX * 16 ** -(((y - Y) ** 2 + (x - X) ** 2) / beam**2)
    polarisation = image * component(band, RM, np.radians(ANGLE_DEG))[..., None] + SIGMA * noise(rng, *image.shape)
    return polarisation, image / FRACTION + SIGMA * rng.standard_normal(image.shape)


def write(polarisation=None, total=None, band=BAND):
    if polarisation is None:
        polarisation, total = point_source(band)
    return write_mock_cubes(Path(), band, polarisation, total)


def columns(rm=40.0, second=0.0, flux=0.05):
    """A text spectrum in RM-Tools' order."""
    data = flux * (component(BAND, rm, 0.5) + second * component(BAND, rm + 80))[:, 0] + 1e-3 * noise(
        np.random.default_rng(0), len(BAND)
    )
    return np.c_[BAND.freq_hz, np.full(len(BAND), 0.5), data.real, data.imag, np.full((len(BAND), 3), 1e-3)]


def busy_field(size, source_share=0.3, seed=0):
    """MGCLS cubes with scattered single and double sources."""
    rng, count = np.random.default_rng(seed), size * size
    rm, angle = rng.uniform(-100, 100, count), rng.uniform(0, np.pi, count)
    has_source, spectra = rng.random(count) < source_share, np.zeros((12, count), complex)
    double = rng.random(has_source.sum()) < 0.3
    spectra[:, has_source] = component(MGCLS, rm[has_source], angle[has_source], index=-0.7) + 0.5 * double * component(
        MGCLS, rm[has_source] + 70, index=-0.7
    )
    total = 40 * has_source * (MGCLS.freq_hz[:, None] / MGCLS.reference_hz) ** -0.7 + rng.standard_normal((12, count))
    cubes = (
        SIGMA * values.reshape(12, size, size)
        for values in (10 * spectra + noise(rng, 12, count), total / 3 + 0.9 * rng.standard_normal((12, count)))
    )
    np.savetxt("noise.txt", np.full(12, SIGMA))
    return {**write(*cubes, MGCLS), "noise_file": "noise.txt", "phi_max": 256, "phi_step": 4}


def edit(names, change):
    for name in names:
        with fits.open(f"{name}.fits", memmap=False) as file:
            change(file)
            file.writeto(f"{name}.fits", overwrite=True)


def set_cards(names, **cards):
    edit(names, lambda file: file[0].header.update(cards))


class Products(dict):
    def __missing__(self, name):
        return fits.getdata(self["files"][name])

    def header(self, name):
        return fits.getheader(self["files"][name])


def run(**keys):
    return Products(files=rmdl_task.run(**{**QUIET, "stages": "unet", "phi_max": 300, "overwrite": True, **keys}))


def refusal(**keys):
    with pytest.raises(rmdl_task.InputError) as caught:
        run(**keys)
    assert not list(Path("out").glob("*.fits"))
    return str(caught.value)


def assert_source(products, pixel=(Y, X), flux=FLUX):
    assert products["unet_rm"][pixel] == pytest.approx(RM, abs=4 * float(products["unet_rm_err"][pixel]))
    assert products["unet_rm_err"][pixel] < 1.5
    assert products["unet_pol_angle"][pixel] == pytest.approx(
        ANGLE_DEG, abs=4 * float(products["unet_pol_angle_err"][pixel])
    )
    assert products["unet_pol_int"][pixel] == pytest.approx(flux, rel=0.06)
    if "unet_frac_pol" in products["files"]:
        assert products["unet_frac_pol"][pixel] == pytest.approx(FRACTION, rel=0.07)


def assert_same_maps(first, second, exact=True):
    names = [
        name
        for name, path in first["files"].items()
        if path.suffix == ".fits" and "XTENSION" not in fits.getheader(path, -1)
    ]
    assert len(names) > 10
    # Rounding can tip a pixel over to another model only where two are as good, and the mean RM must not show it.
    tipped = np.nan_to_num(first["unet_n_components"]) != np.nan_to_num(second["unet_n_components"])
    assert tipped.sum() <= (0 if exact else 1 + np.isfinite(first["unet_rm"]).sum() / 500)
    assert (np.abs(first["unet_rm_mean"] - second["unet_rm_mean"]) < 0.3 * first["unet_rm_mean_err"])[tipped].all()
    # It can also decide a tie between two cells in RMCLEAN, which the peak maps must not show.
    tied = np.zeros_like(tipped)
    if "CLEAN_nIter" in names:
        tied = np.nan_to_num(first["CLEAN_nIter"] - second["CLEAN_nIter"]) != 0
    if "FDF_CC_tot" in names:
        tied |= ~np.isclose(first["FDF_CC_tot"], second["FDF_CC_tot"], 1e-3, 0, equal_nan=True).all(0)
    assert tied.sum() <= 1 + np.isfinite(first["unet_rm"]).sum() / 50
    for name in names:
        if exact:
            np.testing.assert_array_equal(first[name], second[name], err_msg=name)
            continue
        # Elsewhere it can only end a fit a step sooner.
        tolerance = (
            0.1 * np.nan_to_num(first[f"{name}_err"])
            if f"{name}_err" in names
            else 0.02 * (np.nanstd(first[name]) if np.isfinite(first[name]).any() else 0) + 1e-9
        )
        same = np.isclose(first[name], second[name], 0.02 * (f"{name}_err" not in names), tolerance, equal_nan=True)
        same |= tied & name.startswith(("CLEAN", "FDF_CC", "FDF_clean"))
        assert (same | (tipped & name.startswith(("unet", "flags")))).all(), name
