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
from fields import BAND, FLUX, RM, Products, X, Y, assert_source, edit, point_source, refusal, run, write

from rmdl_task.outputs.products import PRODUCTS
from rmdl_task.tools.mock_cubes import PIXEL_DEG

pytestmark = pytest.mark.programs


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    home = tmp_path_factory.mktemp("casa")
    data = Path(importlib.util.find_spec("casadata").origin).parent / "__data__"
    (home / "casasiteconfig.py").write_text(
        f"measurespath = {str(data)!r}\nmeasures_auto_update = False\ndata_auto_update = False\n"
    )
    build = [
        sys.executable,
        "-m",
        "rmdl_task.casa.build",
        home / "rmdl_casa",
        "--generator",
        os.environ["RMDL_CASAGUI_WHEEL"],
    ]
    subprocess.run(build, check=True)
    return {**os.environ, "HOME": str(home), "CASASITECONFIG": str(home / "casasiteconfig.py"), "PYTHONPATH": str(home)}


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
             stages=["rmclean", "unet", "cnn"], plots=False, region=[0, 0, 35, 29], workers=2)
tables = ("catalogue", "unet_components")
highest = {name: imstat(path)["max"][0] for name, path in files.items() if path[-4:] == "fits" and name not in tables}
tool = image()
tool.open(files["FDF_clean_tot"])
peak = tool.toworld(imstat(files["FDF_clean_tot"])["maxpos"].tolist())["numeric"][2]
json.dump({"files": files, "max": highest, "peak": peak}, open("found.json", "w"))
""",
    )
    found = json.loads(Path("found.json").read_text())
    products = Products(files=found["files"])
    assert_source(products)
    assert set(found["max"]) == set(PRODUCTS)
    for name, value in found["max"].items():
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
    assert "phi_max = 250" in Path("rmdl_out/rmdl_resolved.in").read_text()
    assert fits.getdata("rmdl_out/unet_rm.fits")[Y, X] == pytest.approx(RM, abs=2)


def test_casa_images_with_masks_beams_gaps_and_stokes_axes(environment):
    beams = 4 * BAND.freq_hz[0] / BAND.freq_hz
    write(*point_source(beam_pixels=beams))
    edit("Q", lambda file: file[0].data[0, 3, :, 15:].fill(99))
    in_casa(
        environment,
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
    assert "labels it Stokes U" in refusal(stokes_q="U", stokes_u="Q")
