"""What the catalogue says beyond the RM."""

from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from fields import ANGLE_DEG, BAND, FLUX, RM, columns, run, set_cards, write
from signals import C, angle_offset

from rmdl_task.inputs.cubes.observing import observing_details


def test_the_catalogue_has_what_the_header_and_the_fit_know():
    keys = write()
    set_cards("QUI", TELESCOP="MeerKAT", **{"DATE-OBS": "2020-05-31T06:00:00.0", "DATE-END": "2020-05-31T18:00:00"})
    products = run(**keys, catalogue=True)
    for row in (products["catalogue"][0], products["catalogue_components"][0]):
        assert (row["telescope"], row["epoch"], row["obs_interval"]) == ("MeerKAT", 59000.5, 0.5)
        assert row["rm_width"] == 0 and np.isnan(row["rm_width_err"])
        expected = FLUX * np.exp(2j * (np.radians(ANGLE_DEG) + RM * (C / row["reffreq_pol"]) ** 2))
        assert abs(row["stokesQ"] + 1j * row["stokesU"] - expected) < 4 * row["stokesQ_err"] < 0.1 * FLUX
        assert abs(angle_offset(row["polangle"], np.degrees(np.angle(expected)) / 2)) < 4 * row["polangle_err"] < 3


def test_only_a_thick_component_has_a_width():
    thick = columns()
    thick[:, 2:4] *= np.exp(-2 * 9**2 * BAND.lambda_sq_m2**2)[:, None]
    np.savetxt("thick.txt", thick)
    Path("where.csv").write_text("name,ra,dec\nthick,1,2")
    (row,) = run(spectra="thick.txt", positions="where.csv", catalogue=True)["catalogue"]
    assert row["rm_width"] == pytest.approx(9, abs=3 * float(row["rm_width_err"])) and np.isnan(row["polangle"])


def test_the_epoch_is_the_middle_of_the_observation():
    assert observing_details(fits.Header({"MJD-OBS": 59000, "DURATION": 43200})) == {
        "epoch": 59000.25,
        "integration_time": 43200,
    }
    assert observing_details(fits.Header({"MJD-OBS": 59000, "MJD-AVG": 59001.0})) == {"epoch": 59001}
    assert observing_details(fits.Header({"DATE-OBS": "yesterday", "TELESCOP": ""})) == {}
