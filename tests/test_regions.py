"""Region files as DS9, CARTA and CASA save them, as areas and as masks; and `smooth_beam`."""

from pathlib import Path

import numpy as np
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.wcs import WCS
from fields import BAND, FLUX, SIGMA, X, Y, assert_source, point_source, refusal, run, set_cards, write
from scipy import ndimage
from signals import noise

from rmdl_task import InputError
from rmdl_task.imaging.blocks import Block
from rmdl_task.inputs.cubes.sky import SkyGrid
from rmdl_task.inputs.region_areas import read_areas
from rmdl_task.parset import values
from rmdl_task.tools.mock_cubes import mock_header

GRID = SkyGrid(WCS(mock_header(BAND, "Q", (60, 60))).celestial, (60, 60))  # with pixels of 4 arcsec
ROWS, COLUMNS = np.indices(GRID.shape)
CENTRE = GRID.wcs.pixel_to_world(25, 32)
EAST, NORTH = 25 - COLUMNS, ROWS - 32
DISC, HOLE = np.hypot(EAST, NORTH) < 10.3, np.hypot(EAST, NORTH) < 4.3
BOX = (abs(EAST) < 10.5) & (abs(NORTH) < 5.5)
# Its major axis is 30 degrees east of north.
ELLIPSE = np.hypot((0.5 * EAST + 0.75**0.5 * NORTH) / 14.2, (0.75**0.5 * EAST - 0.5 * NORTH) / 5.1) < 1
TIP = GRID.wcs.pixel_to_world(25 - 0.5, 32 + 0.75**0.5)
GALACTIC_DEG = CENTRE.galactic.position_angle(TIP.galactic).deg  # of the same axis
CARTA = 'linewidth=2, linestyle=-, symsize=1, color=2EE6D6, font=Helvetica, usetex=false, label="Relic, [A]\'s"'


def at(frame, unit="", pixel=None):
    where = (CENTRE if pixel is None else GRID.wcs.pixel_to_world(*pixel)).transform_to(frame, False).spherical
    return f"{where.lon.deg:.8f}{unit}, {where.lat.deg:.8f}{unit}"


def sexagesimal(separator):
    dec = CENTRE.dec.to_string(sep=separator, precision=4)
    return f"{CENTRE.ra.to_string(units.hour, sep=':', precision=5)}, {dec}"


def areas(text, ending):
    Path(f"r.{ending}").write_text(text, encoding="utf-8")
    return read_areas(Path(f"r.{ending}"), "apertures", GRID)


def pixels(area):
    return area.covers(Block(slice(0, 60), slice(0, 60)))


def test_a_crtf_box_follows_the_axes_of_its_own_frame():
    centre, where = CENTRE.galactic, GRID.wcs.pixel_to_world(COLUMNS, ROWS).galactic
    corners = (f"[{centre.l.deg + side * 0.0121}deg, {centre.b.deg + side * 0.0052}deg]" for side in (-1, 1))
    (area,) = areas(f"box[{', '.join(corners)}] coord=GALACTIC", "crtf")
    inside = (abs(where.l.deg - centre.l.deg) < 0.0121) & (abs(where.b.deg - centre.b.deg) < 0.0052)
    np.testing.assert_array_equal(pixels(area), inside)


CORNERS = [(14.5, 26.5), (35.5, 26.5), (35.5, 37.5), (14.5, 37.5)]
FORMS = {
    "image": ("reg", "image\ncircle(26,33,10.3)", DISC),
    "physical, with Windows' marks": ("reg", "\ufeffphysical\r\ncircle(26,33,10.3)\r\n", DISC),
    "no frame": ("reg", "circle 26 33 10.3", DISC),
    "sexagesimal": ("reg", f'fk5;circle({sexagesimal(":")},41.2")', DISC),
    "galactic": ("reg", f'galactic\ncircle({at("galactic")},41.2")', DISC),
    "B1950": ("reg", f'fk4\ncircle({at("fk4")},41.2")', DISC),
    "ellipse": ("reg", f'icrs\nellipse({at("icrs")},56.8",20.4",120)', ELLIPSE),
    "Galactic ellipse": ("reg", f'galactic\nellipse({at("galactic")},56.8",20.4",{GALACTIC_DEG + 90})', ELLIPSE),
    "annulus": ("reg", "image\nannulus(26,33,4.3,10.3)", DISC & ~HOLE),
    "excluded first": ("reg", "image\n-circle(26,33,4.3)\ncircle(26,33,10.3)", DISC & ~HOLE),
    "only excluded": ("reg", "image\n-circle(26,33,4.3)", ~HOLE),
    "polygon": ("reg", f"fk5\npolygon({','.join(at('fk5', '', corner) for corner in CORNERS)})", BOX),
    "beside labels": ("reg", "image\n# text(5,5) text={A}\nline(1,1,9,9)\nbox(26,33,21,11,0)", BOX),
    "CARTA's lines and text": (
        "reg",
        f"icrs\npolyline({at('icrs')}, {at('icrs')}, 1, 2)\n# text({at('icrs')}) text={{A; b}}\n# polyline(1,2,3,4)\n"
        f'ruler(1,2,3,4)\ntext 1 2 {{b}}\ncircle({at("icrs")}, 41.2") # color=#2EE6D6 font="helvetica 10 normal"',
        DISC,
    ),
    "CARTA's lines in CRTF": (
        "crtf",
        "polyline [[1pix, 2pix], [3pix, 4pix]]\nann polyline [[1pix, 2pix], [3pix, 4pix]] linewidth=2\n"
        'ann text [[1pix, 2pix], "a = b"] font=Helvetica\ncircle[[25pix, 32pix], 10.3pix]',
        DISC,
    ),
    "annulus from 0": ("reg", f'icrs\nannulus({at("icrs")},0.000",41.2")', DISC),
    "ellipses from 0": ("reg", "image\nellipse(26,33,0,0,14.2,5.1,120)", ELLIPSE),
    "boxes from 0": ("reg", "image\nbox(26,33,0,0,21,11,0)", BOX),
    "CASA's annulus from 0": ("crtf", "annulus[[25pix, 32pix], [0pix, 10.3pix]]", DISC),
    "composite": ("reg", "image\n# composite(1,1,0) || composite=1\nline(1,1,2,2) ||\ncircle(26,33,10.3) ||", DISC),
    "point": ("reg", "image\npoint(26.2,32.9) # point=cross", (EAST == 0) & (NORTH == 0)),
    "CASA": ("crtf", f"#CRTFv0\ncircle [[{sexagesimal('.')}], 41.2arcsec] coord=J2000, corr=[I]", DISC),
    "CASA's own frame": ("crtf", f"circle[[{at('fk5', 'deg')}], 41.2arcsec]", DISC),
    "CASA in pixels": ("crtf", "global coord=J2000\ncircle[[25pix, 32pix], 10.3pix]", DISC),
    "CASA's box": ("crtf", f"box[[{at('fk5', 'deg', CORNERS[0])}], [{at('fk5', 'deg', CORNERS[2])}]] coord=J2000", BOX),
    "CASA's order": ("crtf", "-circle[[25pix,32pix],9pix]\nbox[[14.5pix,26.5pix],[35.5pix,37.5pix]]", BOX),
    "CASA's hole": ("crtf", "circle[[25pix,32pix],10.3pix]\n-circle[[25pix,32pix],4.3pix]", DISC & ~HOLE),
    "annotation": ("crtf", "ann circle[[5pix,5pix],3pix]\nannulus[[25pix,32pix],[4.3pix,10.3pix]]", DISC & ~HOLE),
    "CARTA's box": ("crtf", f"centerbox [[{at('icrs', 'deg')}], [84arcsec, 44arcsec]] coord=ICRS, {CARTA}", BOX),
    "CARTA's ellipse": (
        "crtf",
        f"ellipse [[{at('icrs', 'deg')}], [56.8arcsec, 20.4arcsec], 30deg] coord=ICRS",
        ELLIPSE,
    ),
    "ellipse in pixels": ("crtf", "ellipse [[25pix, 32pix], [14.2pix, 5.1pix], 30deg]", ELLIPSE),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_covers_its_pixels(form):
    ending, text, expected = FORMS[form]
    (area,) = areas(text, ending)
    np.testing.assert_array_equal(pixels(area), expected)


def test_each_ring_of_an_annulus_from_0_is_a_region():
    disc, ring = areas("image\nannulus(26,33,0,4.3,10.3)", "reg")
    np.testing.assert_array_equal([pixels(disc), pixels(ring)], [HOLE, DISC & ~HOLE])


def test_names_stay_as_they_were_typed():
    texts = ["text={007}", "", "text={\u03b1; b}", 'text="007"']
    found = areas("image\n" + "".join(f"circle(9,9,3) # color=red {text}\n" for text in texts), "reg")
    assert [area.name for area in found] == ["007", "2", "\u03b1; b", "007"]
    assert areas(FORMS["CARTA's box"][1], "crtf")[0].name == "Relic, [A]'s"


def test_the_cells_of_a_panda_share_out_its_pixels():
    found = areas("image\npanda(26,33,0,360,8,0,10.3,2) # text={halo}", "reg")
    np.testing.assert_array_equal(sum(pixels(area).astype(int) for area in found), DISC)
    assert [area.name for area in found] == ["halo"] * 16
    np.testing.assert_array_equal(
        pixels(found[5]), DISC & (np.hypot(EAST, NORTH) > 5.15) & (EAST >= 0) & (NORTH > EAST)
    )
    assert found[5].position_angle_deg == pytest.approx(22.5, abs=0.02)


@pytest.mark.parametrize(
    ("shape", "inside"),
    [
        (f'fk5; panda({at("fk5")},100,170,1,0,41.2",1)', DISC & (abs(np.angle(NORTH + 1j * EAST, True) - 45) < 35)),
        ("image; epanda(26,33,1,179,1,0,0,14.2,5.1,1,120)", ELLIPSE & (0.75**0.5 * EAST > 0.5 * NORTH + 0.1)),
        ("image; bpanda(26,33,269,91,1,0,0,21,11,1,0)", BOX & (EAST <= 0)),
        ("image; box(26,33,21,11,0); -panda(26,33,269,91,1,0,40,1)", BOX & (EAST > 0)),
    ],
)
def test_sectors(shape, inside):
    (area,) = areas(shape, "reg")
    assert (pixels(area) != inside).sum() <= 2  # the apex, and a pixel on a cut


def test_regions_without_an_image_hold_positions_on_the_sky():
    Path("r.reg").write_text(f'galactic\nellipse({at("galactic")},56.8",20.4",{GALACTIC_DEG + 90})\ncircle(0,90,40)')
    ellipse, cap = read_areas(Path("r.reg"), "apertures", None)
    np.testing.assert_array_equal(ellipse.holds(GRID.position(COLUMNS.ravel(), ROWS.ravel())), ELLIPSE.ravel())
    assert list(cap.holds(SkyCoord([10, 200, 0], [50.1, 49.9, -90], unit="deg", frame="galactic"))) == [1, 0, 0]


def test_the_far_side_of_the_sky_is_off_the_image():
    opposite = SkyCoord(CENTRE.ra + 180 * units.deg, -CENTRE.dec)
    (area,) = areas(f'fk5\ncircle({opposite.ra.deg},{opposite.dec.deg},40")', "reg")
    assert area.bounds(Block(slice(0, 60), slice(0, 60))) is None


@pytest.mark.parametrize(
    ("ending", "text", "cause"),
    [
        ("reg", "image\npanda(26,33,0,360,4,2,9)", "8 numbers"),
        ("reg", "image\npanda(26,33,0,360,0,2,9,1)", "cells"),
        ("reg", "# Region file format: DS9\nfk5\n", "no regions"),
        ("reg", "image\nline(1,1,9,9)", "no area"),
        ("reg", "image\ncircle(26,33)", "region file"),
        ("reg", "image\ncircle(nan,50,10)", r"circle\(nan,50,10\).*finite"),
        ("reg", "image\npolygon(1,1,9,9,1,inf)", "finite"),
        ("reg", "image\ncircle(5,5,1e300)", "finite"),
        ("reg", "image\ncircle(5,5,-3)", "positive"),
        ("reg", "fk5\ncircle(10,95,3)", "circle"),
        ("crtf", "circle[[nanpix,32pix],10pix]", "finite"),
        ("crtf", "circle[[25pix,32pix],10arcsec]", "mixes pixels"),
    ],
)
def test_what_cannot_be_read_is_refused(ending, text, cause):
    with pytest.raises(InputError, match=cause):
        areas(text, ending)


def test_a_region_file_is_a_mask_in_the_pixels_of_the_whole_image():
    Path("m.reg").write_text(f"image\nbox({X + 1},{Y + 1},5,3,0)\n")
    found = run(**write(), mask="m.reg", region=[10, 5, 30, 20])
    assert np.isfinite(found["snr"]).sum() == 15
    assert_source(found, (Y - 5, X - 10))


@pytest.mark.parametrize("stated", [False, True])
def test_smooth_beam_keeps_the_flux_and_the_noise(stated):
    shape, rng = (100, 100), np.random.default_rng(0)
    source = point_source(shape=shape)[0] - SIGMA * noise(np.random.default_rng(3), len(BAND), *shape)
    grain = ndimage.gaussian_filter(noise(rng, len(BAND), *shape), 0.9, mode="wrap", axes=(1, 2))
    grain *= 0.05 * SIGMA / grain.real.std()
    np.savetxt("noise.txt", np.full(len(BAND), 0.05 * SIGMA))
    found = run(**write(source + grain), smooth_beam="[24arcsec, 20arcsec, 30deg]", noise_file="noise.txt" * stated)
    assert [found.header("snr")[key] for key in ("BMAJ", "BMIN", "BPA")] == pytest.approx([24 / 3600, 20 / 3600, 30])
    assert found["unet_pol_int"][Y, X] == pytest.approx(FLUX, rel=0.01)
    # Noise that is correlated as the beam of 12 arcsec is, falls with each axis, and then rises with the beam's area.
    expected = 0.05 * SIGMA / len(BAND) ** 0.5 * (24 * 20 / 144) / ((2 * 4 - 1) * (2 * 400 / 144 - 1)) ** 0.25
    assert np.median(found["noise"]) == pytest.approx(expected, rel=0.06)
    assert found["noise"][-1, 50] > 1.2 * found["noise"][-10, 50]
    assert np.mean(np.isfinite(found["unet_rm"][35:])) < 0.003


def test_a_beam_that_cannot_be_reached_is_refused():
    keys = write()
    assert "smaller in some direction than the data's common beam of 12 x 12" in refusal(**keys, smooth_beam="20 x 10")
    set_cards("QUI", BMAJ=0, BMIN=0)
    assert "no beam" in refusal(**keys, smooth_beam=20)


def test_beams_are_read_as_they_are_typed():
    for text in ("30", "30arcsec", '30"', "0.5 arcmin", "0.5'", "[30, 30, 0]", "['30arcsec', '30arcsec', '0deg']"):
        assert values.beam(text) == (30, 30, 0), text
    assert values.beam('30" x 20", -15') == values.beam("30 20 arcsec -15deg") == (30, 20, -15)
    for text in ("12,5", "10 20", "-3", "30 pix", "30, 20, 10, 5", "30 20 5arcsec"):
        with pytest.raises(ValueError, match="FWHM"):
            values.beam(text)
