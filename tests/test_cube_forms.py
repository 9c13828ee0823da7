"""One source, saved in many ways. Each must be read right, or refused with its cause."""

import gzip
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from fields import BAND, FLUX, SHAPE, SIGMA, X, Y, assert_source, edit, point_source, refusal, run, set_cards, write
from signals import C

from rmdl_task.faraday.band import Band
from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.telescopes import MGCLS
from rmdl_task.inputs.cubes import disk_array
from rmdl_task.inputs.cubes.field import open_field
from rmdl_task.inputs.cubes.observation import open_observation
from rmdl_task.inputs.units import FLUX_UNITS, convert_unit
from rmdl_task.parset.reader import read_settings
from rmdl_task.tools.mock_cubes import PIXEL_DEG, mock_header

AXIS_KEYS = ("CTYPE", "CRVAL", "CDELT", "CRPIX", "CUNIT")


def listed(name, values):
    np.savetxt(f"{name}.txt", values)
    return {f"{name}_file": f"{name}.txt"}


def channel_images(beams=None):
    polarisation, total = point_source(beam_pixels=3.0 if beams is None else beams)
    for stokes, cube in zip("QUI", (polarisation.real, polarisation.imag, total), strict=True):
        header = mock_header(BAND, stokes, cube.shape)
        for channel, plane in enumerate(cube):
            beam_deg = PIXEL_DEG * (3 if beams is None else beams[channel])
            header.update(CRVAL3=BAND.freq_hz[channel], BUNIT="JY/BEAM", BMAJ=beam_deg, BMIN=beam_deg)
            fits.writeto(f"im-{7 * channel % 24}-{stokes}.fits", plane[None, None], header)
        header.update(CRVAL3=BAND.freq_hz.mean(), CDELT3=6e8)
        fits.writeto(f"im-all-{stokes}.fits", cube.mean(0)[None, None], header)
    return {f"stokes_{stokes.lower()}": f"im-*-{stokes}.fits" for stokes in "QUI"}


@pytest.mark.parametrize("order", list(permutations(range(4)))[::3], ids=str)
def test_axis_order_changes_nothing(order):
    keys = write()
    expected = run(**keys)["unet_rm"]

    def reorder(file):
        cards = {
            f"{key}{new + 1}": file[0].header[f"{key}{old + 1}"] for new, old in enumerate(order) for key in AXIS_KEYS
        }
        file[0].data = file[0].data.T.transpose(order).T
        file[0].header.update(cards)

    edit("QUI", reorder)
    products, swapped = run(**keys), order.index(1) < order.index(0)
    np.testing.assert_allclose(
        products["unet_rm"].T if swapped else products["unet_rm"], expected, atol=0.2 if swapped else 0
    )
    position = WCS(products.header("unet_rm")).pixel_to_world(*((15, 18) if swapped else (18, 15)))
    assert (position.ra.deg, position.dec.deg) == pytest.approx((90.4, -40))


def compress(kind):
    for name in "QUI":
        if kind == "gz":
            Path(f"{name}.fits.gz").write_bytes(gzip.compress(Path(f"{name}.fits").read_bytes()))
        else:
            data, header = fits.getdata(f"{name}.fits", header=True)
            fits.CompImageHDU(data, header).writeto(f"{name}.fits.fz")
    return {f"stokes_{name.lower()}": f"{name}.fits.{kind}" for name in "QUI"}


def scaled(blank=None):
    def change(file):
        file[0].scale("int16", bscale=2e-5, bzero=0.1)
        if blank:
            file[0].data[0, 3:6], file[0].header["BLANK"] = blank, blank

    edit("QUI", change)


def one_cube(letters, first):
    data = np.concatenate([fits.getdata(f"{name}.fits") for name in letters])
    fits.writeto("all.fits", data, mock_header(BAND, first, data.shape))
    return {"cube": "all.fits", "stokes_q": None, "stokes_u": None, "stokes_i": None}


def multiply(names, factor, **cards):
    edit(names, lambda file: file[0].data.__imul__(factor))
    set_cards(names, **cards)


def obit_basic():
    band = Band.of(np.r_[MGCLS.freq_hz[:6], 1.2e9, 1.26e9, MGCLS.freq_hz[6:]], 4.4e7)
    polarisation, total = point_source(band)
    polarisation[6:8] = 0
    write(*(np.concatenate([9 * cube[:2], cube]) for cube in (polarisation, total)), band)
    set_cards("QUI", NTERM=2, NSPEC=14)


def sub_band_cubes():
    for name in "QUI":
        data, header = fits.getdata(f"{name}.fits", header=True)
        for label, first in (("b", 0), ("a", 12)):
            header["CRVAL3"] = BAND.freq_hz[first]
            fits.writeto(f"{name}_{label}.fits", data[:, first : first + 12], header)
    return {f"stokes_{name.lower()}": f"{name}_?.fits" for name in "QUI"}


def in_extension():
    for name in "QUI":
        fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(*fits.getdata(f"{name}.fits", header=True))]).writeto(
            f"{name}.fits", overwrite=True
        )


def without_cards(*keys):
    edit("QUI", lambda file: [file[0].header.remove(key) for key in keys])


def spoil(name, where, value):
    edit(name, lambda file: file[0].data[0].__setitem__(where, value))


def one_frequency_in_every_header():
    for name in "QUI":
        data, header = fits.getdata(f"{name}.fits", header=True)
        for channel, label in enumerate([*range(24), "MFS"]):
            fits.writeto(f"{name}_{label}.fits", data[:, channel % 24, None], header)
    return {f"stokes_{name.lower()}": f"{name}_*.fits" for name in "QUI"}


def listed_images():
    channel_images()
    for name in "QUI":
        Path(f"{name}.txt").write_text("\n".join(f"im-{channel}-{name}.fits" for channel in range(24)))
    return {f"stokes_{name.lower()}": f"{name}.txt" for name in "QUI"}


STEP_HZ = BAND.width_hz[0]
READABLE = {
    "gzip": lambda: compress("gz"),
    "tile_compressed": lambda: compress("fz"),
    "scaled_integers": scaled,
    "integer_blanks": lambda: scaled(-32768),
    "in_an_extension": in_extension,
    "iqu_cube": lambda: one_cube("IQU", "I"),
    "qu_cube": lambda: one_cube("QU", "Q"),
    "qu_cube_mislabelled": lambda: {**one_cube("QU", "I"), "check_stokes": False},
    "one_cube_under_each_key": lambda: (
        one_cube("IQU", "I") and dict.fromkeys(("stokes_q", "stokes_u", "stokes_i"), "all.fits")
    ),
    "label_overruled": lambda: set_cards("QU", CRVAL4=1) or {"check_stokes": False},
    "channel_images": channel_images,
    "channel_images_as_cube": lambda: {**dict.fromkeys(channel_images()), "cube": "im-*.fits"},
    "one_frequency_in_every_header": lambda: one_frequency_in_every_header() | listed("freq", BAND.freq_hz),
    "listed_images": listed_images,
    "sub_band_cubes": sub_band_cubes,
    "obit_basic": obit_basic,
    "miriad_axis": lambda: set_cards("QUI", CTYPE3="FREQ-OBS") or without_cards("CUNIT3"),
    "megahertz": lambda: set_cards("QUI", CUNIT3="MHZ", CRVAL3=BAND.freq_hz[4] / 1e6, CRPIX3=5, CDELT3=STEP_HZ / 1e6),
    "step_in_pc": lambda: set_cards("QUI", CDELT3=1, PC3_3=STEP_HZ),
    "velocity_axis": lambda: set_cards(
        "QUI",
        CTYPE3="VRAD",
        CUNIT3="m/s",
        RESTFRQ=1.4e9,
        CRVAL3=C * (1 - BAND.freq_hz[0] / 1.4e9),
        CDELT3=-C * STEP_HZ / 1.4e9,
    ),
    "channel_axis_with_list": lambda: (
        set_cards("QUI", CTYPE3="CHAN", CRVAL3=24, CDELT3=-1) or listed("freq", BAND.freq_hz)
    ),
    "list_overrules_axis": lambda: set_cards("QUI", CRVAL3=2e9, CDELT3=1e6) or listed("freq", BAND.freq_hz),
    "u_descends": lambda: (
        edit("U", lambda file: setattr(file[0], "data", file[0].data[:, ::-1]))
        or set_cards("U", CRPIX3=24, CDELT3=-STEP_HZ)
    ),
    "microjansky": lambda: multiply("Q", 1e6, BUNIT="uJy beam-1") or listed("noise", np.full(24, 1e6 * SIGMA)),
    "cosmo": lambda: multiply("U", -1, POLCCONV="COSMO"),
    "galactic_frame": lambda: set_cards("QUI", CTYPE1="GLON-CAR", CTYPE2="GLAT-CAR", CRVAL2=0),
    "no_sky_wcs": lambda: without_cards(*(f"{key}{axis}" for key in AXIS_KEYS for axis in (1, 2))),
    "no_beam_or_unit": lambda: without_cards("BMAJ", "BMIN", "BPA", "BUNIT"),
    "zero_plane_in_u": lambda: spoil("U", np.s_[:5], 0),
    "zero_border_in_q": lambda: spoil("Q", np.s_[16:, :, 18:], 0),
    "infinity": lambda: spoil("U", (7, Y, X), -np.inf),
    "blank_i_plane": lambda: spoil("I", 3, 0),
    "offset_in_one_channel": lambda: spoil("Q", 9, 0.5),
    "noise_file_drops_channels": lambda: (
        spoil("Q", np.s_[:2], 9) or listed("noise", np.r_[0, np.nan, np.full(22, SIGMA)])
    ),
}


@pytest.mark.parametrize("change", READABLE.values(), ids=READABLE)
def test_readable_forms(change):
    assert_source(run(**{**write(), **(change() or {})}))


REFUSED = {
    "swapped": (lambda: {"stokes_q": "U.fits", "stokes_u": "Q.fits"}, "labels it Stokes U"),
    "same_file_twice": (lambda: {"stokes_u": "Q.fits", "check_stokes": False}, "same data"),
    "correlations": (lambda: set_cards("Q", CRVAL4=-5) or {"check_stokes": False}, "feed correlations XX"),
    "cube_of_correlations": (
        lambda: (one_cube("IQU", "I"), set_cards(["all"], CRVAL4=-1, CDELT4=-1))[0] | {"check_stokes": False},
        "feed correlations RR, LL, RL",
    ),
    "cube_of_i_and_v": (
        lambda: (one_cube("QU", "I"), set_cards(["all"], CDELT4=3))[0] | {"check_stokes": False},
        "Q and U are needed",
    ),
    "q_as_i": (lambda: {"stokes_i": "Q.fits", "check_stokes": False}, "same data"),
    "unknown_units": (lambda: set_cards("QI", BUNIT="Jy/PSF") or set_cards("U", BUNIT="mJy/PSF"), "units"),
    "images_without_frequencies": (one_frequency_in_every_header, "in the order from Q_0.fits to Q_23.fits"),
    "beams_of_other_channels": (lambda: set_cards("Q", BMAJ0=0.01, BMAJ1=0.02), "beams for 2"),
    "table_of_frequencies_lost": (lambda: set_cards("QUI", CTYPE3="FREQ-TAB"), "freq_file"),
    "cube_without_u": (lambda: one_cube("QU", "I"), "Q and U are needed"),
    "other_grid": (lambda: set_cards("I", CRPIX1=19.1), "sky grid"),
    "other_frame": (lambda: set_cards("U", RADESYS="FK4", EQUINOX=1950.0), "sky grid"),
    "other_band": (lambda: set_cards("U", CRPIX3=2), "frequency channels differ"),
    "other_unit": (lambda: set_cards("U", BUNIT="K"), "units"),
    "faraday_cube": (lambda: set_cards("QUI", CTYPE3="FDEP"), "Faraday-depth cube"),
    "no_frequencies": (lambda: set_cards("QUI", CTYPE3="CHAN"), "freq_file"),
    "no_reference_channel": (lambda: without_cards("CRPIX3"), "freq_file"),
    "beam_as_text": (lambda: set_cards("U", BMAJ="12arcsec"), "BMAJ"),
    "placeholder_step": (lambda: set_cards("QUI", CDELT3=1), "freq_file"),
    "gigahertz_unlabelled": (lambda: set_cards("QUI", CRVAL3=0.9, CDELT3=0.025), "in Hz"),
    "list_short": (lambda: listed("freq", BAND.freq_hz[1:]), "23 frequencies"),
    "list_reversed": (lambda: listed("freq", BAND.freq_hz[::-1]), "opposite direction"),
    "list_against_cards": (lambda: write(band=MGCLS) | listed("freq", np.linspace(9e8, 1.65e9, 12)), "contradicts"),
    "cards_for_other_planes": (lambda: write(*(cube[:9] for cube in point_source(MGCLS)), MGCLS), "9 planes"),
    "noise_short": (lambda: listed("noise", np.ones(5)), "5 values"),
    "glob_misses_a_channel": (lambda: (channel_images(), Path("im-3-U.fits").unlink())[0], "channels differ"),
    "glob_matches_twice": (
        lambda: (channel_images(), Path("im-3-dirty-Q.fits").hardlink_to("im-3-Q.fits"))[0],
        "twice",
    ),
    "truncated": (lambda: Path("U.fits").write_bytes(Path("U.fits").read_bytes()[:50_000]) and {}, "cut short"),
    "truncated_gzip": (
        lambda: (compress("gz"), Path("U.fits.gz").write_bytes(Path("U.fits.gz").read_bytes()[:9000]))[0],
        "U.fits.gz",
    ),
    "not_fits": (lambda: Path("Q.fits").write_text("<html>") and {}, "cannot be read as FITS"),
    "folder": (lambda: {"stokes_q": "."}, "not a CASA image"),
    "all_blank": (lambda: spoil("Q", np.s_[:], np.nan), "blank"),
    "one_pixel": (lambda: write(*(cube[:, :1, :1] for cube in point_source())), "noise_file"),
    "region_outside": (lambda: {"region": [0, 0, 36, 10]}, "x = 35"),
    "too_many_depths": (lambda: {"phi_step": 1e-4}, "phi_step"),
    "step_too_coarse": (lambda: {"phi_step": 100, "stages": "rmclean"}, "miss peaks"),
    "position_off_the_map": (lambda: {"plot_positions": ["10d 10d"]}, "10d 10d"),
}


@pytest.mark.parametrize(("change", "words"), REFUSED.values(), ids=REFUSED)
def test_refused_forms(change, words):
    assert words in refusal(**{**write(), **(change() or {})})


@pytest.mark.parametrize(
    "box", [np.s_[Y : Y + 1, :], np.s_[:, X : X + 1], np.s_[Y : Y + 1, X : X + 1]], ids=["row", "column", "pixel"]
)
def test_thin_images(box):
    keys = write(*(cube[:, box[0], box[1]] for cube in point_source()))
    products = run(**keys, **listed("noise", np.full(24, SIGMA)), stages="rmclean, unet", write_cubes=True)
    assert_source(products, np.unravel_index(products["snr"].argmax(), products["snr"].shape))


def test_region_and_mask_keep_the_sky_right():
    keys = write()
    set_cards("QUI", CROTA2=30.0)
    whole, sky = run(**keys, out_dir="whole"), WCS(fits.getheader("Q.fits")).celestial
    coarse = sky[::2, ::2].to_header()
    fits.writeto("mask.fits", (np.indices((15, 18))[1] >= 10).astype(np.int16), coarse)
    part = run(**keys, region=[14, 5, 30, 20], mask="mask.fits")
    np.testing.assert_allclose(part["snr"][:, 6:], whole["snr"][5:21, 20:31], rtol=1e-5)
    assert np.isnan(part["snr"][:, :6]).all()
    assert (part["flags"][:, :6] == Flag.NO_DATA).all()
    assert WCS(part.header("snr")).pixel_to_world(0, 0).separation(sky.pixel_to_world(14, 5)).arcsec < 1e-6
    row = part["unet_components"][0]
    assert (row["ra"], row["dec"]) == pytest.approx(
        [angle.deg for angle in (lambda c: (c.ra, c.dec))(sky.pixel_to_world(row["x"] + 14, row["y"] + 5).icrs)],
        abs=1e-8,
    )


def test_noise_map_gives_the_shape_only():
    keys = {**write(), **listed("noise", np.full(24, SIGMA))}
    shape = np.broadcast_to(np.linspace(50, 150, SHAPE[1]), SHAPE)
    fits.writeto("rms.fits", shape)
    np.testing.assert_allclose(run(**keys, noise_map="rms.fits")["noise"], SIGMA / 24**0.5 * shape / 100, rtol=1e-5)


@pytest.mark.parametrize("form", ["plain", "millijansky", "descending", "bare_array", "coarse_grid"])
def test_a_noise_cube_gives_the_rms_of_each_voxel(form):
    rms = SIGMA * np.linspace(1, 2, 24)[:, None, None] * np.ones(SHAPE) * (1 + np.arange(SHAPE[1]) / 50)
    rms[3] = 0
    keys, values = write(), rms[None]
    multiply("QU", np.maximum(rms / SIGMA, 1))
    header = mock_header(BAND, "Q", rms.shape)
    if form == "millijansky":
        values, header["BUNIT"] = 1e3 * values, "mJy/beam"
    elif form == "descending":
        values, header["CRPIX3"], header["CDELT3"] = values[:, ::-1], 24, -STEP_HZ
    elif form == "bare_array":
        values, header = rms, None
    elif form == "coarse_grid":
        values = values[:, :, ::3]
        header.update(CDELT2=3 * header["CDELT2"], CRPIX2=(header["CRPIX2"] - 1) / 3 + 1)
    fits.writeto("rms.fits", values, header)
    field = open_field(read_settings(None, {**keys, "noise_map": "rms.fits"}), Path())
    np.testing.assert_allclose(field.sigma(slice(27), slice(None)), np.delete(rms, 3, 0)[:, :27], rtol=1e-4)


def test_other_cubes_are_not_taken_for_the_rms():
    keys = write()
    for values, cards, words in ((SIGMA**2, {}, "not a variance"), (SIGMA, {"CRPIX3": 2}, "same channels")):
        fits.writeto("rms.fits", np.full((1, 24, *SHAPE), values), fits.getheader("Q.fits"), overwrite=True)
        set_cards(["rms"], **cards)
        assert words in refusal(**keys, noise_map="rms.fits")


def test_beams_are_smoothed_to_a_common_one_and_bad_ones_dropped(caplog):
    beams = 4 * BAND.freq_hz[0] / BAND.freq_hz
    beams[5] = 15
    keys = channel_images(beams)
    set_cards([f"im-{7 * 8 % 24}-Q"], BMAJ=0.0, BMIN=0.0)
    edit([f"im-{channel}-Q" for channel in range(24)], lambda file: file[0].data[..., :3].fill(np.nan))
    products = run(**keys)
    assert_source(products)
    assert_source(products, (Y, X + 2), FLUX / 2)
    assert products.header("snr")["BMAJ"] == pytest.approx(4 * PIXEL_DEG, rel=0.01)
    assert np.isnan(products["snr"]).sum(0).tolist() == [SHAPE[0]] * 3 + [0] * 33
    assert "channel 5 (1037.5 MHz): the beam of Q is far larger" in caplog.text
    assert "channel 8 (1112.5 MHz): Q has no beam" in caplog.text


@pytest.mark.parametrize(
    "index", [np.s_[:, 2:9, 1::3], np.s_[1:5:2, :, :], (np.array([4, 0, 2]), np.array([7, 1]), slice(3, 6))], ids=str
)
def test_reading_in_pieces_changes_nothing(index, monkeypatch):
    values = np.arange(6 * 10 * 8, dtype=np.float32).reshape(6, 10, 8)
    array = disk_array.DiskArray.create(Path("raw"), values.shape)
    array.append(values)
    monkeypatch.setattr(disk_array, "_MAX_MAPPED_BYTES", 50)
    np.testing.assert_array_equal(array.read(index), values[index[0]][:, index[1]][:, :, index[2]])


def opened(keys):
    return open_observation(read_settings(None, keys), Path("scratch"))


def test_overruling_the_labels_is_advised_only_where_they_say_nothing():
    keys = write()
    assert "check_stokes" not in refusal(stokes_q="U.fits", stokes_u="Q.fits")
    assert "check_stokes" not in refusal(stokes_q="I.fits", stokes_u="U.fits")
    assert "check_stokes" not in refusal(cube="Q.fits")
    set_cards("QU", CRVAL4=1)
    assert "check_stokes = false" in refusal(**keys)


@pytest.mark.parametrize(
    ("spellings", "unit", "factor"),
    [
        ("beam-1 Jy; JY/BEAM; Jy beam^-1; Jy.beam-1; Jy per beam; Jy/bm; JYBEAM; Jansky/Beam", "Jy/beam", 1),
        (
            "beam-1 mJy; MJY/BEAM; mJy / beam; milliJy/beam; 10**-3 beam-1 Jy; 1e-3 Jy/beam; mJy beam**-1",
            "Jy/beam",
            1e-3,
        ),
        ("\u00b5Jy/beam; UJY/BEAM; microJy/beam; muJy/beam; beam-1 uJy", "Jy/beam", 1e-6),
        ("JY/PIXEL; pix-1 Jy; pixel-1 Jy", "Jy/pixel", 1),
        ("MJy/sr; MJY/SR; MJy sr-1", "MJy/sr", 1),
        ("mK; millikelvin", "K", 1e-3),
    ],
)
def test_spellings_of_units(spellings, unit, factor):
    for written in spellings.split("; "):
        assert convert_unit(written, FLUX_UNITS) == (unit, pytest.approx(factor)), written


@pytest.mark.parametrize("key", ["{}{}", "{}{:04}"])
@pytest.mark.parametrize("first", [0, 1])
def test_a_beam_for_each_channel_in_numbered_cards(first, key):
    keys, beams = write(), np.c_[np.linspace(9e-3, 6e-3, 24), np.linspace(7e-3, 5e-3, 24), np.arange(24)]
    names = ("BMAJ", "BMIN", "BPA")
    set_cards("QU", **{key.format(names[k], first + channel): beams[channel, k] for channel, k in np.ndindex(24, 3)})
    np.testing.assert_allclose(opened(keys).stacks["U"].beams, beams)


@pytest.mark.parametrize("with_list", [False, True])
def test_flagged_sub_bands_are_moved_and_narrowed(with_list):
    keys, moved = write(band=MGCLS), np.r_[0, 0.4, 0, -0.25, np.zeros(8)]
    effective = MGCLS.freq_hz + moved * MGCLS.width_hz
    set_cards("QUI", **{f"FEFF{number:04}": hz for number, hz in enumerate(effective[:-1], 1)}, FEFF0012=0.0)
    stack = opened(keys | (listed("freq", MGCLS.freq_hz) if with_list else {})).stacks["Q"]
    np.testing.assert_allclose(stack.freq_hz, effective)
    np.testing.assert_allclose(stack.width_hz, MGCLS.width_hz * (1 - 2 * np.abs(moved)))


@pytest.mark.parametrize(("kind", "unit"), [("FREQ", "Hz"), ("FREQ", "MHz"), ("WAVE", "m")])
def test_frequencies_in_a_table(kind, unit):
    keys, freq_hz = write(), BAND.freq_hz + 1e8 * (np.arange(24) > 9)
    values = {"Hz": freq_hz, "MHz": freq_hz / 1e6, "m": C / freq_hz}[unit]
    column = fits.Column("COORDS", "24D", unit, dim="(1,24)", array=values.reshape(1, -1, 1))
    set_cards("QUI", CTYPE3=f"{kind}-TAB", CUNIT3=unit, CRVAL3=1, CDELT3=1, PS3_0="WCS-TAB", PS3_1="COORDS")
    edit("QUI", lambda file: file.append(fits.BinTableHDU.from_columns([column], name="WCS-TAB")))
    observation = opened(keys)
    np.testing.assert_allclose(observation.freq_hz, freq_hz)
    np.testing.assert_allclose(observation.stacks["Q"].width_hz, STEP_HZ)
    assert "TAB" not in str(observation.grid.header())
