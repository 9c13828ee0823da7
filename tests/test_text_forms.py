"""Text spectra, lists and tables of positions, as people and programs save them."""

import logging
import time
from pathlib import Path

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import votable
from astropy.table import Table
from fields import BAND, refusal
from signals import component, noise

from rmdl_task import InputError
from rmdl_task.faraday.telescopes import MGCLS, even_band
from rmdl_task.inputs.files import find_files
from rmdl_task.inputs.positions import distinct_names, read_positions
from rmdl_task.inputs.text import read_columns, read_list, remark
from rmdl_task.parset.reader import read_settings

SIGMA = 1e-3
USUAL = "freq i q u di dq du"


def spectrum(rm=40.0, flux=0.05, band=BAND, angle=0.5, second=0.0, seed=0):
    rng, count = np.random.default_rng(seed), len(band)
    data = flux * (component(band, rm, angle) + second * component(band, rm - 170))[:, 0] + SIGMA * noise(rng, count)
    errors = {name: SIGMA * rng.uniform(0.9, 1.1, count) for name in ("di", "dq", "du", "dv")}
    stokes = {
        "i": rng.normal(10 * flux, SIGMA, count),
        "q": data.real,
        "u": data.imag,
        "v": rng.normal(0, SIGMA, count),
    }
    return {"freq": band.freq_hz, "width": 0.8 * band.width_hz, "channel": np.arange(count), **stokes, **errors}


CLEAN = spectrum()


def lines(order=USUAL, separator=" ", values=CLEAN, hz=1.0, jy=1.0):
    scale = {"freq": hz, "width": hz, "channel": 1}
    table = np.transpose([values[name] / scale.get(name, jy) for name in order.split()])
    return [separator.join(map(repr, row)) for row in table.tolist()]


def read(rows, columns=None):
    Path("s.txt").write_bytes("\n".join(rows).encode())
    return read_columns(Path("s.txt"), read_settings(None, {"columns": columns}).columns or ())


PAIRED, NINE = "freq i di q dq u du", "freq i q u v di dq du dv"
FORMS = {
    "windows": ["\ufeff" + "\r\n".join(lines())],
    "commas_and_header": ["Freq (Hz),I,Q,U,dI,dQ,dU", *lines(separator=", ")],
    "semicolons_and_title": ["My source", "", *(line + ";" for line in lines(separator=";")), ";;;;;;;"],
    "tabs_and_comments": ["# nu I Q U dI dQ dU", *(line + " # ok" for line in lines(separator="\t"))],
    "tabs_among_spaces": lines(separator=" \t\t"),
    "pasted": ["```", *lines(separator="\u00a0"), "```"],
    "quoted": [f'"{line}"' for line in lines(separator='","')],
    "fortran": [" ".join(f"{float(cell):.17E}".replace("E", "D") for cell in line.split()) for line in lines()],
    "remarks": ["3C286 on 2023-09-04", "# frequency, Q and U of the core; rms 20 uJy", 'a 5" beam', *lines()],
    "reordered": ["freq I I_err Q Q_err U U_err", *lines(PAIRED)],
    "after_a_label": ["# # Columns: freq I dI Q dQ U dU", "# ", *lines(PAIRED)],
    "among_words": ["% columns freq I eI Q eQ U eU (all Jy)", *lines(PAIRED)],
    "plain_error_after_each": ["freq I err Q err U err", *lines(PAIRED)],
    "titles_of_two_words": ["Frequency (Hz),Stokes I,I error,Stokes Q,Q error,Stokes U,U error", *lines(PAIRED, ",")],
    "remark_after_the_titles": [f"# {PAIRED} in mJy", *lines(PAIRED, jy=1e-3)],
    "spreadsheet_with_a_title": ["My source,,,,,,", *lines(separator=",")],
    "small_letters": ["freq i q u di dq du", *lines()],
    "small_letters_with_units": ["freq I(Jy) q(Jy) u(Jy) dI dq du", *lines()],
    "older_titles_above": ["# From: freq I Q U V", "# Columns: freq I dI Q dQ U dU", "# Q U", *lines(PAIRED)],
    "joined_files": [PAIRED, *lines(PAIRED)[:9], PAIRED, *lines(PAIRED)[9:], "#1e9 1 1 1 1 1 1"],
    "error_of": ["nu,I,sigma(I),Q,\u0394Q,U,rms_U", *lines(PAIRED, ",")],
    "flux_densities": ["nu S_I e_S_I S_U S_U_err S_Q e_Q", *lines("freq i di u du q dq")],
    "numbered": ["# 1:freq 2:I 3:dI 4:Q 5:dQ 6:U 7:dU", *lines(PAIRED)],
    "one_title_a_line": [
        *(f"# Column {at}: {name} [{'mJy' if at > 1 else 'Hz'}]" for at, name in enumerate(PAIRED.split(), 1)),
        *lines(PAIRED, jy=1e-3),
    ],
    "more_columns_and_units": [
        ",note,U,dU,Q,dQ,I,dI,freq",
        ",,mJy,mJy,mJy,mJy,mJy,mJy,GHz",
        *(f"7,fine,{line}" for line in lines("u du q dq i di freq", ",", hz=1e9, jy=1e-3)),
    ],
    "units_in_brackets": ["freq [MHz] I [mJy beam-1] Q [mJy/beam] U [mJy/beam] dI dQ dU", *lines(hz=1e6, jy=1e-3)],
    "units_as_endings": ["FREQ_MHZ I_uJy Q_uJy U_\u00b5Jy dI_uJy dQ_uJy dU_uJy", *lines(hz=1e6, jy=1e-6)],
    "unit_after_all": ["nu/GHz I Q U dI dQ dU (mJy)", *lines(hz=1e9, jy=1e-3)],
    "row_of_units": ["# freq I Q U dI dQ dU", "# [MHz]" + " [mJy]" * 6, "-" * 30, *lines(hz=1e6, jy=1e-3)],
    "unit_in_a_remark": ["# Flux densities in mJy", *lines(jy=1e-3)],
    "with_v": lines(NINE),
    "with_v_titled": ["chan freq(Hz) I Q U V dI dQ dU dV", *lines(f"channel {NINE}")],
    "with_widths": lines("freq width i q u di dq du"),
    "with_widths_titled": ["freq(MHz) I Q U dI dQ dU chan_width", *lines(f"{USUAL} width", hz=1e6)],
}


@pytest.mark.parametrize("form", FORMS)
def test_saved_forms_read_like_a_clean_file(form):
    found = read(FORMS[form])
    assert set(found) == {*USUAL.split(), *(["width"] if "widths" in form else [])}
    for name, values in found.items():
        np.testing.assert_allclose(values, CLEAN[name], rtol=1e-14, err_msg=name)


@pytest.mark.parametrize("kind", ["ecsv", "ipac", "csv", "fixed_width", "commented_header", "rst"])
def test_tables_that_astropy_writes(kind):
    scale = 1e3 if kind in ("ecsv", "ipac") else 1
    table = Table({name: CLEAN[name] * (1 if name == "freq" else scale) for name in PAIRED.split()})
    for name in PAIRED.split()[1:]:
        table[name].unit = "mJy" if scale > 1 else None
    table.write("s.txt", format=f"ascii.{kind}")
    for name, values in read_columns(Path("s.txt")).items():
        np.testing.assert_allclose(values, CLEAN[name], rtol=1e-12)


def test_fractions_without_stokes_i_go_by_their_titles():
    found = read(["freq U/I d(U/I) Q/I d(Q/I)", *lines("freq u du q dq")])
    assert all(np.array_equal(found[name], CLEAN[name]) for name in ("q", "u", "dq", "du"))


def test_flags_and_order_are_kept():
    found = read([*lines()[::-1], "1.5125e9 1 nan 1 1 1 1", "1.5375e9 1 1 1 -1 -1 -1", "1.5625e9,1,,,1,1,1"])
    np.testing.assert_array_equal(found["q"], [*CLEAN["q"][::-1], np.nan, 1, np.nan])
    assert set(read(lines("freq width q u dq du"))) == {"freq", "width", "q", "u", "dq", "du"}
    assert np.isnan(read([f"{hz} nan nan nan nan" for hz in BAND.freq_hz])["dq"]).all()


@pytest.mark.parametrize(
    ("title", "bad", "good", "columns"),
    [
        *(("flag", 1, 0, None), ("Flagged", "True", "False", None), ("flags", 4, "--", None), ("good", "N", "Y", None)),
        *(("weight", 0, 2.5, None), ("mask", 1, 0, "flag=mask"), ("mask", 0, 1, "good=8")),
    ],
)
def test_a_column_of_flags_drops_its_channels(title, bad, good, columns):
    found = read([f"{USUAL} {title}", *(f"{row} {good if at % 3 else bad}" for at, row in enumerate(lines()))], columns)
    np.testing.assert_array_equal(found["q"], np.where(np.arange(len(BAND)) % 3, CLEAN["q"], np.nan))


@pytest.mark.parametrize(
    ("titles", "columns"),
    [
        ("", "[freq(MHz), skip, U, dU, Q, dQ]"),
        ("a(MHz) b c d e f", "freq skip U dU Q dQ"),
        ("# a b c d e f", "[freq (MHz) = a, Q: e, U=c, dQ=6, dU=d, ra=x]"),
        ("nu_MHz Q U dU real dQ", "Q=real"),
        ("nu_MHz I u du q dq", "Q=q, U=u"),
    ],
)
def test_columns_says_which_is_which(titles, columns):
    found = read([titles, *lines("freq i u du q dq", hz=1e6)], columns)
    for name in ("freq", "q", "u", "dq", "du"):
        np.testing.assert_allclose(found[name], CLEAN[name], rtol=1e-14)


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ("Q=real", "column real"),
        ("Q=8", "column 8"),
        ("freq Q U", "3 titles"),
        ("P=2", "titles are"),
        ("Q=2, U", "each"),
    ],
)
def test_columns_that_do_not_suit_the_file_are_refused(columns, words):
    with pytest.raises(InputError, match=words):
        read([USUAL, *lines()], columns)


AMBIGUOUS = {
    "decimal_commas": ([line.replace(".", ",") for line in lines(separator=";")], "decimal point"),
    "decimal_commas_and_spaces": ([line.replace(".", ",") for line in lines()], "decimal point"),
    "four_columns": (lines("freq i q u"), "4 columns"),
    "six_without_widths": (lines("freq i q u dq du"), "not the channels' widths"),
    "widths_for_i": (lines("freq width q u di dq du", values=CLEAN | {"width": BAND.width_hz}), "widths"),
    "short_row": ([*lines(), "1 2 3"], "line 25 has 3 columns"),
    "garbled_number": (["9O0e6 1 1 1 1 1 1", *lines()], "line 1"),
    "garbled_start": (["\ufffd8e8 1 1 1 1 1 1", *lines()], "line 1"),
    "garbled_start_under_titles": ([USUAL, "#REF! 1 1 1 1 1 1", *lines()], "line 2"),
    "word_in_the_first_row": (["about " + lines(separator=",")[0], *lines(separator=",")[1:]], "line 1"),
    "unknown_titles": (["# x I U Q a b c", *lines()], "titles x, I, U, Q, a, b, c.* columns ="),
    "no_known_titles": (["a b c d e f g", *lines()], "titles a, b, c"),
    "two_lines_of_titles": ([f"# {USUAL}", f"# {PAIRED}", *lines()], "disagree"),
    "order_in_a_sentence": (["# the frequency and I, then U and Q", *lines()], "U before Q"),
    "fractions_beside_a_unit": (["freq I(Jy) q u dI dq du", *lines()], "fraction"),
    "fractions_beside_small_i": (["freq i_mJy q u di dq du", *lines()], "fraction"),
    "fractions_of_stokes_i": (["freq Stokes_I stokes_q stokes_u dI dq du", *lines()], "fraction"),
    "errors_as_fractions": (["freq I Q U dI d(Q/I) d(U/I)", *lines()], "fraction"),
    "share_that_is_flagged": ([f"{USUAL} flagged_frac", *(f"{row} 0.1" for row in lines())], "skip=flagged_frac"),
    "mask_of_either_sense": ([f"{USUAL} mask", *(f"{row} {at % 2}" for at, row in enumerate(lines()))], "flag=mask"),
    "word_after_the_first_row": ([USUAL, lines(separator=",")[0] + " bad", *lines(separator=",")[1:]], "line 2"),
    "fractions_by_name": (["freq I frac_U frac_Q dI dU dQ", *lines()], "fraction"),
    "fractions": (["freq I Q/I U/I dI d(Q/I) d(U/I)", *lines()], "fraction"),
    "fractions_in_small_letters": (["freq I q u dI dq du", *lines()], "fraction"),
    "no_u": (["freq I Q V dI dQ dV", *lines()], "freq, Q and U"),
    "titles_for_other_columns": (["freq Q dQ U dU", *lines()], "7 columns, where the titles freq, Q, dQ, U, dU are 5"),
    "title_twice": (["freq Q Q U dI dQ dU", *lines()], "mean the same"),
    "kelvin": (["freq I(K) Q(K) U(K) dI dQ dU", *lines()], "'K'"),
    "mixed_units": (["freq I(Jy) Q(mJy) U dI dQ dU", *lines()], "U states none"),
    "stray_unit": (["# converted from mJy", *lines()], "mentions mJy"),
    "few_channels_without_errors": (["freq Q U", *lines("freq q u")[:6]], "too few channels"),
    "empty": (["# nothing"], "no rows"),
}


@pytest.mark.parametrize(("rows", "words"), AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_ambiguous_files_are_refused(rows, words):
    with pytest.raises(InputError, match=words) as caught:
        read(rows)
    assert "s.txt" in str(caught.value)


@pytest.mark.parametrize(("rows", "words"), [(lines(hz=1e6), "in Hz"), (lines() + lines()[:1], "twice")])
def test_wrong_frequencies_are_refused(rows, words):
    Path("s.txt").write_text("\n".join(rows))
    assert words in refusal(spectra="s.txt")


# At RM 0 and this angle, Q and U are positive throughout, so the sign of an error gives nothing away.
@pytest.mark.parametrize("source", [{}, {"rm": 0, "angle": 0.4}, {"rm": 0, "angle": 0.4, "flux": 0.004}], ids=str)
@pytest.mark.parametrize(
    "order",
    [
        *(PAIRED, "freq q dq u du", "freq i q u v", "freq i q u dq", "freq di dq du i q u", "freq q u i dq du di"),
        *("freq i di q dq u du v dv", "freq width q dq u du", "freq dq du q u"),
    ],
)
def test_other_orders_without_titles_are_refused(order, source):
    with pytest.raises(InputError, match="line of titles"):
        read(lines(order, values=spectrum(**source)))


def test_strong_circular_polarisation_is_not_taken_for_an_error():
    values = spectrum(rm=0, angle=0.4)
    with pytest.raises(InputError, match="like a signal"):
        read(lines("freq i q u v", values=values | {"v": values["v"] + 0.02}))


def test_the_usual_order_is_never_doubted():
    rng = np.random.default_rng(1)
    for seed in range(300):
        band = (MGCLS, BAND)[seed % 2]
        values = spectrum(rng.choice([0, 5, 200]), SIGMA * 10 ** rng.uniform(-2, 4), band, rng.uniform(0, 3), seed=seed)
        read(lines((USUAL, NINE, "freq q u dq du")[seed % 3], values=values))


@pytest.mark.parametrize(
    "source", [{"flux": 0}, {"rm": 2500, "flux": 1}, {"rm": 600, "flux": 30, "second": 0.7}], ids=str
)
@pytest.mark.parametrize("order", ["freq q u", "freq i q u v"])
def test_missing_errors_are_measured_whatever_the_rotation(order, source):
    values = spectrum(band=even_band(800e6, 1088e6, 288), **source)
    values["q"][40] += 0.3
    values["u"][100:130] = np.nan
    values["v"] += 0.02
    found = read([order, *lines(order, values=values)])
    np.testing.assert_allclose(found["dq"][np.isfinite(values["u"])], SIGMA, rtol=0.15)


def test_other_sources_of_errors_and_one_remark_for_all_files(caplog):
    caplog.set_level(logging.INFO)
    remark.cache_clear()
    np.testing.assert_array_equal(read(["freq Q U rms", *lines("freq q u dq")])["du"], CLEAN["dq"])
    np.testing.assert_array_equal(read(["freq Q U V dV", *lines("freq q u v dv")])["du"], CLEAN["dv"])
    zeros = CLEAN | dict.fromkeys(("v", "di", "dq", "du", "dv"), np.zeros(len(BAND)))
    for _ in range(3):
        assert read(lines(NINE, values=zeros))["dq"] == pytest.approx(SIGMA, rel=0.3)
    assert caplog.text.count("scatter of Q and U") == 1


@pytest.mark.parametrize("size", [47_000_000, 5_000_000])
@pytest.mark.parametrize("row", ["1.000 2.000 3.000 4.000 5.000\n", "1.000 "], ids=["rows", "one_line"])
def test_a_huge_file_is_refused_at_once(row, size):
    Path("s.txt").write_text(row * (size // len(row)))
    began = time.process_time()
    for reader in (read_columns, lambda path: read_list(path, "freq_file"), read_positions):
        with pytest.raises(InputError, match=r"s\.txt"):
            reader(Path("s.txt"))
    assert time.process_time() - began < 5


@pytest.mark.parametrize(
    "text", ["9e8\n1e9\n", "9e8, 1e9", "3C286 channels\nFrequency (MHz),\n900,\n1000,", "#nu_GHz\n.9\n1"]
)
def test_lists(text):
    Path("f.txt").write_text(text)
    assert read_list(Path("f.txt"), "freq_file", "Hz").tolist() == [9e8, 1e9]


def test_a_list_may_start_with_a_blank():
    Path("f.txt").write_text("nan\n1\n2")
    np.testing.assert_array_equal(read_list(Path("f.txt"), "noise_file"), [np.nan, 1, 2])


def test_a_list_of_files():
    Path("in").mkdir()
    for name in ("in/b 1.fits", "a.fits"):
        Path(name).touch()
    Path("in/q.txt").write_text("# Q\r\nb 1.fits\r\n\r\n'a.fits'\r\n")
    assert [path.name for path in find_files("in/q.txt", "stokes_q")] == ["b 1.fits", "a.fits"]
    assert find_files("in/q.txt", "spectra") == [Path("in/q.txt")]
    Path("in/a.fits").touch()
    with pytest.raises(InputError, match="line 4 is both"):
        find_files("in/q.txt", "stokes_q")


POSITIONS = {
    "plain": "name,ra,dec\n007,150,-30.5",
    "spreadsheet": "\ufeffTargets\r\nID;RAJ2000;DEJ2000\r\n007;10:00:00;-30:30:00\r\n",
    "commented": "# ra dec of my targets\n# name ra dec\n007 10h00m00s -30d30m00s",
    "vizier": "ra\tdec\tname\tnote\ndeg\tdeg\t\t\n---\t---\t---\t---\n150\t-30.5\t007\ta, b; c",
    "units_in_titles": "name RA (hours) Dec (rad)\n007 10 -0.53232542186",
    "casa": "name ra dec\n007 10:00:00.0 -30.30.00.0",
    "selavy": "#  island_id component_id component_name ra_hms_cont dec_dms_cont ra_deg_cont dec_deg_cont comment\n"
    "#  -- --  [deg] [deg]\n  island_1 007 J1000-3030 10:00:00.1 -30:30:01 150.0 -30.5  ",
    "casda": "id,island_id,component_id,ra_deg_cont,dec_deg_cont,comment\n1,2,007,150,-30.5,",
    "pybdsf": "# Sources\n# Equinox : 2000\n\n# Source_id, Isl_id, RA, E_RA, DEC, E_DEC\n007, 3, 150, 1, -30.5, 1",
    "sexagesimal_degrees": "name,ra (deg),dec (deg)\n007,150:00:00,-30:30:00",
    "degrees_in_the_title": "name,RAdeg,DEdeg\n007,150:00:00,-30:30:00",
    "hours_in_the_title": "name,ra_hours,dec_deg\n007,10,-30.5",
    "index_and_axes": "name,alpha,a,b,ra_peak,dec_peak\n007,-0.7,12,8,150,-30.5",
    "loose_pair_beside_a_known": "name,alpha,delta,l,b,ra,dec\n007,-0.7,1,12,8,150,-30.5",
    "one_position_twice": "_RAJ2000;_DEJ2000;name;RAJ2000;DEJ2000\n150;-30.5;007;10 00 00.0;-30 30 00",
    "split": "Name RAh RAm RAs DE- DEd DEm DEs\n007 10 0 0 - 30 30 0",
    "split_with_a_sign": "Name,RAh,RAm,DEd,DEm\n007,10,0.0,-30,30",
    "commented_out": "name ra dec\n# 006 150 -30\n007 150 -30.5 # the target",
    "sextractor": "#  1 ID Running number\n#  2 ALPHA_J2000 Right ascension (J2000) [deg]\n"
    "#  3 DELTA_J2000\n007 150 -30.5",
    "sky_model": "format = Name, Patch, Ra, Dec, ReferenceFrequency='1e8', SpectralIndex='[]'\n\n"
    ", , a, 00:00:00, +00.00.00\n"
    "007, a, 09:59:60.000000, -30.30.0.000000, 1e8, [-0.8, 0.1]",
    "aegean": "island,source,ra_str,dec_str,ra,err_ra,dec,uuid\n1,0,10:00:00.1,-30:30:01,150,1,-30.5,007",
}


def assert_positions(file, expected, **keys):
    names, where = read_positions(file, **keys)
    assert names == expected
    assert where.separation(SkyCoord(150, -30.5, unit="deg")).arcsec.max() < 1e-3


@pytest.mark.parametrize("text", POSITIONS.values(), ids=POSITIONS)
def test_text_tables_of_positions(text):
    Path("p.csv").write_bytes(text.encode())
    assert_positions("p.csv", ["007"])


@pytest.mark.parametrize("file", ["p.fits", "p.fits.gz", "p.xml", "p.ecsv"])
@pytest.mark.parametrize(
    ("identifiers", "names"),
    [
        ({"island_id": ["1", "1"], "component_id": ["1a", "1b"]}, ["1a", "1b"]),
        ({"Isl_id": [0, 0], "Source_id": [4, 5]}, ["4", "5"]),
        ({"Gaus_id": [8, 9], "Source_id": [4, 4]}, ["8", "9"]),
        ({"island": [3, 4], "source": [0, 0]}, ["3_0", "4_0"]),
        ({}, ["1", "2"]),
    ],
    ids=["selavy", "pybdsf", "gaussians", "aegean", "none"],
)
def test_source_finders_keep_their_identifiers(identifiers, names, file):
    table = Table({**identifiers, "RA": np.radians([150, 150]), "Dec": [-30.5] * 2}, units={"RA": "rad", "Dec": "deg"})
    if file.endswith("xml"):
        document = votable.from_table(table)
        for field in document.get_first_table().fields:
            field.ID = f"col_{field.name}"
        document.to_xml(file)
    else:
        table.write(file)
    assert_positions(file, names)


def test_positions_in_other_frames():
    where = SkyCoord([150], [-30.5], unit="deg")
    Table({"where": where.fk4}).write("p.ecsv")
    Table({"GLON": where.galactic.l.deg, "GLAT": where.galactic.b.deg}).write("p.csv")
    Table({"l": where.galactic.l.deg, "b": where.galactic.b.deg}).write("p.fits")
    for file in ("p.ecsv", "p.csv", "p.fits"):
        assert_positions(file, ["1"])


def test_galactic_positions_by_their_titles():
    where = SkyCoord(150, -30.5, unit="deg").galactic
    for titles in ("a,b,glon,glat", "island,source,lon,lat", "a,c,l,b"):
        Path("p.csv").write_text(f"name,{titles}\nx,12,8,{where.l.deg},{where.b.deg}")
        assert_positions("p.csv", ["x"])


@pytest.mark.parametrize("file", ["p.mrt", "datafile1.txt"])
def test_a_journals_table_keeps_the_sign_of_a_declination_under_one_degree(file):
    listed = Table({"Name": ["#1", "b"], "coordinates": SkyCoord([150, 10], [-0.5, 0.25], unit="deg")})
    listed.write(file, format="ascii.mrt")
    Path(file).write_text(Path(file).read_text().replace("+00 30", "-00 30"))  # astropy's writer loses that sign
    names, where = read_positions(file)
    assert names == ["#1", "b"] and where.separation(listed["coordinates"]).arcsec.max() < 1e-3


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Big Name,10:00:00,-30:30:00\nb,10:00:00,-30:30:00", ["name", "ra", "dec"]),
        ("Big Name,150,-30.5\nb,150,-30.5", ["name=1", "ra=2", "dec=3", "Q=9"]),
        ("# id,label,ra,dec,x,y\n1,Big Name,0,0,150,-30.5\n2,b,0,0,150,-30.5", ["ra=x", "dec=Y", "name=label"]),
        ("name,ra,dec\nBig Name,150,-30.5\nb,150,-30.5", ["freq", "Q", "U", "dQ", "dU"]),
    ],
)
def test_columns_of_positions(text, columns):
    Path("p.csv").write_text(text)
    assert_positions("p.csv", ["Big Name", "b"], columns=columns)


def test_columns_overrules_a_votables_own_words():
    where = SkyCoord([150], [-30.5], unit="deg").galactic
    listed = Table({"RA": where.l.deg, "DEC": where.b.deg})
    listed["RA"].meta["ucd"], listed["DEC"].meta["ucd"] = "pos.eq.ra;meta.main", "pos.eq.dec;meta.main"
    listed.write("p.xml", format="votable")
    assert_positions("p.xml", ["1"], columns=["glon=RA", "glat=DEC"])


def test_names_may_hold_a_hash():
    Path("p.csv").write_text('name,ra,dec\n"#1",150,-30.5\nKnot #2,150,-30.5')
    Table({"name": ["#1", "Knot #2"], "ra": [150] * 2, "dec": [-30.5] * 2}).write("p.ecsv")
    for file in ("p.csv", "p.ecsv"):
        assert_positions(file, ["#1", "Knot #2"])


def test_names_that_are_blank_or_repeat_are_told_apart():
    assert distinct_names(["a", "", "a", "a_2", "2", "a", ""]) == ["a", "2_2", "a_3", "a_2", "2", "a_4", "7"]


@pytest.mark.parametrize("file", ["p.csv", "p.fits"])
def test_a_long_table_is_read_in_parts(file, monkeypatch):
    monkeypatch.setattr("rmdl_task.inputs.positions._ROWS_AT_ONCE", 7)
    monkeypatch.setattr("rmdl_task.inputs.table_file._PART_BYTES", 200)
    Table({"Source_id": np.arange(30) % 29, "Gaus_id": np.arange(30), "ra": np.arange(30), "dec": [1] * 30}).write(file)
    names, where = read_positions(file)
    assert names == list(map(str, range(30))) and where.ra.deg.tolist() == list(range(30))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ra,dec\n150,", "line 2 has no position"),
        ("ra dec\n10 00 00 -30 30 00", "line 2 has 6 columns"),
        ("ra;dec\n150,1;-30,5", "decimal point"),
        ("ra,dec\n150,1\n10:00:00,1", "mixes hours and degrees"),
        ("ra,dec\n100000.0,1", "full circle"),
        ("x,y\n1,2", "titles x, y.* columns ="),
        ("name,alpha,dec\na,-0.7,1", "no pair"),
        ("name,lon,lat\na,1,2", "no pair"),
        ("RA_host,DE_host,l,b\n150,-30,12,8", "no pair"),
        ("RAB1950,DEB1950\n150,-30", "no pair"),
        ("ra_peak,dec_peak,ra_mean,dec_mean\n150,-30,150.1,-30", "different positions"),
        ("alpha,delta,l,b\n-0.7,0.1,150,-30", "different positions"),
        ("name,ra,dec\n#1,150,-30\nb,150,-30", "line 2 may be a comment"),
        ("# name ra dec\na 150 -30\n#2 150 -30", "line 3 may be a comment"),
        ("name,ra,dec\na,150,-30\nb,,\nc,150,-30", "line 3 has no position"),
    ],
)
def test_doubtful_positions_are_refused(text, words):
    Path("p.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        read_positions("p.csv")
