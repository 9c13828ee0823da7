from pathlib import Path

import numpy as np
import polspectra
import pytest
from astropy.io import fits
from astropy.table import Table
from fields import BAND, SIGMA, busy_field, columns, refusal, run

import rmdl_task
from rmdl_task.cli import tools
from rmdl_task.driver import plan
from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.telescopes import MGCLS
from rmdl_task.inputs.tables import open_spectra
from rmdl_task.outputs.table_sink import TableSink
from rmdl_task.parset.reader import read_settings


def bands_of(pattern):
    return open_spectra(read_settings(None, {"spectra": pattern}), Path("scratch")).bands


def test_each_spectrum_gets_a_row_with_its_own_band():
    np.savetxt("thin.txt", columns())
    np.savetxt("double \u03b1.txt", columns(-20, 0.6)[3:, [0, 2, 3, 5, 6]])
    np.savetxt("empty.txt", columns(flux=0))
    Path("where.csv").write_text("Name,RA,Dec\nthin,10,20\nempty,30,40\ndouble \u03b1,50,60\n", encoding="utf-8")
    products = run(
        spectra="*.txt",
        stages="rmclean, unet, cnn",
        galactic_rm=15,
        positions="where.csv",
        catalogue=True,
        write_cubes=True,
    )
    double, empty, thin = products["spectra"]
    assert [row["name"] for row in (double, empty, thin)] == ["double \\u03b1", "empty", "thin"]
    assert (thin["unet_rm"], thin["rmclean_rm_residual"], double["unet_rm"]) == pytest.approx((40, 25, -20), abs=0.5)
    assert (thin["unet_frac_pol"], double["n_channels"], double["unet_n_components"]) == pytest.approx(
        (0.1, 21, 2), rel=0.02
    )
    assert thin["cnn_p_complex"] < 0.5 < double["cnn_p_complex"]
    assert thin["sigmaAddC"] < 1 < double["sigmaAddC"]
    assert double["mom2CCFDF"] == pytest.approx(39, abs=3)
    assert np.isnan([empty["unet_rm"], double["unet_frac_pol"]]).all()
    assert products["unet_components"]["x"].tolist() == [0, 0, 2]
    assert products["catalogue"]["ra"].tolist() == [50, 30, 10]
    faraday = products["spectra_faraday"][products["spectra_faraday"]["x"] == 2]
    assert faraday["phi"][faraday["FDF_clean_tot"].argmax()] == pytest.approx(40, abs=1.5)
    assert faraday["phi"][faraday["RMSF_tot"].argmax()] == 0


def test_the_map_is_skipped_without_positions(caplog):
    np.savetxt("thin.txt", columns())
    assert "galactic_rm" not in run(spectra="thin.txt", galactic_rm="hutschenreuter")["spectra"].names
    assert "skipped" in caplog.text


def lossy_rows(count):
    """Thin sources that have each lost their own channels, some of them a third of the band."""
    rng, rows = np.random.default_rng(1), []
    for number in range(count):
        kept = (rng.random(len(BAND)) > 0.15) & (np.arange(len(BAND)) >= 8 * (number % 3 == 0))
        row = columns(20.0 * number - 99.7)  # off the cells, where RMCLEAN would meet ties that rounding decides
        row[:, 1:4] *= (BAND.freq_hz[:, None] / 1e9) ** -2
        rows.append(row[kept])
    return rows


def write_polspectra(name, rows, **more):
    freq, i, q, u, di, dq, du = ([row[:, column] for row in rows] for column in range(7))
    count = len(rows)
    where = np.linspace(10, 20, count), np.full(count, -30.0)
    table = polspectra.from_arrays(*where, freq, i, di, q, dq, u, du, np.arange(count) + 7, 0.01, 0.01, 0, **more)
    (table.write_FITS if name.endswith("fits") else table.write_VOTable)(name)


def test_a_spectrum_has_the_same_answer_alone_and_among_others():
    rows = lossy_rows(12)
    for number, row in enumerate(rows):
        np.savetxt(f"s{number}.txt", row)
    keys = {"stages": "rmclean, unet, cnn", "write_cubes": True, "phi_step": 2}
    together = run(spectra="s*.txt", **keys)
    assert len(bands_of("s*.txt")) <= 4
    for number in (3, 7):
        alone, row = run(spectra=f"s{number}.txt", **keys, out_dir="alone"), together["spectra"][number]
        (own,) = alone["spectra"]
        for name in ("unet_rm", "unet_pol_int", "unet_pol_angle", "unet_frac_pol", "stokes_i_model", "stokes_i_index"):
            assert row[name] == pytest.approx(own[name], abs=0.05 * float(own[f"{name}_err"])), name
            assert row[f"{name}_err"] == pytest.approx(own[f"{name}_err"], rel=0.02), name
        for name in ("lambda0_sq", "resolution", "n_channels", "flags", "phiPeakPIfit_rm2", "ampPeakPIfitEff"):
            assert row[name] == pytest.approx(own[name], rel=1e-3), name
        faraday = together["spectra_faraday"][together["spectra_faraday"]["x"] == number]
        for name in ("FDF_real_dirty", "RMSF_im", "unet_fdf_im"):
            expected = alone["spectra_faraday"][name]
            np.testing.assert_allclose(faraday[name], expected, atol=0.02 * np.abs(expected).max(), err_msg=name)


@pytest.mark.parametrize("name", ["table.fits", "table.xml"])
def test_polspectra_tables_give_what_text_files_give(name):
    rows = lossy_rows(5)
    rows[2][:, 2] = np.nan
    for number, row in enumerate(rows):
        np.savetxt(f"s{number}.txt", row)
    write_polspectra(name, rows)
    text, table = run(spectra="s*.txt", out_dir="text")["spectra"], run(spectra=name, catalogue=True)
    assert table["spectra"]["name"].tolist() == ["7", "8", "9", "10", "11"]
    assert table["spectra"]["flags"][2] == text["flags"][2] == Flag.NO_DATA
    np.testing.assert_allclose(table["spectra"]["unet_rm"], [-100, -80, np.nan, -40, -20], atol=1.5)
    np.testing.assert_allclose(table["spectra"]["unet_pol_int"], text["unet_pol_int"], rtol=1e-5)
    np.testing.assert_allclose(table["spectra"]["ra"], np.linspace(10, 20, 5))
    assert tools(["plot", "out", "10", "--output", "one.png"]) == 0


def test_table_units_and_identifiers_are_read_and_other_files_refused():
    row = columns()
    given = {"freq": row[:, 0] / 1e6, "stokesQ": 1e3 * row[:, 2], "stokesU": 1e3 * row[:, 3]}
    given |= dict.fromkeys(("stokesQ_error", "stokesU_error"), 1e3 * row[:, 5])
    table = Table({name: [values] for name, values in given.items()}, units=["MHz", *["mJy/beam"] * 4])
    table["cat_id"] = "J1234-56"
    table.write("table.fits")
    table[["freq", "stokesQ"]].write("other.fits")
    assert "no column stokesu" in refusal(spectra="other.fits")
    np.savetxt("blank.txt", row * [1, 1, np.nan, 1, 1, 1, 1])
    assert "no spectrum with 4 valid channels" in refusal(spectra="blank.txt")
    (found,) = run(spectra="table.fits")["spectra"]
    assert (found["name"], found["unet_pol_int"]) == ("J1234-56", pytest.approx(0.05, rel=0.02))


def test_a_table_read_and_written_in_parts_gives_the_same(monkeypatch):
    rows = lossy_rows(7)
    quality = [np.arange(len(row)) < 2 for row in rows]
    more = {"telescope": "MeerKAT", "epoch": 59000.5, "integration_time": 3600, "interval": 0.5, "dataref": "2020X"}
    write_polspectra("table.fits", rows, quality=[own.astype(int) for own in quality], cat_id=list("abcabca"), **more)
    whole = run(spectra="table.fits", catalogue=True, out_dir="whole")
    monkeypatch.setattr("rmdl_task.inputs.table_file._PART_BYTES", 3000)
    monkeypatch.setattr("rmdl_task.outputs.table_sink._ROWS_AT_ONCE", 3)
    parts = run(spectra="table.fits", catalogue=True)
    for name in ("spectra", "unet_components", "catalogue", "catalogue_components"):
        assert parts[name].tobytes() == whole[name].tobytes(), name
    found = parts["catalogue"]
    assert found["cat_id"].tolist() == ["a", "b", "c", "a_2", "b_2", "c_2", "a_3"]
    assert found["Nchan"].tolist() == [len(row) - 2 for row in rows]
    assert [found[name][6] for name in ("telescope", "epoch", "int_time", "obs_interval", "dataref")] == [
        *more.values()
    ]


def test_channels_that_only_overlap_do_not_share_a_band():
    np.savetxt("all.txt", columns())
    np.savetxt("every_other.txt", columns()[::2])
    np.savetxt("shifted.txt", np.c_[BAND.freq_hz + 5e6, columns()[:, 1:]])
    assert sorted(band.width_hz[0] for band in bands_of("*.txt")) == pytest.approx([25e6, 25e6, 50e6])


def test_an_interrupted_run_on_spectra_resumes(monkeypatch, caplog):
    write_polspectra("table.fits", [columns(10.0 * number) for number in range(6)])
    monkeypatch.setattr(plan, "tile_size", lambda *_: 2)
    allowed, add = iter(range(2)), TableSink.add
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TableSink, "add", lambda *values: 1 / 0 if next(allowed, None) is None else add(*values))
        run(spectra="table.fits")
    np.testing.assert_allclose(run(spectra="table.fits", workers=2)["spectra"]["unet_rm"], 10 * np.arange(6), atol=1)
    assert "Resuming: 2 of 3" in caplog.text


def test_arrays_give_what_the_same_cubes_give():
    products = run(**busy_field(16), stages="rmclean, unet, cnn", galactic_rm=3)
    q, u, i = (fits.getdata(f"{stokes}.fits")[0] for stokes in "QUI")
    keys = {"phi_max": 256, "phi_step": 4, "galactic_rm": 3, "workers": 2}
    found = rmdl_task.analyse(MGCLS.freq_hz, q, u, SIGMA, i, width_hz=MGCLS.width_hz, **keys)
    for name in ("unet_rm_residual", "rmclean_rm_residual", "cnn_p_complex"):
        # For cubes the noise of Stokes I is measured, which moves an RM by a small part of its error.
        np.testing.assert_allclose(found[name], products[name], atol=0.04, err_msg=name)


def test_arrays_in_memory():
    cube = np.moveaxis(np.array([[columns(40), columns(-70), columns(flux=0)]] * 2), 2, 0)[::-1]
    found = rmdl_task.analyse(
        BAND.freq_hz[::-1], cube[..., 2], cube[..., 3], 1e-3, i=cube[..., 1], galactic_rm=10, write_cubes=True
    )
    np.testing.assert_allclose(found["unet_rm_residual"], [[30, -80, np.nan]] * 2, atol=0.5)
    assert found["FDF_tot_dirty"].shape == (len(found["phi"]), 2, 3)
    assert rmdl_task.analyse(*columns()[:, [0, 2, 3, 5]].T, stages="unet")["unet_rm"] == pytest.approx(40, abs=0.5)
    with pytest.raises(rmdl_task.InputError, match="first axis"):
        rmdl_task.analyse(BAND.freq_hz, cube[..., 2].T, cube[..., 3].T, 1e-3)
