"""The products in fitsverify, DS9, Chromium and Stimela. See .ci/run for what they need."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from fields import RM, X, Y, columns, run, set_cards, write

from rmdl_task.parset.external import stimela_cab
from rmdl_task.tools.plot import plot_position

pytestmark = pytest.mark.programs


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_fitsverify_passes_every_product():
    np.savetxt("one.txt", columns())
    Path("where.csv").write_text("name,ra,dec\none,10,20")
    Path("one.reg").write_text("image; circle(22,12,5)")
    Path("sky.reg").write_text("icrs; circle(10,20,1)")
    everything = {"stages": "rmclean, unet, cnn", "galactic_rm": 5, "write_cubes": True, "catalogue": True}
    runs = (
        run(**write(), **everything, out_dir="\u00e9" * 60),
        run(spectra="one.txt", positions="where.csv", apertures="sky.reg", **everything),
        run(**write(), stages="pool", apertures="one.reg", galactic_rm=5, redshift=0.1, out_dir="pooled"),
        run(**write(), **everything, threshold=1e5, out_dir="empty"),
    )
    files = [path for products in runs for path in products["files"].values() if path.suffix == ".fits"]
    assert output_of("fitsverify", "-q", *files).count("verification OK") == len(files)


def in_ds9(image, *commands, first_on_path=""):
    """The lines that these XPA commands print, with the image open."""
    script = f"""
        PATH={first_on_path}:{Path(sys.executable).parent}:$PATH ds9 -title rmdl -xpa local {image} >/dev/null 2>&1 &
        for try in $(seq 300); do [ "$(xpaaccess rmdl)" = yes ] && break; sleep 0.2; done
        {"; ".join(commands)}
        kill %1
    """
    environment = {**os.environ, "XPA_METHOD": "local", "HOME": str(Path.cwd())}
    return output_of("xvfb-run", "-a", "bash", "-c", script, env=environment).splitlines()


@pytest.mark.parametrize(
    "cards",
    [{"CROTA2": 25.0}, {"CDELT1": 4 / 3600}, {"CTYPE1": "GLON-SIN", "CTYPE2": "GLAT-SIN"}],
    ids=["turned", "mirrored", "galactic"],
)
def test_regions_that_ds9_saves_in_any_frame_give_the_same_apertures(cards):
    keys = write()
    set_cards("QUI", **cards)
    Path("drawn.reg").write_text(
        "image\nellipse(24.2,13.1,6.3,2.4,30) # text={source, core}\nbox(9.2,20.3,9,5,15)\nannulus(22.2,12.1,3.2,6.4)\n"
        "polygon(3.2,3.3,12.4,4.1,8.3,11.6)\n-circle(9.2,20.3,1.7)\n"
        "panda(18.2,15.1,10,100,2,3,9,2)\nepanda(18.2,15.1,10,100,1,4,2,12,6,1,40)\n"
        "bpanda(18.2,15.1,0,360,3,0,0,14,9,1,70)\n"
    )
    frames = [
        "physical",
        "wcs -sky fk5 -skyformat sexagesimal",
        "wcs -sky fk4",
        "wcs -sky galactic",
        "wcs -sky ecliptic",
    ]
    saving = (f"xpaget rmdl regions -system {frame} > {number}.reg" for number, frame in enumerate(frames))
    in_ds9("I.fits", "xpaset -p rmdl regions load drawn.reg", *saving)
    expected = np.array(run(**keys, apertures="drawn.reg")["apertures"])
    for number, frame in enumerate(frames):
        found = np.array(run(**keys, apertures=f"{number}.reg")["apertures"])
        assert list(found["name"]) == list(expected["name"]), frame
        # DS9's and astropy's FK4 differ by a fifth of an arcsecond, which can move a pixel across an edge.
        np.testing.assert_allclose(
            found["n_pixels"], expected["n_pixels"], atol=4 * ("fk4" in frame) or 1, err_msg=frame
        )
        np.testing.assert_allclose(found["dec"], expected["dec"], atol=2 / 3600, rtol=0, err_msg=frame)
        np.testing.assert_allclose(found["pol_int_mean"][0], expected["pol_int_mean"][0], 0.03, err_msg=frame)


def test_ds9_reads_the_faraday_depth_and_the_vectors():
    products = run(**write(), write_cubes=True)
    plane = 1 + products["unet_restored_tot"][:, Y, X].argmax()
    depth, *regions = in_ds9(
        "out/unet_restored_tot.fits",
        f"xpaset -p rmdl cube {plane}",
        "xpaget rmdl cube wcs",
        "xpaset -p rmdl regions load out/b_vectors.reg",
        "xpaget rmdl regions -system image",
    )
    assert float(depth) == pytest.approx(RM, abs=2)
    ends = np.array([match[1].split(",") for line in regions if (match := re.match(r"line\((.*?)\)", line))], float)
    assert np.hypot(ends[:, ::2].mean(1) - 1 - X, ends[:, 1::2].mean(1) - 1 - Y).min() < 2


@pytest.mark.parametrize("cards", [{"CTYPE1": "GLON-SIN", "CTYPE2": "GLAT-SIN"}, {"CTYPE1": "X", "CTYPE2": "Y"}])
def test_a_key_press_in_ds9_draws_the_spectrum_under_the_pointer(cards):
    keys = write()
    set_cards("QUI", **cards)
    run(**keys, out_dir="my products", prefix="a_")
    # A stand-in for xpaset keeps the page, which is gone once DS9 has shown it.
    Path("bin").mkdir()
    Path("bin/xpaset").write_text(
        f'#!/bin/sh\n{shutil.which("xpaset")} "$@" && cp -r "$(dirname "${{4#file://}}")" shown\n'
    )
    Path("bin/xpaset").chmod(0o755)
    *_, window = in_ds9(
        "I.fits -geometry 600x800+0+0 -view info no -view panner no -view magnifier no -view buttons no",
        "xpaset -p rmdl analysis load '{my products/a_rmdl.ds9}'",
        f"xpaset -p rmdl pan to {X + 1} {Y + 1} image",
        "xpaset -p rmdl zoom to 200",  # so that the middle of the window is surely on that pixel
        "sleep 1; xdotool mousemove 299 399 sleep 0.3 mousemove 300 400 sleep 0.3 key s",
        "for try in $(seq 300); do [ -d shown ] && break; sleep 0.2; done",
        "xpaget rmdl web",
        first_on_path=Path("bin").absolute(),
    )
    assert window.strip()
    plot_position(Path("my products").absolute(), "a_", f"{X} {Y}", Path("expected.png"), dpi=80)
    assert Path("shown/spectrum.png").read_bytes() == Path("expected.png").read_bytes()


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
               galactic_rm: -3.5, plots: false, write_cubes: true, prefix: t_, smooth_beam: 20, qufit_models: thin,
               plot_positions: [1 2, 3 4]}
    one_cube:
      cab: rmdl
      params: {stokes_q: Q.fits, stokes_u: U.fits, stages: synthesis, galactic_rm: none, plots: false,
               write_cubes: [FDF_tot_dirty, RMSF_FWHM], out_dir: one}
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
    assert [path.name for path in Path("one").glob("*dirty.fits")] == ["FDF_tot_dirty.fits"]
    assert fits.getval("rmdl_out/t_snr.fits", "BMAJ") == pytest.approx(20 / 3600)
    assert not Path("rmdl_out/t_report.html").exists()
