import subprocess
import sys
from pathlib import Path

import pytest
from fields import QUIET, write

from rmdl_task import InputError
from rmdl_task.cli import main
from rmdl_task.driver.job import check_inputs_named
from rmdl_task.parset.options import OPTIONS, Settings
from rmdl_task.parset.reader import read_command_line, read_settings
from rmdl_task.parset.render import parset_text, template

ROOT = Path(__file__).parent.parent


def read(text, encoding="utf-8"):
    Path("p.in").write_bytes(text.encode(encoding))
    return read_settings("p.in")


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("Phi-Max\t=\t5.e2  # note", "phi_max", 500),
        ("phi_max = 500#note", "phi_max", 500),
        ("phi_max =  # not today", "phi_max", None),
        ("phi_max = None", "phi_max", None),
        ("clean_gain =", "clean_gain", 0.1),
        ("clean_max_iter = 1e3", "clean_max_iter", 1000),
        ("galactic_rm = \u221212.5", "galactic_rm", -12.5),
        ("galactic_rm = -12.5 +- 3", "galactic_rm", (-12.5, 3)),
        ("galactic_rm = 1e+1+/-0.5", "galactic_rm", (10, 0.5)),
        ("galactic_rm = 12\u00b13", "galactic_rm", (12, 3)),
        ("galactic_rm = [12, 3]", "galactic_rm", (12, 3)),
        ("galactic_rm = None", "galactic_rm", "none"),
        ("plots = F", "plots", False),
        ("plots = 'No'", "plots", False),
        ("stages = ['cnn', \"RMCLEAN\"]", "stages", ("synthesis", "rmclean", "cnn")),
        ("stages = 'unet', 'cnn'", "stages", ("unet", "cnn")),
        ('stages = "unet, cnn"', "stages", ("unet", "cnn")),
        ("stages = [unet,\u00a0cnn]", "stages", ("unet", "cnn")),
        ("stages = unet,cnn,", "stages", ("unet", "cnn")),
        ("region = (1, 2, 30, 40)", "region", (1, 2, 30, 40)),
        ("cube = '/a #1/b.fits'  # it's here", "cube", "/a #1/b.fits"),
        ("cube = /Bob's data/img-[0-9]*.fits", "cube", "/Bob's data/img-[0-9]*.fits"),
        ("cube = \u201c/a b.fits\u201d", "cube", "/a b.fits"),
        ("cube = /a=b/c.fits", "cube", "/a=b/c.fits"),
        ("plot_positions = 'a', \"b #2, c\" # d", "plot_positions", ("a", "b #2, c")),
        ('smooth_beam = 30" # or 20"', "smooth_beam", (30, 30, 0)),
        ("plot_positions = [12 40, '90.4d -40d']", "plot_positions", ("12 40", "90.4d -40d")),
    ],
)
def test_lines_as_people_type_them(line, key, value):
    assert getattr(read(f"# \u03c6 search\r\n[some heading]\r\n\r\n  {line}\r\n", "utf-8-sig"), key) == value


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("thresh = 5", "Did you mean threshold"),
        ("stokesq = Q.fits", "Did you mean stokes_q"),
        ("seed = 1\nSEED = 2", "line 2: seed is given twice"),
        ("phi_max: 500", "line 1 is not 'key = value'"),
        ("clean_gain = 0,1", "decimal point"),
        ("galactic_rm = 12,5", "decimal point"),
        ("phi_max = nan", "phi_max = 'nan'"),
        ("phi_max = 500 rad/m2", "no unit"),
        ("stages = [unet, clean]", "one or more of"),
        ("memory_limit = 4", "with its unit"),
        ("prefix = ../x", "out_dir"),
        ("region = 5, 5, 1, 9", "x_min"),
        ("#" * 1_000_001, "over 1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_are_named(text, words):
    with pytest.raises(InputError, match=words):
        read(text)


def test_other_encodings_are_harmless_in_comments_and_refused_elsewhere():
    assert read("seed = 3  # 45\u00b0", "latin-1").seed == 3
    for text, encoding in (("seed = 3", "utf-16"), ("cube = caf\u00e9.fits", "latin-1")):
        with pytest.raises(InputError, match="UTF-8"):
            read(text, encoding)


def test_command_line_overrules_the_file():
    Path("p.in").write_text("phi_max = 1\nseed = 5\nthreshold = 3\nclean_gain = 0.5")
    settings = read_command_line(["--galactic-rm", "-1e-05", "p.in", "Phi_Max=2", "--threshold=", "--plots", "false"])
    assert (settings.galactic_rm, settings.phi_max, settings.seed, settings.threshold, settings.plots) == (
        -1e-5,
        2,
        5,
        None,
        False,
    )


def test_template_and_resolved_parset_read_back():
    assert read(template()) == read_settings() == Settings(out_dir=str(Path("rmdl_out").absolute()))
    assert all(f"\n{key} =" in template() for key in OPTIONS)
    settings = read_settings(
        None,
        {
            "cube": "/a #b/'c'.fits",
            "phi_max": 1 / 3,
            "region": [1, 2, 3, 4],
            "train": False,
            "galactic_rm": (-1e-5, 2),
            "plot_positions": ["1 2", "3 4"],
        },
    )
    assert read(parset_text(settings)) == settings


@pytest.mark.parametrize(
    "name", ["a, b", "#2", "knot #2, east", "Bob's [3]", "'a' \"b\", #c", '5" away', '"a"', "none"]
)
def test_the_resolved_parset_keeps_any_name(name):
    settings = read_settings(
        None, {"sources": f"/data/{name}", "plot_positions": [name, "b", name], "qufit_samples": [name]}
    )
    assert (settings.sources, settings.plot_positions) == (f"/data/{name}", (name, "b", name))
    assert read(parset_text(settings)) == settings and settings.qufit_samples == (name,)


@pytest.mark.parametrize("name", ["mgcls", "possum", "spectra"])
def test_example_parsets(name):
    settings = read_settings(ROOT / "parsets" / f"{name}.in")
    check_inputs_named(settings)
    assert bool(settings.spectra) == (name == "spectra")


def test_exit_codes(capsys):
    assert main([f"{key}={value}" for key, value in {**QUIET, **write(), "stages": "cnn"}.items()]) == 0
    assert "Detected" in capsys.readouterr().err
    for arguments, words in (
        ([], "stokes_q"),
        (["missing.in"], "missing.in"),
        (["--overwrite"], "needs a value"),
        (["cube=a", "spectra=b"], "one kind"),
    ):
        assert main(arguments) == 2
        assert words in capsys.readouterr().err


def test_help_imports_no_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rmdl_task", "--help"], capture_output=True, text=True, check=True
    )
    assert "--phi_max" in result.stdout
    assert "torch" not in result.stderr
