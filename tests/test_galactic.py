import functools
import http.server
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from astropy_healpix import HEALPix
from fields import SHAPE, X, Y, refusal, run, set_cards, write

from rmdl_task.cli import tools
from rmdl_task.inputs.galactic import MIRROR_VARIABLE, NAMES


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
    without, shifted = run(**keys, out_dir="without"), run(**keys, galactic_rm=-20)
    assert shifted["unet_rm_residual"][Y, X] == pytest.approx(without["unet_rm"][Y, X] + 20)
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
    products = run(**keys)
    assert np.isfinite(products["galactic_rm"]).all()
    assert "SHA-256" in str(products.header("galactic_rm")["HISTORY"])


def test_other_files_are_not_taken_for_the_map():
    keys = write()
    Path("text.fits").write_text("22")
    for path in ("Q.fits", "text.fits", write_sky("equatorial.fits", COORDSYS="C")):
        assert "faraday_sky_mean" in refusal(**keys, galactic_rm=path)
