from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table
from fields import BAND, refusal, run
from signals import component, noise

import rmdl_task
from rmdl_task.inputs.positions import read_positions
from rmdl_task.inputs.spectrum import read_spectrum


def columns(rm=40.0, second=0.0, flux=0.05):
    data = flux * (component(BAND, rm, 0.5) + second * component(BAND, rm + 80))[:, 0] + 1e-3 * noise(
        np.random.default_rng(0), len(BAND)
    )
    return np.c_[BAND.freq_hz, np.full(len(BAND), 0.5), data.real, data.imag, np.full((len(BAND), 3), 1e-3)]


def lines(separator=" ", table=None):
    return [separator.join(map(repr, row)) for row in (columns() if table is None else table).tolist()]


FORMS = {
    "windows": "\ufeff" + "\r\n".join(lines()),
    "commas_and_header": "\n".join(["Freq (Hz),I,Q,U,dI,dQ,dU", *lines(", ")]),
    "semicolons_and_title": "\n".join(["My source", "", *(line + ";" for line in lines(";")), ";;;;;;;"]),
    "tabs_and_comments": "\n".join(["# nu I Q U dI dQ dU", *(line + " # ok" for line in lines("\t"))]),
    "quoted": "\n".join(f'"{line}"' for line in lines('","')),
    "descending": "\n".join(lines()[::-1]),
    "columns_reordered": "\n".join(["freq I I_err Q Q_err U U_err", *lines(table=columns()[:, [0, 1, 4, 2, 5, 3, 6]])]),
    "more_columns_and_units": "\n".join(
        [
            ",note,U,dU,Q,dQ,I,dI,freq",
            ",,Jy,Jy,Jy,Jy,Jy,Jy,Hz",
            *(f"7,fine,{line}" for line in lines(",", columns()[:, [3, 6, 2, 5, 1, 4, 0]])),
        ]
    ),
    "flagged_rows": "\n".join([*lines(), "1.5125e9 1 nan 1 1 1 1", "1.5375e9 1 1 1 1 0 0", "1.5625e9,1,,,1,1,1"]),
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_saved_forms_read_like_a_clean_file(text):
    Path("s.txt").write_bytes(text.encode())
    spectrum = read_spectrum(Path("s.txt"))
    np.testing.assert_array_equal(
        np.c_[spectrum.band.freq_hz, spectrum.i, spectrum.q, spectrum.u, spectrum.sigma], columns()[:, :5]
    )
    np.testing.assert_allclose(spectrum.band.width_hz, BAND.width_hz)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n".join(lines(";")).replace(".", ","), "decimal point"),
        ("\n".join(lines()).replace(".", ","), "decimal point"),
        ("\n".join(lines(table=columns() / 1e6)), "in Hz"),
        ("\n".join(lines(table=columns()[:, :6])), "6 columns"),
        ("\n".join([*lines(), "1 2 3"]), "line 25 has 3 columns"),
        ("\n".join(lines() + lines()[:1]), "twice"),
        ("\n".join(["9O0e6 1 1 1 1 1 1", *lines()]), "line 1"),
        ("\n".join(["freq I Q U V dQ dU", *lines()]), "are needed"),
        ("# nothing", "no rows"),
    ],
    ids=range(9),
)
def test_ambiguous_files_are_refused(text, words):
    Path("s.txt").write_text(text)
    assert words in refusal(spectra="s.txt")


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


@pytest.mark.parametrize(
    "text",
    [
        "name,ra,dec\n007,150,-30.5",
        "\ufeffTargets\r\nID;RAJ2000;DEJ2000\r\n007;10:00:00;-30:30:00\r\n",
        "# name ra dec\n007 10h00m00s -30d30m00s",
        "ra\tdec\tname\tnote\ndeg\tdeg\t\t\n---\t---\t---\t---\n150\t-30.5\t007\ta, b; c",
        None,
    ],
)
def test_tables_of_positions(text):
    if text:
        Path("p.csv").write_bytes(text.encode())
    else:
        Table({"name": ["007"], "RA": [np.radians(150)], "Dec": [-30.5]}, units={"RA": "rad", "Dec": "deg"}).write(
            "p.fits"
        )
    names, where = read_positions("p.csv" if text else "p.fits")
    assert names == ["007"]
    assert (where.ra.deg[0], where.dec.deg[0]) == pytest.approx((150, -30.5))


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
