"""The task in real CASA 6. Needs the casa extra, Java, and RMDL_CASAGUI_WHEEL: see .ci/run."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from fields import BAND, FLUX, RM, Products, X, Y, assert_source, edit, point_source, refusal, run, set_cards, write

from rmdl_task.inputs.cubes.image import Planes
from rmdl_task.inputs.cubes.opening import open_image
from rmdl_task.inputs.cubes.sky import SkyGrid
from rmdl_task.outputs.products import PRODUCTS
from rmdl_task.tools.mock_cubes import PIXEL_DEG

pytestmark = pytest.mark.programs


@pytest.fixture(scope="module")
def casa_alone(tmp_path_factory):
    home = tmp_path_factory.mktemp("casa")
    data = Path(importlib.util.find_spec("casadata").origin).parent / "__data__"
    (home / "casasiteconfig.py").write_text(
        f"measurespath = {str(data)!r}\nmeasures_auto_update = False\ndata_auto_update = False\n"
    )
    return {**os.environ, "HOME": str(home), "CASASITECONFIG": str(home / "casasiteconfig.py")}


@pytest.fixture(scope="module")
def environment(casa_alone):
    home = Path(casa_alone["HOME"])
    build = [
        sys.executable,
        "-m",
        "rmdl_task.casa.build",
        home / "rmdl_casa",
        "--generator",
        os.environ["RMDL_CASAGUI_WHEEL"],
    ]
    subprocess.run(build, check=True)
    return {**casa_alone, "PYTHONPATH": str(home)}


def in_casa(environment, script, shell=False):
    arguments = ["-m", "casashell", "--nogui", "--nologger", "--agg"] if shell else ["-"]
    result = subprocess.run(
        [sys.executable, *arguments],
        input=script + "\nexit\n",
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_function_on_casa_images_and_casa_opens_every_product(environment):
    write()
    in_casa(
        environment,
        """
import json
from casatasks import importfits, imstat
from casatools import image
from rmdl_casa import rmdl
for name in "IQU":
    importfits(f"{name}.fits", f"{name}.image")
files = rmdl(stokes_i="I.image", stokes_q="Q.image", stokes_u="U.image", phi_max=300, galactic_rm=5.0, write_cubes=True,
             stages=["rmclean", "unet", "cnn", "pool"], plots=False, redshift=0.1,
             region=[0, 0, 35, 29], workers=2)
tables = ("catalogue", "catalogue_components", "unet_components")
images = {name: path for name, path in files.items() if path[-4:] == "fits" and name not in tables}
highest = {name: max(imstat(path)["max"], default=None) for name, path in images.items()}
tool = image()
tool.open(files["FDF_clean_tot"])
peak = tool.toworld(imstat(files["FDF_clean_tot"])["maxpos"].tolist())["numeric"][2]
json.dump({"files": files, "max": highest, "peak": peak}, open("found.json", "w"))
""",
    )
    found = json.loads(Path("found.json").read_text())
    products = Products(files=found["files"])
    assert_source(products)
    assert set(found["max"]) == {name for name, product in PRODUCTS.items() if "qufit" not in product.needs}
    blank = {name for name, value in found["max"].items() if value is None}
    assert blank == {"outlier_freq", "leakage_frac"}
    for name in found["max"].keys() - blank:
        value = found["max"][name]
        assert value == pytest.approx(float(np.nanmax(products[name])), rel=1e-5), name
    assert found["peak"] == pytest.approx(RM, abs=2)
    assert "Finished" in next(Path().glob("casa-*.log")).read_text()


def test_inp_go_tput_and_tget(environment):
    write()
    Path("base.in").write_text("stokes_q = Q.fits\nstokes_u = U.fits\ngalactic_rm = none\nplots = false")
    shown = in_casa(
        environment,
        """
from rmdl_casa.gotasks import rmdl
default(rmdl)
inp(rmdl)
print("=" * 5, "paper")
unet_preset = "paper"
inp()
unet_preset, parset, phi_max, stages = "fast", "base.in", 250, "unet"
write_cubes = ["unet_fdf_tot"]
tput()
default(rmdl)
tget(rmdl)
go()
""",
        shell=True,
    )
    before, after = shown.split("===== paper")
    assert "phi_max" in before
    assert "unet_epochs" not in before
    assert "unet_epochs" in after
    assert [path.name for path in Path("rmdl_out").glob("unet_fdf*")] == ["unet_fdf_tot.fits"]
    assert "phi_max = 250" in Path("rmdl_out/rmdl_resolved.in").read_text()
    assert fits.getdata("rmdl_out/unet_rm.fits")[Y, X] == pytest.approx(RM, abs=2)


def test_casa_images_with_masks_beams_gaps_and_stokes_axes(casa_alone):
    beams = 4 * BAND.freq_hz[0] / BAND.freq_hz
    write(*point_source(beam_pixels=beams))
    edit("Q", lambda file: file[0].data[0, 3, :, 15:].fill(99))
    in_casa(
        casa_alone,
        f"""
from casatasks import importfits, imsubimage, imtrans
from casatools import image
tool = image()
for name in "QU":
    importfits(f"{{name}}.fits", name)
    tool.open(name)
    tool.setrestoringbeam(remove=True)
    for channel, size in enumerate({(3600 * PIXEL_DEG * beams).tolist()}):
        tool.setrestoringbeam(f"{{size}}arcsec", f"{{size}}arcsec", "0deg", channel=channel, polarization=0)
    tool.calcmask(f"{{name}} < 50")
    tool.close()
    for part, channels in (("low", "0~9"), ("high", "14~23")):
        imsubimage(name, f"{{name}}_{{part}}", chans=channels)
    tool.imageconcat(f"{{name}}.gap", [f"{{name}}_low", f"{{name}}_high"], axis=2, relax=True).done()
imsubimage("Q.gap", "Q.cut", chans="7~12")
tool.imageconcat("QU", ["Q", "U"], axis=3).done()
imtrans("QU", "QU.turned", "0132")
imsubimage("U", "U.three", dropdeg=True)
tool.fromfits("mask", "Q.fits")
plane = tool.collapse("max", [2, 3], "mask.image")
plane.set(1.0)
plane.done()
""",
    )
    for keys in (
        {"cube": "QU"},
        {"cube": "QU.turned", "mask": "mask.image"},
        {"stokes_q": "Q.gap", "stokes_u": "U.gap"},
        {"stokes_q": "Q", "stokes_u": "U.three"},
    ):
        products = run(**keys, out_dir="good")
        assert_source(products)
        assert_source(products, (Y, X + 2), FLUX / 2)
    np.testing.assert_allclose(
        open_image(Path("Q.cut"), Path("scratch")).tabulated_hz, BAND.freq_hz[[7, 8, 9, 14, 15, 16]]
    )
    assert "labels it Stokes U" in refusal(stokes_q="U", stokes_u="Q")


def test_the_mask_in_force_the_projection_and_the_labels(casa_alone):
    write()
    data, header = fits.getdata("Q.fits", header=True)
    grids = {
        "ncp": {"CTYPE1": "RA---NCP", "CTYPE2": "DEC--NCP", "CRVAL2": 50.0},
        "turned": {"CROTA2": 30.0},
        "azp": {"CTYPE1": "RA---AZP", "CTYPE2": "DEC--AZP", "PV2_1": 2.0, "PV2_2": 30.0},
        "galactic": {"CTYPE1": "GLON-SIN", "CTYPE2": "GLAT-SIN", "PV2_1": 0.0, "PV2_2": 0.5},
        "tan": {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN"},
        "shown_in_b1950": {},
    }
    for name, cards in grids.items():
        fits.writeto(f"{name}.fits", data, header)
        set_cards([name], CDELT1=-0.04, CDELT2=0.04, **cards)
    in_casa(
        casa_alone,
        f"""
from casatools import image
tool = image()
for name in {list(grids)}:
    tool.fromfits(name, name + ".fits")
system = tool.coordsys()
system.setconversiontype(direction="B1950")
tool.setcoordsys(system.torecord())
for name, default in (("second", "flags"), ("none", "")):
    tool.fromfits(name, "Q.fits")
    tool.calcmask(f"'{{name}}' > 0", name="mask0")
    tool.calcmask(f"'{{name}}' < 0.001", name="flags")
    tool.maskhandler("set", [default])
tool.fromshape("feeds", [8, 8, 4, 24])
system = tool.coordsys()
system.setstokes("XX XY YX YY")
tool.setcoordsys(system.torecord())
tool.close()
""",
    )
    for name in grids:
        found = SkyGrid.of(open_image(Path(name), Path("scratch"))).wcs.pixel_to_world(0, 29)
        assert found.separation(WCS(fits.getheader(f"{name}.fits")).celestial.pixel_to_world(0, 29)).arcsec < 0.1, name
    for name, limit in (("second", 0.001), ("none", np.inf)):
        image = open_image(Path(name), Path("scratch"))
        values = Planes(image.array, image.axes).read(slice(None), slice(None), slice(None))
        np.testing.assert_array_equal(values, np.where(data[0] < limit, data[0], np.nan))
    assert "feed correlations XX, XY, YX, YY" in refusal(cube="feeds", check_stokes=False)
