"""Maps for a paper: what is drawn lies where it should, and says what it is."""

from pathlib import Path

import numpy as np
import pytest
from astropy.wcs import WCS
from fields import RM, X, Y, run, write

from rmdl_task import cli
from rmdl_task.outputs import maps as staged_maps
from rmdl_task.outputs.figures import atlas as atlases
from rmdl_task.outputs.figures.atlas import Atlas, quietly, scale_bar
from rmdl_task.outputs.figures.layers import layer_of, words_for
from rmdl_task.outputs.maps import Maps
from rmdl_task.outputs.products import PRODUCTS


@pytest.mark.parametrize(
    ("width_deg", "redshift", "arcsec", "label"),
    # At z = 0.05 the angular-diameter distance is 208.4 Mpc, and at z = 1 it is 1698 Mpc.
    [
        (0.2, None, 120, "2\u2032"),
        (0.2, 0.05, 120, "2\u2032 = 121 kpc"),
        (5, 1, 3600, "1\u00b0 = 29.6 Mpc"),
        (3e-5, 0, 0.02, "20 mas"),
    ],
)
def test_the_scale_bar_is_round_and_right(width_deg, redshift, arcsec, label):
    assert scale_bar(width_deg, redshift) == (pytest.approx(arcsec / 3600), label)


def test_rms_alone_are_coloured_about_a_stated_centre():
    values = np.random.default_rng(0).normal(37, 4, (20, 20))
    layers = {
        name: layer_of(name, values, values > 0, "Jy/beam", None, "")
        for name, each in PRODUCTS.items()
        if not each.axis
    }
    centred = {name for name, layer in layers.items() if "centred" in layer.label}
    assert {"unet_rm", "FDF_peakRM", "phiPeakPIfit_rm2", "qufit_rm_mean", "pool_rm_residual_rest"} <= centred
    assert (
        not {"unet_rm_err", "dPhiPeakPIfit_rm2", "unet_rm_dispersion_rest", "qufit_sigma_rm", "pool_rm_noise"} & centred
    )
    for name, centre in (("unet_rm", 37), ("unet_rm_residual", 0)):
        assert layers[name].label.endswith(f"centred on {centre}")
        assert layers[name].norm(centre) == pytest.approx(0.5)


def test_every_colour_bar_has_words_and_numbers():
    assert not [name for name in PRODUCTS if "_" in words_for(name) or words_for(name) == name]
    for values in (np.linspace(110, 112, 100), np.geomspace(1e-9, 1e-3, 100), np.zeros(100)):
        layer = layer_of("stokes_i_mean", values, values > 0, "Jy/beam", None, "")
        assert sum(layer.norm.vmin <= tick <= layer.norm.vmax for tick in layer.ticks()) >= 3
    models = layer_of("qufit_model", np.array([3, np.nan, 1]), np.ones(3, bool), "", None, "", ["thin", "slab", "a+b"])
    assert models.names == ("thin", "a+b")
    np.testing.assert_array_equal(models.values, [1, np.nan, 0])


def test_a_cut_and_binned_map_keeps_its_sources_in_place(monkeypatch):
    products = run(**write())
    monkeypatch.setattr(atlases, "_SIDE_PIXELS", 12)
    monkeypatch.setattr(atlases, "_CLOSE_UP_PIXELS", 9)
    monkeypatch.setattr(staged_maps, "_STRIP_PIXELS", 200)
    atlas, source = Atlas(Maps(Path("out"), "", np.s_[1:26, 2:37])), WCS(products.header("snr")).pixel_to_world(X, Y)
    assert atlas.step == 3
    np.testing.assert_allclose(
        atlas["snr"][:8, :11], products["snr"][1:25, 2:35].reshape(8, 3, 11, 3).mean((1, 3)), 1e-5
    )
    for each in (atlas, Atlas(Maps(Path("out"), "")).close_up()):
        weight = each["stokes_i_mean"] * (each["stokes_i_mean"] > 3 * each.stokes_i_sigma)
        y, x = (np.average(axis, weights=weight) for axis in np.indices(weight.shape))
        assert each.wcs.pixel_to_world(x, y).separation(source).deg < 0.3 * atlas.grid.pixel_deg
    with quietly():
        axes = atlas.figure([atlas.layer("unet_rm")]).axes[0]
    assert np.nanmedian(axes.images[0].get_array().filled(np.nan)) == pytest.approx(RM, abs=2)
    assert axes.collections[0].levels[0] == pytest.approx(4 * np.median(products["noise"]), rel=0.35)


def test_the_map_tool_writes_a_vector_figure_or_names_the_cause(capsys):
    run(**write())
    assert cli.tools(["map", "out", "unet_rm", "--vectors", "--range", "-20", "100"]) == 0
    assert b"/FontFile2" in Path("unet_rm.pdf").read_bytes()
    assert "Contours are Stokes I" in capsys.readouterr().out
    for arguments, cause in (
        ("out pool_rm", "no map 'pool_rm'"),
        ("elsewhere unet_rm", "holds no maps"),
        ("out unet_rm --box 0 0 999 5", "within the map"),
        ("out unet_rm --box 0 0 2 2", "blank within --box"),
        ("out unet_rm --range 5 1", "the lower first"),
        ("out unet_rm --colours tartan", "colour maps"),
    ):
        assert cli.tools(["map", *arguments.split()]) == 2
        assert cause in capsys.readouterr().err
