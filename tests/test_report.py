"""The summary and the report say where to start, and hide no warning."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from fields import BAND, run, write
from surveys import Sky, write_cubes

from rmdl_task.analysis.results import Timings
from rmdl_task.analysis.setup import resolve
from rmdl_task.driver.execute import execute
from rmdl_task.faraday.band import Band
from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.telescopes import even_band
from rmdl_task.outputs.figures import sky_maps
from rmdl_task.outputs.figures.corner import parameter_words
from rmdl_task.outputs.figures.layout import arrange
from rmdl_task.outputs.figures.lines import unbroken_runs
from rmdl_task.outputs.figures.measurement import draw_measurement
from rmdl_task.outputs.figures.saving import Gallery, new_figure
from rmdl_task.outputs.map_sink import MapSink
from rmdl_task.outputs.summary import Summary
from rmdl_task.parset.options import Settings

log = logging.getLogger("rmdl_task.some_module")


def warnings_for(flags, detected=True):
    summary = Summary(Timings())
    summary.count(np.array(flags), np.broadcast_to(detected, len(flags)), np.zeros(0))
    return summary.warnings()


@pytest.mark.parametrize("flag", list(Flag)[1:], ids=lambda flag: flag.name)
def test_any_flag_on_a_tenth_of_the_detections_is_warned_of(flag):
    (warning,) = warnings_for([flag.value] * 10 + [0] * 90)
    assert warning.startswith(f"10 of 100 detections are flagged {flag.name}. ")


def test_flags_count_together_and_only_on_detections():
    flags = [Flag.EDGE.value] * 4 + [Flag.BLENDED.value] * 4 + [0] * 92
    assert warnings_for(flags)[0].startswith("8 of 100 detections have one of the flags EDGE, BLENDED")
    assert not warnings_for(flags, np.arange(100) >= 4)


def warn(job):
    log.warning("Warning: from job %d.", job)
    return job


def test_the_warnings_of_workers_are_logged_once_by_the_main_process(caplog):
    assert sorted(execute(warn, [1, 2], Settings(workers=2, device="cpu"))) == [(1, 1), (2, 2)]
    assert sorted(caplog.messages[:2]) == ["Warning: from job 1.", "Warning: from job 2."]
    assert caplog.text.count("from job") == 2


def test_warnings_of_planning_of_an_interrupted_part_and_of_figures_reach_the_report(monkeypatch):
    def interrupt(*_):
        log.warning("Warning: before <the> break.")
        raise KeyboardInterrupt

    keys = write() | {"stages": "cnn", "plots": True, "redshift": 0.1, "threshold": 1e4}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MapSink, "finish", interrupt)
        run(**keys)
    monkeypatch.setattr(sky_maps, "draw_maps", lambda *_: log.warning("While drawing."))
    files = run(**keys)["files"]
    page = files["report.html"].read_text()
    for words in ("Without a Galactic RM", "Before &lt;the&gt; break.", "While drawing.", "Nothing was detected"):
        assert page.count(f"<p>{words}") == 1
    assert "Warning     before <the> break." in files["rmdl.log"].read_text()
    assert "fig_loss.png" not in files


@pytest.mark.parametrize(
    ("keys", "result", "publish"),
    [
        ({"stages": "unet"}, "unet_rm", "unet_rm, "),
        ({"stages": "unet", "galactic_rm": 3}, "unet_rm_residual", "unet_rm_residual, "),
        ({"stages": "rmclean"}, "phiPeakPIfit_rm2", "phiPeakPIfit_rm2, "),
        ({"stages": "synthesis"}, "snr", "No RM."),
        ({"stages": "unet", "threshold": 1e4}, "snr", "No RM, since nothing"),
    ],
)
def test_the_summary_opens_with_the_rm_of_this_run(keys, result, publish):
    files = run(**write(), **keys, prefix="a_")["files"]
    first, second = files["rmdl.log"].read_text().partition("Finished.\n")[2].splitlines()[:2]
    assert first.startswith(f"  Result      {files[result].name}: ")
    assert second.startswith(f"  Publish     {publish}")


def test_lines_keep_to_one_band_and_stop_at_gaps():
    band = Band.joined([even_band(800e6, 1120e6, 16), even_band(1000e6, 1600e6, 30)])
    kept = (band.freq_hz < 1300e6) | (band.freq_hz > 1400e6)
    runs = unbroken_runs(band.freq_hz[kept], band.receiver[kept])
    assert list(map(len, runs)) == [16, 15, 10]
    assert all(np.allclose(np.diff(band.freq_hz[kept][run]), 20e6) for run in runs)


def test_a_source_that_only_the_second_band_covers_has_a_page():
    sky, upper = Sky.draw(rng := np.random.default_rng(2), 3, 0.1), even_band(1000e6, 1600e6, 12)
    bands = [
        write_cubes("L", rng, sky, BAND, sky.spectra(BAND), 120, 0.0055),
        write_cubes("S", rng, sky, upper, sky.spectra(upper), 120, 0.0055),
    ]
    for path in bands[0].values():
        fits.writeto(path, fits.getdata(path, memmap=False)[:, :75], fits.getheader(path), overwrite=True)
    keys = {name: [own[name] for own in bands] for name in bands[0]}
    products = run(**keys, sources="list.csv", stages="cnn", plots=True, plot_positions=["9"])
    assert products["spectra"]["n_channels"][8] == len(upper)
    assert "9: the corrected spectrum." in products["files"]["report.html"].read_text()


def test_a_source_near_rm_0_is_not_given_as_leakage(monkeypatch):
    figures, setup = [], replace(resolve(Settings(), BAND), instrumental_rm_radm2=-2.0)
    monkeypatch.setattr(Gallery, "save", lambda _, name, figure, caption: figures.append(figure))
    places = np.arange(2.0), np.arange(2.0), ("x", "y")
    draw_measurement(Gallery(Path()), setup, np.zeros(0), np.array([0.009, 0.004]), [np.array([1.0, 200])], places)
    crosses, dots = figures[0].axes[0].collections
    assert crosses.get_array() is None
    assert dots.get_array().tolist() == pytest.approx([0.4])


@pytest.mark.parametrize(
    ("scale", "low", "high"),
    [
        ("linear", -1234567, 3),
        ("linear", 90.4001, 90.4004),
        ("linear", -3e-9, 7e-9),
        ("log", 4.1, 4.6),
        ("log", 1e-6, 1e4),
    ],
)
def test_axes_have_true_numbers_that_fit_in_the_figure(scale, low, high):
    figure = new_figure(4, 3)
    axes = figure.subplots()
    axes.set(yscale=scale, ylim=(low, high), ylabel="Value")
    arrange(figure)
    *numbers, label = axes.texts
    assert len(numbers) >= 2
    for text in numbers:
        assert float(text.get_text().replace("\u2212", "-")) == pytest.approx(
            text.get_position()[1], abs=1e-6 * (high - low)
        )
        assert 0 <= label.get_window_extent().x0 < label.get_window_extent().x1 <= text.get_window_extent().x0


def test_parameters_are_named_in_words():
    assert parameter_words("rm_1", ["p0_1", "rm_1"]) == "RM"
    assert parameter_words("pol_int0_2", ["rm_1", "pol_int0_2"]) == "Intrinsic intensity 2"
    assert parameter_words("sigma_screen", ["rm_2"]) == "Screen's dispersion"
