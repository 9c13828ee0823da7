import functools
import http.server
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table, vstack
from astropy.utils.data import is_url_in_cache
from astropy.wcs import WCS
from astropy_healpix import HEALPix
from fields import SHAPE, X, Y, refusal, run, set_cards, write

from rmdl_task import InputError
from rmdl_task.cli import tools
from rmdl_task.inputs.foreground import open_foreground
from rmdl_task.inputs.galactic import MIRROR_VARIABLE, NAMES, URL, open_sky
from rmdl_task.parset.reader import read_settings


def foreground(longitude, latitude):
    return 200 * np.sin(latitude) + 100 * np.cos(longitude)


def write_sky(path, order="ring", **cards):
    sphere = HEALPix(64, order)
    mean = foreground(*sphere.healpix_to_lonlat(np.arange(sphere.npix))).value
    columns = dict(zip(NAMES, (mean, np.full_like(mean, 3)), strict=True))
    if path.endswith("hdf5"):
        with h5py.File(path, "w") as file:
            file.update(columns)
    else:
        fits.BinTableHDU.from_columns(
            [fits.Column(name, "D", array=values) for name, values in columns.items()], fits.Header(cards)
        ).writeto(path)
    return path


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv(MIRROR_VARIABLE, f"http://127.0.0.1:{running.server_port}/map.fits")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path / "served" / "map.fits"
        running.shutdown()


@pytest.mark.parametrize("pixel_deg", [0.002, 0.3])
@pytest.mark.parametrize(
    "sky",
    [("sky.fits", "ring", {}), ("sky.fits", "nested", {"ORDERING": "NESTED"}), ("sky.hdf5", "ring", {})],
    ids=["ring", "nested", "hdf5"],
)
def test_foreground_is_interpolated_and_subtracted(sky, pixel_deg):
    keys = write()
    set_cards("QUI", CDELT1=-pixel_deg, CDELT2=pixel_deg, BMAJ=3 * pixel_deg, BMIN=3 * pixel_deg)
    products = run(**keys, galactic_rm=write_sky(*sky[:2], **sky[2]), stages="rmclean, unet", region=[2, 0, 35, 29])
    where = WCS(fits.getheader("Q.fits")).celestial.pixel_to_world(*np.indices(SHAPE)[::-1]).galactic
    expected = foreground(where.l, where.b).value[:, 2:]
    np.testing.assert_allclose(products["galactic_rm"], expected, atol=0.03)
    np.testing.assert_allclose(products["unet_rm_residual"], products["unet_rm"] - expected, atol=0.03)
    np.testing.assert_allclose(
        products["rmclean_rm_residual_err"], np.hypot(products["dPhiPeakPIfit_rm2"], 3), rtol=1e-5
    )


def test_a_number_shifts_the_residual_but_not_the_angle():
    keys = write()
    without, shifted = run(**keys, out_dir="without"), run(**keys, galactic_rm="-20 +- 3")
    assert shifted["unet_rm_residual"][Y, X] == pytest.approx(without["unet_rm"][Y, X] + 20)
    assert shifted["unet_rm_residual_err"][Y, X] == pytest.approx(np.hypot(without["unet_rm_err"][Y, X], 3))
    np.testing.assert_array_equal(shifted["unet_pol_angle"], without["unet_pol_angle"])


def test_the_map_is_downloaded_once(server):
    keys = {**write(), "galactic_rm": "hutschenreuter"}
    assert "rmdl_tools fetch-map" in refusal(**keys)
    server.write_text("<html>Please log in</html>")
    assert "not the map" in refusal(**keys)
    server.unlink()
    write_sky(str(server))
    assert tools(["fetch-map"]) == 0
    server.unlink()
    products = run(**keys, catalogue=True)
    assert np.isfinite(products["galactic_rm"]).all()
    for name in ("galactic_rm", "unet_rm_residual", "catalogue", "catalogue_components"):
        history = "".join(products.header(name)["HISTORY"]).replace(" ", "")
        assert all(words in history for words in ("127.0.0.1", "SHA-256", "notthatofthepublishedmap"))


def test_each_mirror_has_its_own_place_in_the_cache(monkeypatch):
    mirror = Path(write_sky("sky.fits")).absolute().as_uri()
    monkeypatch.setenv(MIRROR_VARIABLE, mirror)
    assert open_sky("hutschenreuter").origin.startswith(mirror)
    assert not is_url_in_cache(URL)
    monkeypatch.setenv(MIRROR_VARIABLE, f"{mirror}.other")
    with pytest.raises(InputError, match="cannot be downloaded"):
        open_sky("hutschenreuter")


def write_maps(*extensions, unit="rad m-2"):
    hdus = [
        fits.BinTableHDU.from_columns(
            [fits.Column(title, "E", unit, array=np.full(48, value)) for title, value in columns.items()], name=name
        )
        for name, columns in extensions
    ]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto("maps.fits")
    return "maps.fits"


@pytest.mark.parametrize(
    ("extensions", "error"),
    [
        ([("", {"RM_ERR": 3, "RM": 20})], 3),
        ([("xtension", {"TEMPERATURE": 20, "Q_POLARISATION": 3})], 3),
        ([("", {"e_GRM": 3, "nsources": 9, "GRM": 20})], 3),
        ([("", {"T": 20})], 0),
        (
            [
                (name, {"T": value})
                for name, value in {"s": 1, "phi": 20, "uncertainty/s": 2, "uncertainty/phi": 3}.items()
            ],
            3,
        ),
    ],
)
def test_maps_under_other_names(extensions, error):
    assert open_sky(write_maps(*extensions)).values.T.tolist() == [[20, error]] * 48


@pytest.mark.parametrize(
    ("columns", "unit", "words"),
    [
        ({"rm_a": 1, "rm_b": 2, "std": 1}, "", "any of rm_a, rm_b"),
        ({"rm": 1, "variance": 4}, "", "named as an error"),
        ({"a": 1, "b": -2}, "", "negative"),
        ({"T": 1}, "K_CMB", "is in K_CMB"),
    ],
)
def test_doubtful_maps_are_refused(columns, unit, words):
    with pytest.raises(InputError, match=words):
        open_sky(write_maps(("", columns), unit=unit))


def test_other_files_are_not_taken_for_the_map():
    keys = write()
    Path("text.fits").write_text("22")
    for path in ("Q.fits", "text.fits", write_sky("equatorial.fits", COORDSYS="C")):
        assert "faraday_sky_mean" in refusal(**keys, galactic_rm=path)


def plane(where):
    """A foreground that slopes across the test field."""
    return 30 + 400 * (where.dec.deg - where.dec.deg.round(-1)) - 100 * (where.ra.deg - where.ra.deg.round(-1))


def pixel_positions():
    return WCS(fits.getheader("Q.fits")).celestial.pixel_to_world(*np.indices(SHAPE)[::-1]).icrs


@pytest.mark.parametrize("layout", ["planes", "extension", "no error"])
def test_an_image_on_another_grid_is_the_foreground(layout):
    keys, wcs = write(), WCS(naxis=2)
    centre = (where := pixel_positions())[Y, X].galactic
    wcs.wcs.ctype, wcs.wcs.crval = ["GLON-TAN", "GLAT-TAN"], [centre.l.deg, centre.b.deg]
    wcs.wcs.cdelt, wcs.wcs.crpix = [-0.02, 0.02], [8, 8]
    rm, header = plane(wcs.pixel_to_world(*np.indices((16, 16))[::-1]).icrs), wcs.to_header()
    hdus = [fits.PrimaryHDU(np.array([rm, 0 * rm + 2]) if layout == "planes" else rm, header)]
    fits.HDUList(hdus + [fits.ImageHDU(0 * rm + 2, name="RM_ERR")] * (layout == "extension")).writeto("rm.fits")
    products = run(**keys, galactic_rm="rm.fits", region=[2, 0, 35, 29])
    np.testing.assert_allclose(products["galactic_rm"], plane(where)[:, 2:], atol=0.02)
    np.testing.assert_allclose(products["galactic_rm_err"], 2 * (layout != "no error"), atol=1e-5)


def test_a_foreground_of_another_field_is_refused():
    keys = write()
    header = WCS(fits.getheader("Q.fits")).celestial.to_header()
    header["CRVAL1"] += 30
    fits.writeto("rm.fits", np.ones(SHAPE), header)
    Table({"ra": header["CRVAL1"] + np.arange(20) / 9, "dec": [-40] * 20, "rm": [1] * 20, "e_RM": [1] * 20}).write(
        "rm.csv"
    )
    for name in ("rm.fits", "rm.csv"):
        assert "does not reach" in refusal(**keys, galactic_rm=name)


def catalogue(rng, count, foreground):
    """In a field 4 degrees wide, with 3% of false RMs. Its last column is the true foreground."""
    (ra, dec), error = rng.uniform(-2, 2, (2, count)), rng.uniform(0.5, 5, count)
    rm = (
        foreground(ra, dec)
        + rng.normal(0, np.hypot(7, error))
        + (rng.random(count) < 0.03) * rng.uniform(-900, 900, count)
    )
    return Table({"ra": ra % 360, "dec": dec, "rm": rm, "rm_err": error, "true": foreground(ra, dec)})


def interpolated(table, tmp_path):
    table.write(tmp_path / "rms.fits", overwrite=True)
    sky = open_foreground(read_settings(None, {"galactic_rm": tmp_path / "rms.fits"}), True, tmp_path)
    return sky.at(SkyCoord(table["ra"], table["dec"], unit="deg"))


def test_a_catalogue_is_interpolated_with_true_errors(tmp_path):
    rng = np.random.default_rng(0)
    waves = np.geomspace(0.1, 100, 300) * np.exp(2j * np.pi * rng.random(300))
    phases = rng.uniform(0, 2 * np.pi, 300)

    def turbulence(x, y):
        return np.cos(np.outer(x, waves.real) + np.outer(y, waves.imag) + phases) @ np.abs(waves) ** -0.6

    table = catalogue(rng, 768, turbulence)  # as many as a HEALPix map could have
    rm, error = interpolated(table, tmp_path)
    assert np.std(rm - table["true"]) < 0.5 * np.std(table["true"])
    assert 0.75 < np.std((rm - table["true"]) / error) < 1.25
    np.testing.assert_allclose(interpolated(vstack([table, table[:300]]), tmp_path)[:, :768], [rm, error])


def test_no_source_is_its_own_foreground_and_pulsars_are_nobodys(tmp_path):
    table = catalogue(np.random.default_rng(1), 200, lambda x, y: 10 * x)
    table["type"] = np.where(np.arange(200) % 4 == 3, "Pulsar", "")
    before = interpolated(table, tmp_path)[0]
    table["rm"][0] += 12
    table["rm"][3::4] += 15
    change = interpolated(table, tmp_path)[0] - before
    assert abs(change[0]) < 0.1 < 0.5 < change.max() < 4


def test_a_catalogue_is_the_foreground_of_a_map():
    keys, (ra, dec) = write(), np.random.default_rng(2).uniform(-0.2, 0.2, (2, 300))
    where = pixel_positions()
    sources = SkyCoord(where[Y, X].ra.deg + ra, where[Y, X].dec.deg + dec, unit="deg")
    Table({"ra": sources.ra.deg, "dec": sources.dec.deg, "rm": plane(sources), "rm_err": 0 * ra + 1}).write("rms.csv")
    products = run(**keys, galactic_rm="rms.csv")
    assert (np.abs(products["galactic_rm"] - plane(where)) < products["galactic_rm_err"]).all()
    assert products["galactic_rm_err"].max() < 8
