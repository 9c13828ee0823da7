"""Blended and resolved sources in a source list, on skies whose truth is known."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.table import Table
from fields import run
from signals import component, noise
from test_source_list import BAND, BAND_NOISE, BEAM, SIGMA, beam_noise, extracted, table, write

from rmdl_task.driver.files import open_source
from rmdl_task.faraday.flags import Flag
from rmdl_task.inputs.source_list import listed as listed_module
from rmdl_task.inputs.source_list.extraction import extract
from rmdl_task.parset.reader import read_settings
from rmdl_task.tools.mock_cubes import PIXEL_DEG

CELL, BEAM_ARCSEC = 40, 3600 * BEAM * PIXEL_DEG


class Blob(NamedTuple):
    """A source. Lengths are in beams, and its major axis lies along its scene's real axis."""

    offset: complex = 0
    snr_i: float = 400
    snr: float = 30
    listed: bool = True
    major: float = 0
    minor: float = 0
    rm: float | None = None
    misplaced: complex = 0  # in the list


class Sky:
    """Scenes in cells of the image, each turned at random. Arrays have an entry for each listed source."""

    def __init__(self, scenes, seed=0, beams=None):
        rng, side = np.random.default_rng(seed), int(np.ceil(len(scenes) ** 0.5))
        size, rows = side * CELL, []
        self.polarisation, self.total = beam_noise(rng, size), beam_noise(rng, size).real
        # The variances of each channel's beam along x and y.
        wide, high = (np.full((2, 1), BEAM) if beams is None else beams)[..., None, None] ** 2 / 5.545
        for number, scene in enumerate(scenes):
            corner, turn = CELL * np.array(divmod(number, side)), np.exp(2j * np.pi * rng.random())
            box, (y, x) = np.s_[:, corner[0] : corner[0] + CELL, corner[1] : corner[1] + CELL], np.indices((CELL,) * 2)
            middle = (CELL / 2 + rng.random(2)) @ [1, 1j]
            for blob in scene:
                at, (major, minor) = middle + BEAM * blob.offset * turn, (BEAM * np.array(blob[4:6])) ** 2 / 5.545
                xx = wide + major * turn.real**2 + minor * turn.imag**2
                yy = high + major * turn.imag**2 + minor * turn.real**2
                xy, dx, dy = (major - minor) * turn.real * turn.imag, x - at.real, y - at.imag
                exponent = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / (xx * yy - xy**2)
                image = np.exp(-exponent / 2) * np.sqrt(wide * high / (xx * yy - xy**2))
                rm = rng.uniform(-200, 200) if blob.rm is None else blob.rm
                spectrum = blob.snr * BAND_NOISE * np.exp(2j * (rng.uniform(0, 3) + rm * BAND.lambda_sq_m2))
                self.polarisation[box] += spectrum[:, None, None] * image
                self.total[box] += blob.snr_i * BAND_NOISE * image
                where, angle_deg = at + BEAM * blob.misplaced + corner @ [1j, 1], np.degrees(np.angle(turn)) - 90
                rows += [(where, spectrum, blob.snr_i * BAND_NOISE, angle_deg, *blob[4:6], number)] * blob.listed
        self.at, self.spectra, self.flux, self.angle_deg, self.major, self.minor, self.scene = map(
            np.array, zip(*rows, strict=True)
        )

    def write(self, with_total=True, cards=None, **columns):
        keys = write(self.polarisation, self.total if with_total else None, self.at.real, self.at.imag, **cards or {})
        listed = Table.read("list.csv")
        listed.update(Table(columns))
        listed.write("list.csv", overwrite=True)
        return keys | {"field_calibration": "none"}

    def extract(self, keys):
        """Sets the errors of Q + iU in sigma, each spectrum's worst over all RMs, I over the truth, and the details."""
        values, source = extracted(**keys)
        self.scores = (values[:, 0] + 1j * values[:, 1] - self.spectra) / values[:, 2]
        turns = np.exp(-2j * np.outer(BAND.lambda_sq_m2, np.arange(-1500, 1500, 20)))
        self.worst, self.sigma = np.abs(self.scores @ turns).max(1) / len(BAND) ** 0.5, values[:, 2].mean(1) / SIGMA
        self.ratio, self.details = values[:, 3].mean(1) / self.flux.clip(1e-30), source.details
        self.blended = source.details["extraction_flags"] & Flag.BLENDED > 0
        return self


def test_pairs_chains_and_crowds_are_separated_with_the_errors_that_this_gives():
    rng = np.random.default_rng(0)
    pairs = [[Blob(), Blob(apart, 1000, 80)] for apart in [0.45] * 8 + [0.7, 1, 1.5]]
    chain = [Blob(0.8 * step) for step in range(-4, 5)]
    crowd = [Blob(1.3 * (x + 1j * y) + 0.15 * noise(rng, 1)[0]) for x in range(-2, 3) for y in range(-2, 3)]
    misplaced = [Blob(misplaced=0.1j), Blob(1, 3000, 300, misplaced=0.08)]
    sky = Sky([*pairs, chain, crowd, misplaced])
    sky.polarisation += 40 * BAND_NOISE * component(BAND, 10)[..., None] * np.linspace(-1, 2, 4 * CELL)
    sky.extract(sky.write())
    assert not sky.blended.any() and sky.worst.max() < 5 and not sky.details["unlisted_neighbours"].any()
    np.testing.assert_allclose(sky.ratio, 1, atol=0.03)
    close = sky.scene < 8
    assert (
        sky.scores[close].std() / 2**0.5 == pytest.approx(1, abs=0.1) and (sky.details["neighbours"][close] == 1).all()
    )
    # No estimate can do better in noise that is shaped like the beam.
    assert 1 < np.median(sky.sigma[close]) * (1 - 16 ** (-2 * 0.45**2)) ** 0.5 < 1.3


@pytest.mark.parametrize("with_total", [True, False])
def test_neighbours_that_are_not_listed_are_found_and_fitted(with_total):
    scenes = [
        [Blob(snr=0), Blob(1.5, 20_000, 1000, False)],
        [Blob(snr=0), Blob(1.1, 0, 60, False)],  # it shows in polarisation alone
        [Blob(), Blob(1.1, 0, 200, False, rm=1100)],  # far beyond the depths of diffuse emission
        [Blob(), Blob(1.3, 1000, 100, False), Blob(-1 + 1j, 2000, 200, False)],
        [Blob(), Blob(1.8, 3000, 300, False, 1.2, 0.8)],
        *[[Blob(snr=snr, snr_i=15 * snr)] for snr in (0, 5, 30, 3000)],
    ]
    sky = Sky(scenes, 1)
    sky.extract(sky.write(with_total))
    assert list(sky.details["unlisted_neighbours"]) == [1, 1, 1, 2, 1, 0, 0, 0, 0]
    assert not sky.blended.any() and sky.worst.max() < 5 and sky.sigma.max() < 1.3


def test_only_what_cannot_be_separated_is_flagged():
    scenes = [
        [Blob(), Blob(0.25)],
        [Blob(), Blob(0, 0, 0)],  # one source, listed twice
        [Blob(), Blob(0.6, 600, 60, False)],
        [Blob(0, 0, 0), Blob(0.6, listed=False), Blob(-0.6, listed=False)],  # listed between its lobes
        [Blob(), *(Blob(step, listed=False) for step in (-1, -0.5, 0.5, 1))],  # a jet
        [Blob(snr=0), Blob(0.8, 80_000, 4000)],
    ]
    sky = Sky(scenes, 2)
    sky.extract(sky.write())
    assert list(sky.blended) == [True] * 8 + [False]
    np.testing.assert_allclose(sky.ratio[:3], [2, 2, 1], rtol=0.02)
    assert sky.worst[7] < 3 and sky.details["confusion"][7] > 5


def test_blends_are_separated_under_a_long_beam_that_shrinks_and_beside_blanks():
    beams = np.outer([5.0, 3.2], BAND.freq_hz[0] / BAND.freq_hz)
    cards = {f"BPA{n}": 90.0 for n in range(len(BAND))}
    for key, widths in zip(("BMAJ", "BMIN"), beams, strict=True):
        cards |= {f"{key}{n}": width * PIXEL_DEG for n, width in enumerate(widths)}
    sky = Sky([[Blob(), Blob(1.1, 1000, 100)]] * 3 + [[Blob(), Blob(1.7, 3000, 300, False)]], 3, beams)
    sky.polarisation[:10, :11] = sky.total[:10, :11] = sky.total[:, :, :8] = np.nan  # as a primary beam's cut moves
    sky.extract(sky.write(cards=cards))
    assert not sky.blended.any() and sky.worst.max() < 5 and sky.details["unlisted_neighbours"][-1] == 1
    np.testing.assert_allclose(sky.ratio, 1, atol=0.03)


def test_the_errors_of_sources_whose_rings_are_on_one_side():
    """The plane is then extrapolated, and the few probes leave each channel's own variance uncertain."""
    sky = Sky([[Blob()]] * 25, 4)
    sky.polarisation[..., np.arange(5 * CELL) % CELL < CELL / 2 - 2] = np.nan
    sky.extract(sky.write(with_total=False))
    assert sky.scores.std() / 2**0.5 == pytest.approx(1, abs=0.07)
    assert (sky.details["extraction_flags"] == Flag.EDGE).all()


def finder_columns(sky, finder):
    """As it would list these sources, from an image whose beam is 0.6 times as wide."""
    own = BEAM_ARCSEC * np.array([sky.major, sky.minor])
    fitted, angle, beam = np.hypot(own, 0.6 * BEAM_ARCSEC), sky.angle_deg, 0 * sky.major + 0.6 * BEAM_ARCSEC
    titles, values = {
        "Selavy": (
            "maj_axis min_axis pos_ang maj_axis_err maj_axis_deconv min_axis_deconv pos_ang_deconv",
            [*fitted, angle, beam / 100, *own, angle],
        ),
        "PyBDSF": (
            "Maj E_Maj Min PA DC_Maj DC_Min DC_PA",
            [*np.insert(fitted, 1, beam / 100, 0) / 3600, angle, *own / 3600, angle],
        ),
        "Aegean": ("a err_a b pa psf_a psf_b psf_pa", [fitted[0], beam / 100, fitted[1], angle, beam, beam, 0 * beam]),
        "plain": ("major(arcmin) minor(arcmin) pa", [*np.hypot(own, BEAM_ARCSEC) / 60, angle]),
        "columns": ("long short turn", [*own / 60, angle]),
    }[finder]
    return dict(zip(titles.split(), values, strict=True))


@pytest.mark.parametrize("finder", ["Selavy", "PyBDSF", "Aegean", "plain", "columns"])
def test_a_listed_shape_gives_the_total_flux_where_the_cubes_alone_could_not(finder):
    sky = Sky([[Blob(snr=12, major=major, minor=minor)] for major, minor in ((0, 0), (1, 0.8), (2, 0.3))], 5)
    columns = ["dc_maj(arcmin)=long", "dc_min(arcmin)=short", "dc_pa=turn"] if finder == "columns" else None
    keys = sky.write(with_total=False, **finder_columns(sky, finder)) | ({"columns": columns} if columns else {})
    values, source = extracted(**keys)
    expected = np.sqrt((1 + sky.major**2 / 1.25) * (1 + sky.minor**2 / 1.25))
    np.testing.assert_allclose(source.details["area_ratio"], expected, rtol=0.02)
    assert list(source.details["flux_type"][1:]) == [b"Integrated"] * 2 and not source.details["extraction_flags"].any()
    scores = (values[:, 0] + 1j * values[:, 1] - sky.spectra) / values[:, 2]
    assert np.abs((scores * np.exp(-1j * np.angle(sky.spectra))).sum(1)).max() < 3.5 * len(BAND) ** 0.5


@pytest.mark.parametrize("frame", ["icrs", "galactic"])
def test_position_angles_count_from_the_north_of_the_lists_frame(frame):
    sky = Sky([[Blob(major=2)]], 6)
    keys, listed = sky.write(), Table.read("list.csv")
    where = SkyCoord(listed["ra"], listed["dec"], unit="deg")
    own = where.transform_to(frame)
    along = where.directional_offset_by(sky.angle_deg * where.ra.unit, 1e-3 * where.ra.unit).transform_to(frame)
    columns = [own.spherical.lon.deg, own.spherical.lat.deg, [2 * BEAM_ARCSEC], [0], own.position_angle(along).deg]
    titles = ["ra", "dec"] if frame == "icrs" else ["glon", "glat"]
    Table(columns, names=[*titles, "dc_maj", "dc_min", "dc_pa"]).write("list.csv", overwrite=True)
    listed = extracted(**keys)[1].listed
    (gaussian,) = extract(listed.group(np.array([0])))[0].gaussians
    assert not gaussian["refitted"] and gaussian["shape"].any()


def test_listed_sizes_are_checked_against_stokes_i():
    blobs = [Blob(snr_i=12, snr=0), Blob(), Blob(snr_i=1000, major=1, minor=0.6), Blob(snr_i=1000, major=1.5, minor=1)]
    sky = Sky([*([blob] for blob in blobs), [Blob(major=1, minor=0.7), Blob(1.5, 2000, 150, True, 1.2, 0.5)]], 7)
    # The first size is noise. The next three are from images of other resolutions, taken for that of the cubes.
    major, minor = np.hypot(1, [[0.9, 1.2, 1.6, 0, 1, 1.2], [0.3, 1.2, 1.3, 0, 0.7, 0.5]]) * BEAM_ARCSEC
    sky.extract(sky.write(maj=major, min=minor, pa=sky.angle_deg))
    assert list(sky.details["area_ratio"] > 1) == [False, False, True, True, True, True] and not sky.blended.any()
    np.testing.assert_allclose(sky.ratio[1:], 1, atol=0.03)
    assert sky.worst.max() < 5


def test_rows_do_not_depend_on_the_groups_or_the_region(monkeypatch):
    scenes = [[Blob()], [Blob(), Blob(0.8), Blob(-2j, 900, 90, False)], [Blob(major=1, minor=1)], [Blob(), Blob(1.2)]]
    sky = Sky(scenes, 8)
    whole = extracted(**(keys := sky.write()))[0]
    x, y = round(sky.at[1].real), round(sky.at[1].imag)
    cut = open_source(read_settings(None, keys | {"region": [x - 1, y - 1, x + 1, y + 1]}), Path("scratch"))[0]
    monkeypatch.setattr(listed_module, "_GROUP_SOURCES", 1)
    np.testing.assert_allclose(extracted(**keys)[0], whole, atol=1e-3 * SIGMA)
    np.testing.assert_allclose(cut.spectra[1].values, whole[1], atol=1e-3 * SIGMA)


def test_the_tables_tell_what_was_fitted():
    sky = Sky([[Blob(snr=0), Blob(1.5, 20_000, 1000, False)], [Blob(rm=40, major=1, minor=1), Blob(1.2, rm=-25)]], 9)
    products = run(**sky.write(dc_maj=BEAM_ARCSEC * sky.major), catalogue=True)
    rows = table(products)
    np.testing.assert_allclose(rows["unet_rm"], [np.nan, 40, -25], atol=5)
    assert list(rows["neighbours"]) == [1, 1, 1] and list(rows["unlisted_neighbours"]) == [1, 0, 0]
    assert list(table(products, "catalogue")["flux_type"]) == [
        "Gaussian fit - Peak",
        "Integrated",
        "Gaussian fit - Peak",
    ]
