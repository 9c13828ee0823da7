"""Headers, the catalogue, regions, figures, the report and the tools that revisit a run."""

from pathlib import Path

import numpy as np
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from fields import ANGLE_DEG, BAND, FLUX, RM, X, Y, busy_field, point_source, run, set_cards, write
from matplotlib.patches import Ellipse
from regions import Regions
from rmtable import RMTable
from scipy import ndimage
from signals import component

from rmdl_task.cli import tools
from rmdl_task.faraday.telescopes import MGCLS
from rmdl_task.imaging.islands import island_peaks
from rmdl_task.outputs import maps as staged_maps
from rmdl_task.outputs.figures import sky_maps
from rmdl_task.outputs.figures.atlas import Atlas
from rmdl_task.outputs.figures.saving import Gallery
from rmdl_task.outputs.figures.spectrum import component_model
from rmdl_task.outputs.products import PRODUCTS
from rmdl_task.tools.demo import compare_with_truth, make_cluster

HOSTILE = "<script>alert(1)</script> $\\x$"


def test_every_product_has_a_sound_header():
    products = run(
        **write(),
        stages="rmclean, unet, cnn, qufit, pool",
        qufit_models="thin",
        galactic_rm=5,
        redshift=0.1,
        write_cubes=True,
        prefix="a3376_",
        out_dir="caf\u00e9",
    )
    for name, product in PRODUCTS.items():
        with fits.open(products["files"][name]) as file:
            file.verify("exception")
            header = file[0].header
        units.Unit(header["BUNIT"], format="fits")
        assert (header["NAXIS"], header["BITPIX"]) == (3 if product.axis else 2, 32 if name.endswith("flags") else -32)
        assert WCS(header).has_celestial
        assert "phi_max = 300" in header["HISTORY"]
        assert header["LAMSQ0"] == pytest.approx(BAND.lambda0_sq_m2, rel=0.02)
    depths = (
        WCS(products.header("unet_restored_tot"))
        .sub([3])
        .pixel_to_world_values(np.arange(len(products["unet_restored_tot"])))
    )
    for name in ("unet_restored_tot", "FDF_clean_tot"):
        assert depths[products[name][:, Y, X].argmax()] == pytest.approx(RM, abs=1.5)
        assert products[name][:, Y, X].max() == pytest.approx(FLUX, rel=0.08)
    for part in ("real", "im"):
        assert products[f"unet_fdf_{part}"][:, Y, X].sum() == pytest.approx(
            products[f"FDF_CC_{part}"][:, Y, X].sum(), abs=0.1 * FLUX
        )


def test_the_component_table_is_a_whole_model():
    products = run(**busy_field(16))
    data, table = fits.getdata("Q.fits")[0] + 1j * fits.getdata("U.fits")[0], products["unet_components"]
    assert len(table) == np.nansum(products["unet_n_components"])
    misfit = [
        data[:, y, x] - component_model(table[(table["y"] == y) & (table["x"] == x)], MGCLS, MGCLS.lambda0_sq_m2)
        for y, x in set(zip(table["y"], table["x"], strict=True))
    ]
    assert np.std(np.real(misfit)) == pytest.approx(0.9e-3, rel=0.08)


def test_catalogue_round_trips_through_rmtable():
    keys = write()
    products = run(**keys, stages="unet, cnn", galactic_rm=7, catalogue=True)
    table = RMTable.read(products["files"]["catalogue"])
    row, where = table[0], WCS(products.header("snr")).pixel_to_world(X, Y)
    assert SkyCoord(row["l"], row["b"], unit="deg", frame="galactic").separation(where).arcsec < 0.1
    assert (row["rm"], row["rm_residual"], row["derot_polangle"]) == pytest.approx((RM, RM - 7, ANGLE_DEG), abs=2)
    assert (row["complex_flag"], row["Ncomp"], row["Nchan"], table["rm"].unit) == ("N", 1, 24, units.rad / units.m**2)
    assert set(table.standard_columns) <= set(table.colnames)
    table.write("again.fits")
    np.testing.assert_array_equal(RMTable.read("again.fits")["rm"], table["rm"])

    Path("mine.csv").write_text(f"name,ra,dec\nfar,270,40\nnear,{where.icrs.ra.deg},{where.icrs.dec.deg}\n")
    products = run(**keys, stages="rmclean", catalogue=True, positions="mine.csv")
    listed = products["catalogue"]
    assert products["catalogue_components"]["cat_id"].tolist() == ["near"]
    assert listed["cat_id"].tolist() == ["far", "near"]
    assert listed["rm"].tolist() == pytest.approx([np.nan, RM], abs=1, nan_ok=True)


def conforming(products, name, capsys):
    table = RMTable.read(products["files"][name])
    table.verify_limits()
    table.verify_standard_strings()
    assert capsys.readouterr().out.count("\n") == 2  # a line from each, that all is well
    return table


@pytest.mark.parametrize(
    "cards",
    [{"CTYPE1": "GLON-SIN", "CTYPE2": "GLAT-SIN"}, {"RADESYS": "FK4", "EQUINOX": 1950.0, "CRVAL2": 88.0}],
    ids=str,
)
def test_catalogues_follow_the_standard(cards, capsys):
    polarisation, total = point_source()
    polarisation[:, Y, X] += 0.5 * FLUX * component(BAND, RM + 150, 0.2)[:, 0]
    polarisation[:6, :, : X - 1] = np.nan
    keys = write(polarisation, total)
    set_cards("QUI", **cards, BPA=170.0)
    where = WCS(fits.getheader("Q.fits")).celestial.pixel_to_world([X, X - 2, 3, X, 99], [Y, Y, 25, Y, 5])
    Table(
        {"name": ["double", "flagged", "empty", "again", "off"], "ra": where.icrs.ra.deg, "dec": where.icrs.dec.deg}
    ).write("p.csv")
    products = run(**keys, catalogue=True, positions="p.csv", galactic_rm="7 +- 2", region=[1, 2, 35, 29])
    sources, components = (conforming(products, name, capsys) for name in ("catalogue", "catalogue_components"))

    assert (sources["Ncomp"].tolist(), "".join(sources["complex_flag"])) == ([2, 1, 1, 2, 1], "YNUYU")
    assert sources["Nchan"].tolist() == [24, 18, 18, 24, 0]
    assert sources["minfreq"][:2].tolist() == pytest.approx(BAND.freq_hz[[0, 6]])
    assert sources["rmsf_fwhm"][1] > 1.5 * sources["rmsf_fwhm"][0]
    assert (sources["aperture"][0], sources["reffreq_beam"][0]) == (0, 0)

    def on_sky(angle_deg):
        end = where[0].directional_offset_by(angle_deg * units.deg, 1 * units.arcsec)
        return where[0].icrs.position_angle(end.icrs).deg % 180

    assert abs(on_sky(ANGLE_DEG) - ANGLE_DEG) > 5
    assert sources["beam_pa"][0] == pytest.approx(on_sky(170), abs=0.01)
    assert sources["derot_polangle"][0] == pytest.approx(on_sky(products["unet_pol_angle"][Y - 2, X - 1]), abs=0.01)
    assert components["cat_id"].tolist() == ["double", "double", "flagged", "again", "again"]
    for name in ("rm", "rm_err", "derot_polangle", "polint", "fracpol", "fracpol_err", "rm_residual_err", "rm_width"):
        assert components[name][[0, 2]].tolist() == pytest.approx(sources[name][:2].tolist(), rel=1e-4), name
    second = components[1]
    assert (second["rank"], second["rm_residual"], 100 * second["fracpol"]) == pytest.approx(
        (2, RM + 143, 12.5), abs=1.5
    )


def test_catalogues_without_a_source(capsys):
    products = run(**write(), catalogue=True, threshold=1e4)
    assert not any(len(conforming(products, name, capsys)) for name in ("catalogue", "catalogue_components"))
    assert not Regions.read(products["files"]["b_vectors.crtf"], format="crtf")


def test_islands_are_joined_across_strips():
    snr = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((60, 50)), 1.5).astype(np.float32)
    labels, count = ndimage.label(snr >= 0.1, np.ones((3, 3)))
    expected = sorted(ndimage.maximum_position(snr, labels, range(1, count + 1)), key=lambda peak: -snr[peak])
    assert list(zip(*island_peaks(np.split(snr, 20), 0.1), strict=True)) == expected
    assert not len(island_peaks(np.split(snr, 20), 9)[0])


def test_vectors_and_the_beam_are_right_on_a_turned_image(monkeypatch):
    keys, figures = write(), {}
    set_cards("QUI", CROTA2=40.0, BMIN=0.002, BPA=10.0)
    products = run(**keys)
    wcs = WCS(products.header("snr"))

    def assert_along(start, end, expected_deg):
        assert (start.position_angle(end).deg - expected_deg + 90) % 180 == pytest.approx(90, abs=5)

    for name, kind in (("b_vectors.reg", "ds9"), ("b_vectors.crtf", "crtf")):
        line = min(
            Regions.read(products["files"][name], format=kind),
            key=lambda line: line.start.separation(wcs.pixel_to_world(X, Y)),
        )
        assert_along(line.start, line.end, ANGLE_DEG + 90)
    monkeypatch.setattr(Gallery, "save", lambda _, name, figure, caption: figures.update({name: figure}))
    sky_maps.draw_maps(Gallery(Path()), Atlas(staged_maps.Maps(Path("out"), "")))
    axes = figures["b_vectors"].axes[0]
    ends = min(axes.collections[-1].get_segments(), key=lambda ends: np.hypot(*(ends.mean(0) - (X, Y))))
    assert_along(*wcs.pixel_to_world(*ends.T), ANGLE_DEG + 90)
    (beam,) = axes.artists[-1].findobj(Ellipse)
    major = np.radians(beam.angle + (90 if beam.height > beam.width else 0))
    assert_along(*wcs.pixel_to_world([X, X + np.cos(major)], [Y, Y + np.sin(major)]), 10)


def test_report_keeps_user_text_as_text_and_a_position_can_be_drawn_later():
    keys = write()
    set_cards("Q", OBJECT=HOSTILE)
    Path("Q.fits").rename("<b>Q.fits")
    products = run(**{**keys, "stokes_q": "<b>Q.fits"}, stages="cnn", plots=True, plot_positions=[f"{X} {Y}"])
    page = products["files"]["report.html"].read_text()
    assert "&lt;script&gt;" in page
    assert not any(text in page for text in ("<script", "<b>", "http"))
    assert page.count("data:image/png") == 4
    assert tools(["plot", "out", "90.396d -40.004d", "--output", "one.pdf"]) == 0
    assert Path("one.pdf").read_bytes().startswith(b"%PDF")
    assert tools(["plot", "out", "99 0"]) == tools(["plot", "nowhere", "1 1"]) == 2
    set_cards("U", OBJECT="changed")
    assert tools(["plot", "out", "1 1"]) == 2


def test_demo_and_injection_recover_the_truth():
    assert tools(["demo", "demo"]) == 0
    files = {path.stem: path for path in Path("demo/products").iterdir() if path.suffix == ".fits"}
    found = compare_with_truth(make_cluster(np.random.default_rng(0)), files)
    assert 60 < found["Relics: % of RMs within their 1 sigma (ideal 68)"] < 76
    assert found["Relics: median error of the field direction, deg"] < 3
    assert found["Galaxy: % with both Faraday peaks found"] > 98
    assert found["Empty sky: % detected (expected 0.01)"] < 0.05
    # That one is drawn only if noise happens to pass for a spike or for leakage.
    assert len({path.stem for path in Path("demo/products").glob("fig_*.png")} - {"fig_measurement"}) == 15
    assert found["Faint relic: the same, pooled"] > 75 > 10 > found["Faint relic (S/N 2 to 4): % with a right RM alone"]
    assert Table.read(files["apertures"])["frac_pol"][0] == pytest.approx(0.4, abs=0.01)
    assert "<td>West relic, faint</td>" in Path("demo/products/report.html").read_text()
    assert tools(["demo", "."]) == 2

    assert tools(["inject", "demo/products", "--count", "1000"]) == 0
    table = Table.read("rmdl_injection/injection.fits", mask_invalid=False)
    thin = table[(table["true_class"] == 1) & (table["true_snr"] > 9)]
    assert np.median(thin["snr"] / thin["true_snr"]) == pytest.approx(1, abs=0.02)
    assert np.mean(np.abs(thin["unet_rm"] - thin["true_rm"]) < thin["unet_rm_err"]) == pytest.approx(0.68, abs=0.07)
    assert "Confusion matrix" in Path("rmdl_injection/injection.md").read_text()
