"""Restoring beams: reading them, and the units that depend on them.

Beams are arrays of major axis, minor axis and position angle in degrees, NaN where there is none.
"""

import re

import numpy as np
from astropy import units

from ...errors import InputError
from .image import Image
from .sky import SkyGrid

_STERADIANS_PER_BEAM = np.pi / (4 * np.log(2)) * np.radians(1) ** 2  # for axes of 1 degree
_BEAM_PIXELS = (0.1, 200.0)  # imagers choose 2 to 10; this leaves room for images that were smoothed or regridded
_OUTSIZED = 1.5  # times the usual beam; smoothing to more would cost over half of the independent beams


def _numbered_beams(image: Image, planes: int) -> np.ndarray | None:
    """Reads DDFacet's beams (channel, 3) from BMAJ0, BMIN0, BPA0, ..., which stand beside a mean beam in BMAJ."""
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
    """Reads the beam of each channel, (channel, 3), in one plane of the Stokes axis."""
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
    """Returns a mask (channel) of the beams far larger than the rest, which may shrink with frequency."""
    major = beams[:, 0]
    return major > _OUTSIZED * np.maximum(np.nanmedian(major), np.nanmedian(major * freq_hz) / freq_hz)


def check_size(beams: np.ndarray, grid: SkyGrid) -> None:
    """Raises `InputError` for a beam that no image with these pixels has, as one in arcsec or radians would seem."""
    pixels = beams[:, :2] / grid.pixel_deg if grid.on_sky else np.ones((1, 2))
    if (wrong := ((pixels < _BEAM_PIXELS[0]) | (pixels > _BEAM_PIXELS[1])).any(1)).any():
        major, minor, _ = beams[wrong][0]
        raise InputError(
            f"The images state a beam of {major:.4g} x {minor:.4g} degrees, with pixels of {3600 * grid.pixel_deg:.4g} "
            f"arcsec. It must be from {_BEAM_PIXELS[0]:g} to {_BEAM_PIXELS[1]:g} pixels wide. Give BMAJ and BMIN in "
            "degrees; or, if they are right, regrid the images to larger pixels."
        )


def beam_text(beam: np.ndarray) -> str:
    """Describes a beam (3) for a message, in arcsec."""
    return f"{3600 * beam[0]:.4g} x {3600 * beam[1]:.4g} arcsec at {beam[2]:.4g} deg"


def jansky_per_beam(unit: str, beams: np.ndarray, freq_hz: np.ndarray | float, grid: SkyGrid) -> np.ndarray:
    """Computes the factor from an image's unit to Jy/beam.

    Args:
        unit: One of `FLUX_UNITS`. Any other gives 1.
        beams: (channel, 3), in degrees.
        freq_hz: (channel), or one frequency. It matters only for K.
        grid: The image's pixels. They matter only for Jy/pixel.

    Returns:
        (channel).
    """
    area = _STERADIANS_PER_BEAM * beams[:, 0] * beams[:, 1] * units.sr
    if unit == "K":
        return np.asarray(units.K.to(units.Jy, 1.0, units.brightness_temperature(freq_hz * units.Hz, area)))
    if unit == "MJy/sr":
        return 1e6 * area.value
    return area.value / np.radians(grid.pixel_deg) ** 2 if unit == "Jy/pixel" else np.ones(len(beams))
