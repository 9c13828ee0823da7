"""The RM grid: spectra extracted at listed positions, on skies whose truth is known."""

from pathlib import Path

import numpy as np
import polspectra
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from fields import QUIET, refusal, run, set_cards
from rmtable import RMTable
from scipy import ndimage, stats
from signals import C, angle_offset, component, noise

import rmdl_task
from rmdl_task.analysis.limits import amplitude_limit
from rmdl_task.cli import tools
from rmdl_task.driver.files import open_source
from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.telescopes import even_band
from rmdl_task.inputs.cubes.disk_array import DiskArray
from rmdl_task.inputs.cubes.sky import SkyGrid
from rmdl_task.inputs.positions import read_positions
from rmdl_task.parset.reader import read_settings
from rmdl_task.tools.mock_cubes import PIXEL_DEG, mock_header, write_mock_cubes
from rmdl_task.tools.mock_survey import SurveySources, write_survey

BAND, BEAM, SIGMA = even_band(800e6, 1088e6, 24), 3.5, 1e-4
BAND_NOISE = SIGMA / len(BAND) ** 0.5


def image(size, x, y, beam=BEAM):
    rows, columns = np.indices((size, size))
    return 16.0 ** -(((columns - x) ** 2 + (rows - y) ** 2) / beam**2)


def beam_noise(rng, size):
    smooth = ndimage.gaussian_filter(noise(rng, len(BAND), size, size), (0, BEAM / 3.33, BEAM / 3.33), mode="wrap")
    return SIGMA * smooth / smooth.real.std()


def lattice(rng, side, spacing=20):
    x, y = spacing * (0.5 + np.indices((side, side)).reshape(2, -1)) + rng.uniform(-1, 1, (2, side * side))
    return side * spacing, x, y


def write(polarisation, total, x, y, **cards):
    keys = write_mock_cubes(Path(), BAND, polarisation, total, BEAM)
    set_cards("QU" if total is None else "QUI", **cards)
    where = WCS(fits.getheader("Q.fits")).celestial.pixel_to_world(x, y).icrs
    names = [f"source {number}" for number in range(len(x))]
    Table({"name": names, "ra": where.ra.deg, "dec": where.dec.deg}).write("list.csv", overwrite=True)
    return keys | {"sources": "list.csv"}


def extracted(**keys):
    """(source, 5, channel): Q, U, their error, I and its error; and the source."""
    source = open_source(read_settings(None, {"workers": 1, **keys}), Path("scratch"))[0]
    return np.array([spectrum.values for spectrum in source.spectra.each(slice(None))]), source


def table(products, name="spectra"):
    return Table.read(products["files"][name], mask_invalid=False)


@pytest.mark.parametrize(
    ("unit", "to_jansky"), [("mJy/beam", 1e-3), ("MJy/sr", 1e6 * 1.1331 * np.radians(PIXEL_DEG) ** 2 * 9 * 4)]
)
def test_the_flux_is_right_between_pixels_for_a_long_beam_on_a_turned_galactic_grid(unit, to_jansky):
    rng, size, x, y, turn = np.random.default_rng(0), 110, np.array([54.37]), np.array([50.52]), np.radians(40)
    cards = {"CTYPE1": "GLON-SIN", "CTYPE2": "GLAT-SIN", "CRVAL1": 30.0, "CRVAL2": 1.0, "CROTA2": 40.0, "BUNIT": unit}
    cards |= {"BMAJ": 9 * PIXEL_DEG, "BMIN": 4 * PIXEL_DEG, "BPA": 25.0}
    wcs = WCS(fits.Header(dict(mock_header(BAND, "Q", (size, size))) | cards)).celestial
    centre, pixels = wcs.pixel_to_world(x[0], y[0]), wcs.pixel_to_world(*np.indices((size, size))[::-1])
    apart, turn = centre.separation(pixels).deg / PIXEL_DEG, centre.position_angle(pixels).rad - np.radians(25)
    beam = 16.0 ** -((apart * np.cos(turn) / 9) ** 2 + (apart * np.sin(turn) / 4) ** 2)
    slope = 0.3 + 0.01 * np.arange(size)
    polarisation = component(BAND, 30, 0.2)[..., None] * beam + 1j * slope + 1e-4 * noise(rng, len(BAND), size, size)
    values, source = extracted(**write(polarisation, 0 * polarisation.real + 5 * beam + slope, x, y, **cards))
    north = centre.icrs.position_angle(centre.directional_offset_by(0 * centre.l, 1e-5 * centre.l).icrs).rad
    expected = to_jansky * component(BAND, 30, 0.2 + north)[:, 0]
    np.testing.assert_allclose(values[0, 0] + 1j * values[0, 1], expected, rtol=2e-3)
    np.testing.assert_allclose(values[0, 3], 5 * to_jansky, rtol=2e-3)
    assert angle_offset(source.details["beam_pa"][0], 25 + np.degrees(north)) == pytest.approx(0, abs=0.01)


def test_a_resolved_source_keeps_its_flat_spectrum_under_a_beam_that_shrinks():
    rng, beams = np.random.default_rng(0), (6 * BAND.freq_hz[0] / BAND.freq_hz)[:, None, None]
    seen = np.hypot(beams, 4)
    sky = beams**2 / seen**2 * image(150, 40.4, 40.7, seen) + image(150, 110.2, 100.5, beams)
    cards = {f"{key}{n}": beam * PIXEL_DEG for n, beam in enumerate(beams.ravel()) for key in ("BMAJ", "BMIN")}
    keys = write(sky + 1e-5 * noise(rng, *sky.shape), None, [40.4, 110.2], [40.7, 100.5], **cards)
    (resolved, point), _ = extracted(**keys)
    np.testing.assert_allclose(point[0], 1, rtol=1e-3)
    assert np.ptp(resolved[0]) < 0.015 * resolved[0].mean()


@pytest.mark.parametrize("kind", ["beam", "white", "blanks"])
def test_errors_are_those_of_the_noise_and_the_background_together(kind):
    rng = np.random.default_rng(1)
    size, x, y = lattice(rng, 8)
    level = np.where(np.arange(len(BAND)) == 7, 5, 1)[:, None, None]
    empty = level * (SIGMA * noise(rng, len(BAND), size, size) if kind == "white" else beam_noise(rng, size))
    empty[rng.random(empty.shape) < 0.03 * (kind == "blanks")] = np.nan
    values, _ = extracted(**write(empty + 30 * SIGMA * np.linspace(-1, 2, size), None, x, y))
    scores = values[:, :2] / values[:, 2:3]
    assert scores.std() == pytest.approx(1, abs=0.06) and abs(scores.mean()) < 0.06
    assert np.median(values[:, 2, 7] / values[:, 2, 8]) == pytest.approx(5, rel=0.1)


def test_neighbours_stay_out_of_the_ring_whether_listed_or_not():
    rng, spectrum = np.random.default_rng(2), 300 * SIGMA * component(BAND, 40)[..., None]
    empty, empty_i, others = beam_noise(rng, 60), beam_noise(rng, 60).real, image(60, 41, 33) + image(60, 22, 19)
    alone, _ = extracted(**write(empty, empty_i, [30.0], [30.0]))
    for total, listed in ((empty_i + 0.3 * others, 3), (empty_i + 0.3 * others, 1), (None, 1)):
        found, _ = extracted(**write(empty + spectrum * others, total, [30, 41, 22][:listed], [30, 33, 19][:listed]))
        assert np.abs(found[0, :2] - alone[0, :2]).max() < 0.7 * SIGMA
        assert np.median(found[0, 2] / alone[0, 2]) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize(("scale_pixels", "snr"), [(25, 100), (2.5, 15)], ids=["curved", "rough"])
def test_a_foreground_that_no_plane_follows_gives_no_false_rms(scale_pixels, snr):
    rng = np.random.default_rng(3)
    size, x, y = lattice(rng, 7)
    pattern = ndimage.gaussian_filter(noise(rng, size, size), scale_pixels, mode="wrap")
    diffuse = snr * BAND_NOISE * component(BAND, 15)[..., None] * pattern / pattern.real.std()
    rows = table(run(**write(diffuse + beam_noise(rng, size), None, x, y)))
    assert np.isfinite(rows["unet_rm"]).sum() <= 1
    assert np.median(rows["noise"]) < (2.5 if scale_pixels > 10 else 25) * BAND_NOISE


def test_an_extended_source_is_flagged_and_has_its_total_flux_and_its_fraction():
    rng, x, y = np.random.default_rng(8), [30.2, 90.4, 90.1], [30.3, 30.5, 90.2]
    sky = 0.01 * sum(map(image, [120] * 3, x, y, BEAM * np.hypot(1, [1, 2.5, 4])))
    total = 10 * sky + beam_noise(rng, 120).real
    values, source = extracted(**write(sky + beam_noise(rng, 120), total, x, y))
    assert list(source.details["extraction_flags"]) == [Flag.BLENDED] * 3
    np.testing.assert_allclose(values[:, 3].mean(1), 0.1 * (1 + np.array([1, 2.5, 4]) ** 2), rtol=0.015)
    np.testing.assert_allclose(values[:, 0].sum(1) / values[:, 3].sum(1), 0.1, rtol=0.01)


def test_stated_noise_is_a_floor_and_serves_alone_where_there_is_no_ring():
    source = component(BAND, 30)[..., None] * image(9, 4.2, 4.1)
    keys = write(source, None, [4.2], [4.1])
    assert "background = none" in refusal(**keys)
    np.savetxt("noise.txt", [0, *[0.01] * (len(BAND) - 1)])
    (values,), _ = extracted(**keys, background="none", noise_file="noise.txt")
    np.testing.assert_allclose(values[0] + 1j * values[1], component(BAND, 30)[1:, 0], atol=1e-4)
    np.testing.assert_allclose(values[2], 0.01, rtol=1e-5)


def test_the_whole_job():
    rng, size = np.random.default_rng(4), 120
    names = ["bright", "off", "blank", "edge", "pair", "twin", "faint", "far side"]
    x, y = np.array([[30.3, -40, 90, 0.8, 30, 31, 70.5, 0], [30.6, 50, 90, 70, 90, 90.5, 40.2, 0]])
    total = (BAND.freq_hz / BAND.reference_hz)[:, None, None] ** -0.7 * 0.1 * sum(map(image, [size] * 7, x, y))
    polarised = total * (np.arange(size) < 55) * 0.05 * component(BAND, 47, 1.0)[..., None]
    diffuse = 20 * BAND_NOISE * component(BAND, -10)[..., None]
    seen = (polarised + diffuse) * np.exp(6j * (C / BAND.freq_hz) ** 2)[:, None, None] + 0.01j * total
    seen += beam_noise(rng, size)
    seen[:, 80:100, 80:100] = seen[3] = np.nan
    keys = write(seen, total + beam_noise(rng, size).real, x, y)
    listed = Table.read("list.csv")
    listed["name"], listed["ra"][-1], listed["dec"][-1] = names, 270, 40
    listed.write("list.csv", overwrite=True)
    common = {"galactic_rm": "7 +- 2", "catalogue": True, "stages": "rmclean, unet, cnn"}
    products = run(**keys, **common, leakage_u=0.01, ionosphere=3, plots=True, plot_positions="faint", workers=2)

    rows = table(products)
    assert list(rows["name"]) == names
    edge, blended, none = Flag.EDGE, Flag.BLENDED, Flag.NO_DATA
    assert list(rows["flags"] & (edge | blended | none)) == [
        0,
        edge | none,
        none,
        edge,
        blended,
        blended,
        0,
        edge | none,
    ]
    for row in rows[[0, 3]]:
        assert row["unet_rm_residual"] == pytest.approx(40, abs=4 * float(row["unet_rm_err"]))
        assert row["phiPeakPIfit_rm2"] == pytest.approx(47, abs=1)
        assert (row["unet_frac_pol"], row["stokes_i_model"]) == pytest.approx((0.05, 0.1), rel=0.025)
    faint = rows[6]
    assert np.isnan(faint["unet_rm"]) and np.isfinite(rows["pol_int_limit"]).sum() == 1
    assert (faint["stokes_i_model"], faint["stokes_i_index"]) == pytest.approx((0.1, -0.7), rel=0.02)
    assert 3 < faint["pol_int_limit"] / BAND_NOISE < 7
    assert faint["frac_pol_limit"] == pytest.approx(faint["pol_int_limit"] / 0.1, rel=0.02)
    for name in ("grid", "rm_snr", "frac_pol_radius", "source_1", "spectrum_1"):
        assert f"fig_{name}.png" in products["files"]["report.html"].read_text()

    catalogue = RMTable.read(products["files"]["catalogue"])
    catalogue.verify_limits()
    assert list(catalogue["cat_id"]) == names and catalogue["polint_limit"][6] == faint["pol_int_limit"]
    assert (catalogue["beam_maj"][0], catalogue["Nchan"][0]) == pytest.approx((BEAM * PIXEL_DEG, 23))
    spectra = polspectra.from_FITS(products["files"]["polspectra"])
    assert list(spectra["cat_id"]) == names and np.isnan(spectra["stokesQ"][0][3])
    spectra.write_VOTable("again.xml")

    for file in (products["files"]["polspectra"], "again.xml"):
        again = run(spectra=file, **common, out_dir="again")
        for name in ("spectra", "catalogue"):
            first, second = table(products, name), table(again, name)
            assert first.colnames == second.colnames
            for column in first.colnames:
                np.testing.assert_array_equal(first[column], second[column], column)
    for key in ("ionosphere", "leakage_q"):
        with pytest.raises(rmdl_task.InputError, match="already corrected"):
            run(spectra=products["files"]["polspectra"], **{key: 0.01}, out_dir="twice")
    assert [len(freq) for freq in spectra["freq"]] == [24, 0, 0, 24, 24, 24, 24, 0]
    assert tools(["plot", "out", "bright"]) == 0


def test_a_listed_source_is_plotted_by_name_position_or_pixel(monkeypatch):
    keys = write(beam_noise(np.random.default_rng(6), 60), None, [15, 30, 45], [30, 30, 30], TELESCOP="ASKAP")
    listed, chosen = Table.read("list.csv"), []
    listed["name"] = ["\u03b1, #1", "twin", "twin"]
    listed.write("list.csv", overwrite=True)
    products = run(**keys, catalogue=True, plot_positions=["\u03b1, #1"])
    assert list(products["catalogue"]["cat_id"]) == ["\\u03b1, #1", "twin", "twin_2"]
    assert list(products["catalogue"]["telescope"]) == ["ASKAP"] * 3
    assert read_settings(products["files"]["rmdl_resolved.in"]).plot_positions == ("\u03b1, #1",)
    monkeypatch.setattr("rmdl_task.tools.plot.spectrum_view", lambda one: chosen.append(one.batch.row[0]))
    for typed in ("\u03b1, #1", "twin_2", f"{listed['ra'][1]}d {listed['dec'][1]}d", "45 31", "5 5"):
        tools(["plot", "out", typed])
    assert chosen == [0, 2, 1, 2]


def test_the_example_parset_runs_on_the_demos_files():
    rng = np.random.default_rng(0)
    write_survey(Path(), truth := SurveySources.draw(rng, 24, 160), 160, rng)
    files = rmdl_task.run(Path(__file__).parent.parent / "parsets" / "possum.in", **QUIET, stages="unet")
    rows = Table.read(files["spectra"], mask_invalid=False)
    alone = rows["flags"] == 0
    assert np.isnan(rows["unet_rm"][alone & (truth.polarised_jy == 0)]).all()
    scores = ((rows["unet_rm"] - truth.rm_radm2) / rows["unet_rm_err"])[alone & (truth.polarised_jy > 2e-4)]
    assert len(scores) > 5 and np.abs(scores).max() < 3.5


def test_upper_limits_hold_in_95_percent():
    snr = np.array([2.0, 3.3, 5.0])
    np.testing.assert_allclose(stats.rice.cdf(snr, amplitude_limit(snr)), 0.05, rtol=1e-4)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=["usual", "frequency_first"])
def test_only_the_pixels_near_a_source_are_read(order, monkeypatch):
    keys = write(beam_noise(np.random.default_rng(5), 150), None, [70.2], [81.9])
    expected, counts, values = extracted(**keys)[0], [], DiskArray._values
    for name in "QU":
        data, header = fits.getdata(f"{name}.fits", header=True)
        moved = WCS(header).sub([axis + 1 for axis in order]).to_header()
        moved.update({key: header[key] for key in ("BMAJ", "BMIN", "BUNIT")})
        fits.writeto(f"{name}.fits", data[0].T.transpose(order).T, moved, overwrite=True)
    monkeypatch.setattr(DiskArray, "_values", lambda array, raw: counts.append(raw.size) or values(array, raw))
    np.testing.assert_allclose(extracted(**keys)[0], expected, rtol=1e-4, atol=1e-9)
    assert sum(counts) < 2 * len(BAND) * 900


def test_region_and_mask_blank_rows_but_keep_them():
    keys = write(beam_noise(np.random.default_rng(6), 60), None, [15, 30, 45], [30, 30, 30])
    fits.writeto("mask.fits", np.tile(np.arange(60) < 40, (60, 1)).astype(np.int16))
    rows = table(run(**keys, region=[20, 0, 59, 59], mask="mask.fits"))
    assert list(np.isfinite(rows["snr"])) == [False, True, False]


@pytest.mark.parametrize(
    ("more", "cards", "words"),
    [
        ({}, {"CRVAL1": 200.0}, "no position on the cubes"),
        ({}, {"BMAJ": 0.0}, "no beam"),
        ({}, {"BMIN": 0.2 * PIXEL_DEG}, "under 0.5 pixels"),
        ({"positions": "list.csv"}, {}, "leave positions out"),
        ({"plot_positions": "nobody"}, {}, "No spectrum is named"),
    ],
)
def test_refusals(more, cards, words):
    keys = write(beam_noise(np.random.default_rng(7), 40), None, [20], [20])
    set_cards("QU", **cards)
    assert words in refusal(**keys, **more)


def test_region_files():
    grid = SkyGrid(WCS(mock_header(BAND, "Q", (40, 40))).celestial, (40, 40))
    where = grid.position(np.array(9), np.array(19))
    galactic, fk5 = where.galactic.to_string(precision=8), where.fk5.to_string("hmsdms", sep=":", precision=5)
    lines = ["# Region file format: DS9 version 4.1", "global color=green", "fk5"]
    lines += [f"point({fk5.replace(' ', ',')}) # point=cross text={{J1 a}}", f'galactic;circle {galactic} 3"']
    lines += ["image", "ellipse(10,20,3,2,0) # text={third}", "cross point 10 20", "polyline(1,2,3,4)"]
    Path("p.txt").write_text("\r\n".join(lines))
    names, found = read_positions("p.txt", "sources", grid)
    assert names == ["J1 a", "2", "third", "4"] and found.separation(where).arcsec.max() < 0.01
    for odd in ("point(nan,2)", "-circle(1,2,3)", "pont(1,2)", "physical;point(1,2)"):
        Path("p.reg").write_text("\n".join([*lines, odd]))
        with pytest.raises(rmdl_task.InputError, match=r"p\.reg"):
            read_positions("p.reg", "sources", grid)


@pytest.mark.parametrize("file", ["p.hdf5", "p.tbl", "p.tab", "p.mrt", "p.vot"])
def test_other_tables(file):
    titles = ("lon", "lat") if file == "p.vot" else ("ALPHA_J2000", "DELTA_J2000")
    listed = Table([["a", "b"], [150.0, 151], [-30.5, -31]], names=("name", *titles))
    for title, meaning in zip(titles, ("ra", "dec"), strict=True):
        listed[title].meta["ucd"], listed[title].unit = f"pos.eq.{meaning};meta.main", "deg"
    kind = {"hdf5": "hdf5", "vot": "votable", "tbl": "ascii.ipac"}.get(file[2:], f"ascii.{file[2:]}")
    listed.write(file, format=kind, **({"path": "t"} if kind == "hdf5" else {}))
    names, where = read_positions(file)
    assert names == ["a", "b"] and where[0].separation(SkyCoord(150, -30.5, unit="deg")).arcsec < 1e-3
