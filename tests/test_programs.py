"""The products in fitsverify, DS9, Chromium and Stimela. See .ci/run for what they need."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from fields import RM, X, Y, columns, run, set_cards, write

from rmdl_task.parset.external import stimela_cab

pytestmark = pytest.mark.programs


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_fitsverify_passes_every_product():
    np.savetxt("one.txt", columns())
    Path("where.csv").write_text("name,ra,dec\none,10,20")
    everything = {"stages": "rmclean, unet, cnn", "galactic_rm": 5, "write_cubes": True, "catalogue": True}
    runs = (
        run(**write(), **everything, out_dir="\u00e9" * 60),
        run(spectra="one.txt", positions="where.csv", **everything),
        run(**write(), **everything, threshold=1e5, out_dir="empty"),
    )
    files = [path for products in runs for path in products["files"].values() if path.suffix == ".fits"]
    assert output_of("fitsverify", "-q", *files).count("verification OK") == len(files)


def test_ds9_reads_the_faraday_depth_and_the_vectors():
    products = run(**write(), write_cubes=True)
    plane = 1 + products["unet_restored_tot"][:, Y, X].argmax()
    script = f"""
        ds9 -title rmdl -xpa local out/unet_restored_tot.fits >/dev/null 2>&1 &
        for try in $(seq 300); do [ "$(xpaaccess rmdl)" = yes ] && break; sleep 0.2; done
        xpaset -p rmdl cube {plane}
        xpaget rmdl cube wcs
        xpaset -p rmdl regions load out/b_vectors.reg
        xpaget rmdl regions -system image
        kill %1
    """
    depth, *regions = output_of(
        "xvfb-run", "-a", "bash", "-c", script, env={**os.environ, "XPA_METHOD": "local", "HOME": str(Path.cwd())}
    ).splitlines()
    assert float(depth) == pytest.approx(RM, abs=2)
    ends = np.array([match[1].split(",") for line in regions if (match := re.match(r"line\((.*?)\)", line))], float)
    assert np.hypot(ends[:, ::2].mean(1) - 1 - X, ends[:, 1::2].mean(1) - 1 - Y).min() < 2


def test_chromium_shows_the_report_and_runs_none_of_its_text():
    keys = write()
    set_cards("Q", OBJECT='<script>document.title="ran"</script>')
    report = run(**keys, stages="rmclean, unet, cnn", plots=True)["files"]["report.html"]
    drawn = "[...document.images].filter(image => image.naturalWidth).length"
    probe = f'<script>onload = () => document.body.append("drawn:" + {drawn})</script>'
    Path("probed.html").write_text(report.read_text() + probe)
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    flags += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--user-data-dir=profile",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    page = output_of("chromium", *flags, "--dump-dom", Path("probed.html").absolute().as_uri())
    assert f"drawn:{len(list(Path('out').glob('fig_*.png')))}" in page
    assert "<title>rmdl_task report: &lt;script&gt;" in page


def test_stimela_runs_the_cab():
    write()
    Path("rmdl.yml").write_text(stimela_cab())
    Path("recipe.yml").write_text(
        """
_include: rmdl.yml
faraday:
  steps:
    rm:
      cab: rmdl
      params: {stokes_q: Q.fits, stokes_u: U.fits, stages: [unet, cnn], region: [0, 0, 30, 25], phi_max: 300,
               galactic_rm: -3.5, plots: false, write_cubes: true, prefix: t_}
"""
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output_of(
        os.environ["RMDL_STIMELA"],
        "-b",
        "native",
        "run",
        "recipe.yml",
        "faraday",
        env={**os.environ, "PATH": path, "HOME": str(Path.cwd())},
    )
    assert fits.getdata("rmdl_out/t_unet_rm_residual.fits")[Y, X] == pytest.approx(RM + 3.5, abs=2)
    assert fits.getdata("rmdl_out/t_unet_fdf_tot.fits").shape[1:] == (26, 31)
    assert not Path("rmdl_out/t_report.html").exists()
