"""A run draws its figures on every kind of sky, and one that fails costs no product."""

from pathlib import Path

import numpy as np
import pytest
from fields import BAND, SIGMA, X, Y, assert_source, point_source, run, write
from scipy import ndimage
from signals import component, noise

from rmdl_task.outputs.figures import charts, measurement


def troubled_sky(*faults):
    """Q + iU and Stokes I of a bright point source, with these faults."""
    rng, (y, x) = np.random.default_rng(0), np.indices((40, 40))
    place = np.linspace(0, 1, len(BAND))[:, None, None]
    total = 0.6 * 16 ** -(((y - Y) ** 2 + (x - X) ** 2) / 9) * place**0 * ("empty" not in faults)
    if "burst" in faults:
        total = total * (0.1 + np.exp(-0.5 * ((place - 0.5) / 0.2) ** 2))
    fraction = component(BAND, 110, 0.4, 8 * ("thick" in faults)) + 0.6 * ("blend" in faults) * component(BAND, 190)
    signal, error = 0.05 * total * fraction[..., None], noise(rng, *total.shape)
    if "cross-hand" in faults:
        signal = signal.real + 0.85j * signal.imag
    if "leakage" in faults:
        signal = signal + 0.008 * total * (0.2 + 0.8 * place)
    if "smoothed" in faults:
        error = ndimage.convolve1d(error, np.array([1, 2, 1]) / 6**0.5, 0, mode="wrap")
    if "artefact" in faults:
        error = error + 0.6 * noise(rng, *y.shape)
    if "spike" in faults:
        error[7, Y, X] += 200
    return signal + SIGMA * error, total + SIGMA * rng.standard_normal(total.shape)


SKIES = [("smoothed", "spike", "blend"), ("artefact", "burst", "thick"), ("leakage", "cross-hand"), ("empty",)]


@pytest.mark.parametrize("faults", SKIES, ids="+".join)
def test_the_figures_of_a_field_are_drawn(faults):
    keys = {"stages": "synthesis, rmclean, unet, cnn", "plots": True, "plot_positions": [f"{X} {Y}"]}
    run(**write(*troubled_sky(*faults)), **keys)
    assert "could not be drawn" not in Path("out/report.html").read_text()
    assert Path("out/fig_spectrum_1.png").exists()
    assert Path("out/fig_measurement.png").exists() == (faults != ("empty",))


def test_a_figure_that_fails_costs_that_figure_alone(monkeypatch, caplog):
    monkeypatch.setattr(measurement, "draw_measurement", lambda *_: 1 / 0)
    monkeypatch.setattr(charts, "draw_band", lambda *_: [][0])
    products = run(**write(*point_source()), plots=True, plot_positions=[f"{X} {Y}"])
    assert_source(products)
    assert Path("out/fig_rm.png").exists() and not Path("out/fig_band.png").exists()
    for text in (caplog.text, Path("out/report.html").read_text()):
        assert "fig_measurement could not be drawn (ZeroDivisionError" in text and "fig_band could not" in text
    caplog.clear()
