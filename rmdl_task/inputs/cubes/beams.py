"""Restoring beams: reading them, finding a common one, and smoothing to it.

Beams are arrays of major axis, minor axis and position angle in degrees, NaN where there is none.
"""

import re
import warnings

import numpy as np
from astropy import units

from ...errors import InputError
from ...faraday.band import FWHM_PER_SIGMA
from .image import Image
from .sky import SkyGrid

_STERADIANS_A_BEAM = np.pi / (4 * np.log(2)) * np.radians(1) ** 2  # for axes of 1 degree
_SAME_BEAM = 2e-3  # of the covariance
_OUTSIZED = 1.5  # times the usual beam; smoothing to more would cost over half of the independent beams


def _numbered_beams(image: Image, planes: int) -> np.ndarray | None:
    """DDFacet gives the beam of each channel as BMAJ0, BMIN0, BPA0, ..., beside a mean beam in BMAJ."""
    header = image.header
    numbers = sorted((key[4:] for key in header if re.fullmatch(r"BMAJ\d+", key)), key=int)
    if not numbers or (planes == 1 and len(numbers) > 1 and "BMAJ" in header):  # a whole-band image keeps the cards
        return None
    beams = np.array(
        [[header[f"BMAJ{n}"], header.get(f"BMIN{n}", header[f"BMAJ{n}"]), header.get(f"BPA{n}", 0)] for n in numbers],
        float,
    )
    if len(beams) == planes:
        return beams
    if (beams == beams[0]).all():
        return beams[:1]
    raise InputError(
        f"{image.path} has {planes} channels but beams for {len(beams)} (BMAJ{numbers[0]} to BMAJ{numbers[-1]}). "
        "Give the whole cube, or keep only the cards of the channels that are left."
    )


def read_beams(image: Image, stokes_plane: int) -> np.ndarray:
    """The beam of each channel, (channel, 3), in one plane of the Stokes axis."""
    planes, header = image.length(image.axes.spectral), image.header
    beams = np.full((planes, 3), np.nan)
    if image.beam_table is not None:
        rows = image.beam_table
        rows = rows[rows[:, 1] == stokes_plane] if len(set(rows[:, 1])) > 1 else rows
        if len(rows) not in (1, planes):
            raise InputError(
                f"{image.path} has {planes} channels but {len(rows)} rows in its BEAMS table. "
                "Cut the table as the cube was cut."
            )
        beams[:] = rows[np.argsort(rows[:, 0]), 2:]
    elif (numbered := _numbered_beams(image, planes)) is not None:
        beams[:] = numbered
    elif "BMAJ" in header or "CLEANBMJ" in header:
        major, minor, angle = ("BMAJ", "BMIN", "BPA") if "BMAJ" in header else ("CLEANBMJ", "CLEANBMN", "CLEANBPA")
        beams[:] = header[major], header.get(minor, header[major]), header.get(angle, 0)
    elif any("BMAJ" in line for line in header.get("HISTORY", [])):
        from radio_beam import Beam

        if beam := Beam.from_fits_history(header):
            beams[:] = beam.major.to_value("deg"), beam.minor.to_value("deg"), beam.pa.to_value("deg")
    beams[~(beams[:, :2] > 1e-12).all(1)] = np.nan
    return beams


def outsized(beams: np.ndarray, freq_hz: np.ndarray) -> np.ndarray:
    """Far larger than the rest, whether those are equal or shrink with frequency."""
    major = beams[:, 0]
    return major > _OUTSIZED * np.maximum(np.nanmedian(major), np.nanmedian(major * freq_hz) / freq_hz)


def covariance_deg2(beams: np.ndarray) -> np.ndarray:
    """In degrees east and north."""
    major, minor, angle = beams[..., 0] / FWHM_PER_SIGMA, beams[..., 1] / FWHM_PER_SIGMA, np.radians(beams[..., 2])
    axes = np.stack(
        [
            np.stack([major * np.sin(angle), major * np.cos(angle)], -1),
            np.stack([minor * np.cos(angle), -minor * np.sin(angle)], -1),
        ],
        -1,
    )
    return axes @ axes.swapaxes(-1, -2)


def covariance_pixels2(beam: np.ndarray, grid: SkyGrid) -> np.ndarray:
    """In pixels along x and y, at the centre of the grid."""
    to_pixels = np.linalg.inv(grid.east_north_deg())
    return to_pixels @ covariance_deg2(beam) @ to_pixels.T


def differs(beams: np.ndarray, common: np.ndarray) -> np.ndarray:
    target = covariance_deg2(common)
    return np.abs(covariance_deg2(beams) - target).max((-1, -2)) > _SAME_BEAM * np.linalg.eigvalsh(target)[0]


def common_beam(beams: np.ndarray) -> np.ndarray:
    """The smallest beam to which all of these can be smoothed."""
    largest = beams[(beams[:, 0] * beams[:, 1]).argmax()]
    if not differs(beams, largest).any():
        return largest
    from radio_beam import Beams
    from radio_beam.utils import BeamError

    major, minor, angle = np.unique(beams, axis=0).T * units.deg
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            beam = Beams(
                major=np.maximum(major, minor).to("arcsec"), minor=np.minimum(major, minor).to("arcsec"), pa=angle
            ).common_beam()
    except BeamError:
        # Its iteration can fail on nearly equal beams. A circle round the longest axis always holds them all.
        return np.array([beams[:, :2].max(), beams[:, :2].max(), 0.0])
    return np.array([beam.major.to_value("deg"), beam.minor.to_value("deg"), beam.pa.to_value("deg")])


def holds(larger: np.ndarray, beam: np.ndarray) -> bool:
    """Whether `beam` can be smoothed to `larger`, to the precision with which people copy a beam."""
    own = covariance_deg2(beam)
    return bool(np.linalg.eigvalsh(covariance_deg2(larger) - own)[0] >= -_SAME_BEAM * np.linalg.eigvalsh(own)[1])


def beam_text(beam: np.ndarray) -> str:
    return f"{3600 * beam[0]:.4g} x {3600 * beam[1]:.4g} arcsec at {beam[2]:.4g} deg"


def area_ratio(larger: np.ndarray, beam: np.ndarray) -> float:
    return float(larger[0] * larger[1] / (beam[0] * beam[1]))


def jansky_per_beam(unit: str, beams: np.ndarray, freq_hz: np.ndarray | float, grid: SkyGrid) -> np.ndarray:
    """For each of `beams`, what 1 of this unit is in Jy/beam. It is 1 for a unit that is not known."""
    area = _STERADIANS_A_BEAM * beams[:, 0] * beams[:, 1] * units.sr
    if unit == "K":
        return np.asarray(units.K.to(units.Jy, 1.0, units.brightness_temperature(freq_hz * units.Hz, area)))
    if unit == "MJy/sr":
        return 1e6 * area.value
    return area.value / np.radians(grid.pixel_deg) ** 2 if unit == "Jy/pixel" else np.ones(len(beams))


def convolve(plane: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """With a Gaussian of unit sum and this covariance in pixels.

    It is done in the Fourier plane, where a kernel narrower than a pixel is still exact.
    """
    from scipy import fft

    reach = int(5 * np.sqrt(max(kernel.diagonal().max(), 0))) + 2
    size = [fft.next_fast_len(length + reach, real=True) for length in plane.shape]
    ky, kx = fft.fftfreq(size[0]).astype(np.float32)[:, None], fft.rfftfreq(size[1]).astype(np.float32)
    (xx, xy), (_, yy) = (-2 * np.pi**2 * kernel).astype(np.float32)
    taper = np.exp(np.clip(xx * kx**2 + 2 * xy * kx * ky + yy * ky**2, -40, 0))
    spectrum = fft.rfft2(plane, size)
    spectrum *= taper
    return fft.irfft2(spectrum, size, overwrite_x=True)[: plane.shape[0], : plane.shape[1]]


def smooth(plane: np.ndarray, beam: np.ndarray, common: np.ndarray, grid: SkyGrid, per_beam: bool) -> np.ndarray:
    """From `beam` to `common`. Blanks stay blank, and their neighbours are means over what is left."""
    kernel, valid = covariance_pixels2(common, grid) - covariance_pixels2(beam, grid), np.isfinite(plane)
    cover = np.where(valid, convolve(valid.astype(np.float32), kernel), np.nan)
    return (area_ratio(common, beam) if per_beam else 1.0) * convolve(np.where(valid, plane, 0), kernel) / cover
