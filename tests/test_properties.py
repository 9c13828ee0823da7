"""Changes to the input that must not change the answer, or must change it in a known way."""

import numpy as np
import pytest
from astropy.io import fits
from fields import assert_same_maps, busy_field, edit, run, set_cards
from signals import angle_offset

from rmdl_task.driver import plan

ALL = "rmclean, unet, cnn"


@pytest.mark.parametrize("pixels", [7 * 32, 11])
def test_tiling_changes_nothing(pixels, monkeypatch):
    keys = {**busy_field(32), "noise_file": None, "stages": ALL, "write_cubes": True, "phi_step": 10}
    whole = run(**keys, out_dir="whole")
    monkeypatch.setattr(plan, "tile_size", lambda *_: pixels)
    tiled = run(**keys)
    assert_same_maps(whole, tiled, exact=False)
    first, second = (
        np.sort(np.array(products["unet_components"]), order=["y", "x", "rank"]) for products in (whole, tiled)
    )
    np.testing.assert_allclose(first["rm"], second["rm"], atol=0.1)


def test_channel_order_changes_nothing():
    keys, order = {**busy_field(24), "stages": ALL}, np.random.default_rng(0).permutation(12)
    sigma = 1e-3 * np.linspace(1, 1.5, 12)
    np.savetxt("noise.txt", sigma)
    ascending = run(**keys, out_dir="ascending")

    def shuffle(file):
        file[0].data = file[0].data[:, order]
        header = file[0].header
        header.update(
            {
                f"{key}{new + 1:04}": header[f"{key}{old + 1:04}"]
                for new, old in enumerate(order)
                for key in ("FREQ", "FREL", "FREH")
            }
        )

    edit("QUI", shuffle)
    np.savetxt("noise.txt", sigma[order])
    assert_same_maps(ascending, run(**keys))


@pytest.mark.parametrize(("factor", "unit"), [(1e3, "mJy/beam"), (1e-6, "Jy/beam"), (1e8, "MJy/sr")])
def test_flux_unit_changes_only_fluxes(factor, unit):
    keys = {**busy_field(32, 0.1), "noise_file": None, "stages": ALL}
    plain = run(**keys, out_dir="plain")
    edit("QUI", lambda file: file[0].data.__imul__(factor))
    set_cards("QUI", BUNIT=unit)
    scaled = run(**keys)
    for name in ("unet_rm", "phiPeakPIfit_rm2", "cnn_p_complex", "snr", "unet_frac_pol"):
        np.testing.assert_allclose(scaled[name], plain[name], atol=0.03, err_msg=name)
    np.testing.assert_allclose(
        scaled["unet_pol_int"] / (1 if unit[0] == "m" else factor), plain["unet_pol_int"], rtol=5e-3
    )


@pytest.mark.parametrize("turn_deg", [33, -100])
def test_turning_every_angle_turns_the_answer(turn_deg):
    keys = {**busy_field(24), "stages": ALL}
    plain = run(**keys, out_dir="plain")
    turned = (fits.getdata("Q.fits") + 1j * fits.getdata("U.fits")) * np.exp(2j * np.radians(turn_deg))
    for name, values in (("Q", turned.real), ("U", turned.imag)):
        fits.update(f"{name}.fits", values, fits.getheader(f"{name}.fits"), 0)
    found = run(**keys)
    for name in ("unet_pol_angle", "unet_b_angle", "polAngle0Fit_deg"):
        assert np.nanmax(np.abs(angle_offset(found[name], plain[name] + turn_deg))) < 0.2, name
    for name in ("unet_rm", "cnn_p_complex", "phiPeakPIfit_rm2"):
        np.testing.assert_allclose(found[name], plain[name], atol=0.05, err_msg=name)
