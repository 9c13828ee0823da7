"""Cubes in kelvin, and beams and noise maps that no image has."""

from pathlib import Path

import numpy as np
import pytest
from astropy import units
from astropy.io import fits
from fields import BAND, SIGMA, X, Y, point_source, refusal, run, set_cards, write
from signals import noise


def test_cubes_in_kelvin_give_what_the_same_sky_gives_in_jansky():
    shape = (BAND.freq_hz[:, None, None] / 1e9) ** -0.7
    cubes, area = [cube * shape for cube in point_source()], np.pi / (4 * np.log(2)) * (12 * units.arcsec) ** 2

    def to_kelvin(freq_hz):
        return units.Jy.to(units.K, 1, units.brightness_temperature(freq_hz * units.Hz, area))

    Path("a.reg").write_text(f"image\ncircle({X + 1},{Y + 1},4)")
    jansky = run(**write(*cubes), apertures="a.reg", out_dir="jansky")
    keys = write(*(cube * to_kelvin(BAND.freq_hz)[:, None, None] for cube in cubes))
    set_cards("QUI", BUNIT="K")
    kelvin = run(**keys, apertures="a.reg")
    assert kelvin["stokes_i_index"][Y, X] == pytest.approx(-0.7, abs=0.05)
    for name in ("stokes_i_index", "pol_flux", "stokes_i_flux", "frac_pol"):
        assert kelvin["apertures"][name][0] == pytest.approx(jansky["apertures"][name][0], rel=0.005), name
    factor = to_kelvin(kelvin.header("snr")["REFFREQ"])
    for name in ("unet_pol_int", "noise"):
        assert kelvin[name][Y, X] == pytest.approx(factor * jansky[name][Y, X], rel=0.005)
    np.savetxt("noise.txt", SIGMA * shape.ravel() * to_kelvin(BAND.freq_hz))
    assert run(**keys, noise_file="noise.txt")["noise"][Y, X] == pytest.approx(kelvin["noise"][Y, X], rel=0.05)


@pytest.mark.parametrize("cards", [{"BMAJ": 15.0, "BMIN": 15.0}, {"BMAJ": 1e-9, "BMIN": 1e-9}, {"BMIN": 1e-9}], ids=str)
def test_an_absurd_beam_is_refused(cards):
    keys = write()
    set_cards("QUI", **cards)
    assert "BMAJ and BMIN in degrees" in refusal(**keys, stages="pool")


@pytest.mark.parametrize("power", [-2, -1, 2], ids=["weight", "primary beam", "variance"])
def test_a_noise_map_that_holds_something_else_is_refused(power):
    rms = np.exp(np.linspace(0, 1.2, 96)) * np.ones((48, 1))
    keys = write(SIGMA * rms * noise(np.random.default_rng(0), len(BAND), *rms.shape)) | {"region": [0, 0, 3, 3]}
    fits.writeto("other.fits", rms**power)
    fits.writeto("rms.fits", rms)
    assert "not a weight" in refusal(**keys, noise_map="other.fits")
    assert run(**keys, noise_map="rms.fits")["noise"][0, 0] == pytest.approx(SIGMA / len(BAND) ** 0.5, rel=0.05)
