"""Bands of one source are joined, and repeats of one source are marked."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fields import refusal, run
from surveys import SIGMA, Sky, at_sources, write_cubes, write_table

from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.telescopes import even_band
from rmdl_task.imaging.repeats import group_repeats
from rmdl_task.parset.bands import split_bands
from rmdl_task.parset.reader import read_settings
from rmdl_task.parset.render import parset_text

LOW, HIGH = even_band(800e6, 1120e6, 16), even_band(2000e6, 3200e6, 12)
OVERLAPPING = even_band(1000e6, 1600e6, 30)  # six of its channels are those of the lower band
GAIN = 1.05 * np.exp(2j * np.radians(3))
DOUBTS = Flag.POOR_FIT | Flag.POOR_STOKES_I | Flag.OUTLIER | Flag.STOKES_I_TEMPLATE | Flag.RIPPLE


def assert_thin_and_right(sky, rows):
    assert np.std(sky.sigmas_off(rows)) < 1.4
    assert np.mean(rows["unet_n_components"][sky.fraction > 0] == 1) > 0.9
    assert not np.isfinite(rows["unet_rm"][sky.fraction == 0]).any()
    assert np.mean(rows["flags"] & DOUBTS > 0) < 0.1


@pytest.mark.parametrize("upper", [HIGH, OVERLAPPING, even_band(903e6, 1703e6, 100)], ids=["apart", "same", "mixed"])
def test_tables_of_two_telescopes_are_joined_by_name(upper):
    sky = Sky.draw(rng := np.random.default_rng(0), 7)
    spectra = sky.spectra(upper, -0.01, gain=GAIN)
    spectra[0][rng.random(spectra[0].shape) < 0.05] = np.nan
    files = [
        write_table("upper.fits", rng, sky, upper, spectra, np.r_[0:48]),
        write_table("lower.fits", rng, sky, LOW, sky.spectra(LOW, 0.01)),
    ]
    products = run(spectra=files, join_bands=True, stages="unet, cnn")
    rows = products["spectra"]
    assert rows["name"].tolist() == [f"S{row}" for row in range(49)]
    assert rows["n_channels"].tolist() == [*(len(LOW) + np.isfinite(spectra[0]).sum(0))[:48], len(LOW)]
    assert_thin_and_right(sky, rows)
    assert np.mean(rows["cnn_p_complex"] > 0.5) < 0.1
    assert "field_leakage_2" in products["files"]


def test_text_spectra_are_joined_and_places_must_agree():
    sky = Sky.draw(rng := np.random.default_rng(1), 2)
    for folder, band, gain in (("L", LOW, 1), ("S", HIGH, GAIN)):
        Path(folder).mkdir()
        polarised, total = (part[:, 1] for part in sky.spectra(band, gain=gain))
        values = np.array([total, polarised.real, polarised.imag]) + rng.standard_normal((3, len(band)))
        np.savetxt(f"{folder}/one.txt", np.c_[band.freq_hz, SIGMA * values.T, np.full((len(band), 3), SIGMA)])
    (row,) = run(spectra="*/one.txt", join_bands=True, out_dir="text")["spectra"]
    assert (row["name"], row["n_channels"], row["unet_n_components"]) == ("one", 28, 1)
    assert row["unet_rm"] == pytest.approx(sky.rm[1], abs=3 * float(row["unet_rm_err"]))
    files = [write_table(f"{n}.fits", rng, replace(sky, half_width_deg=n), LOW, sky.spectra(LOW)) for n in (1, 2)]
    assert "not one source" in refusal(spectra=files, join_bands=True)


def two_telescopes(rng, sky, upper):
    """The second has another frame, pixel, beam and unit, and each its own leakage."""
    keys = [
        write_cubes("L", rng, sky, LOW, sky.spectra(LOW, 0.01), 120, 0.0055),
        write_cubes("S", rng, sky, upper, sky.spectra(upper, -0.01, gain=GAIN), 170, 0.0042, True, "mJy/beam"),
    ]
    return {name: [own[name] for own in keys] for name in keys[0]}


def test_a_list_on_cubes_of_two_telescopes():
    sky = Sky.draw(rng := np.random.default_rng(2), 5, 0.1)
    products = run(**two_telescopes(rng, sky, OVERLAPPING), sources="list.csv", catalogue=True)
    assert_thin_and_right(sky, products["spectra"])
    assert (products["catalogue"]["Nchan"] == len(LOW) + len(OVERLAPPING)).all()
    again = run(spectra=products["files"]["polspectra"], out_dir="again")
    np.testing.assert_array_equal(again["spectra"]["unet_rm"], products["spectra"]["unet_rm"])


def test_maps_of_two_telescopes():
    sky = Sky.draw(rng := np.random.default_rng(3), 5, 0.1)
    products = run(**two_telescopes(rng, replace(sky, rm=sky.rm + 2), HIGH), ionosphere=[2, 2], threshold=9)
    rows = at_sources(products, sky, ["unet_rm", "unet_rm_err", "unet_n_components", "flags", "unet_frac_pol"])
    assert_thin_and_right(sky, rows)
    np.testing.assert_allclose(rows["unet_frac_pol"][sky.fraction > 0], sky.fraction[sky.fraction > 0], rtol=0.1)
    assert products.header("snr")["BMAJ"] == pytest.approx(0.0055, rel=0.01)


def test_lists_of_bands_survive_the_resolved_parset():
    keys = {"stokes_q": ["L, 1.fits", "S#.fits"], "stokes_u": "[a.fits, b.fits]", "ionosphere": [1.5, "none"]}
    settings = read_settings(None, keys | {"leakage_q": 0.01})
    Path("again.in").write_text(parset_text(settings))
    assert read_settings("again.in") == settings
    found = [(Path(own.stokes_q).name, own.ionosphere, own.leakage_q) for own in split_bands(settings)]
    assert found == [("L, 1.fits", 1.5, 0.01), ("S#.fits", None, 0.01)]
    assert "there are 2 bands" in refusal(**keys | {"stokes_u": "a.fits"})


@pytest.mark.parametrize("ionosphere_radm2", [0, 3])
def test_overlapping_tiles_keep_every_row_and_test_the_errors(ionosphere_radm2):
    sky = Sky.draw(rng := np.random.default_rng(4), 12)
    east, west = sky.offset.real > -0.3, sky.offset.real < 0.3
    moved = replace(sky, offset=sky.offset + 0.001, rm=sky.rm + ionosphere_radm2)
    write_table("tile_a.fits", rng, sky, LOW, sky.spectra(LOW), east)
    write_table("tile_b.fits", rng, moved, LOW, moved.spectra(LOW), west, sigma=0.7)
    products = run(spectra="tile_*.fits", catalogue=True)
    rows, source = products["catalogue"], np.r_[np.flatnonzero(east), np.flatnonzero(west)]
    assert ((rows["group"][:, None] == rows["group"]) == (source[:, None] == source)).all()
    assert rows["primary"].tolist() == [*~west[east], *[True] * west.sum()]
    log = products["files"]["rmdl.log"].read_text()
    assert f"{len(rows)} rows are 144 sources" in log
    assert ("Repeated RMs differ by" in log) == bool(ionosphere_radm2)


def test_close_pairs_stay_apart_and_rows_without_a_position_alone():
    position = np.array(
        [[10, 10, 10, 10, np.nan, np.nan, 359.9999, 0.0001], [0, 0.001, 0.007, 0, np.nan, np.nan, 5, 5]]
    )
    group, primary = group_repeats(position, np.full(8, 0.01), np.arange(8)[::-1])
    assert group.tolist() == [1, 1, 2, 1, 3, 4, 5, 5]
    assert np.flatnonzero(primary).tolist() == [2, 3, 4, 5, 7]
