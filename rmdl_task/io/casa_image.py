"""CASA images, read without CASA through spectral-cube."""

import warnings
from pathlib import Path

import numpy as np
from astropy import units
from astropy.io import fits
from casa_formats_io import coordsys_to_astropy_wcs, getdesc, image_to_dask
from spectral_cube import SpectralCube, StokesSpectralCube

from ..errors import InputError
from .disk_array import DiskArray
from .image import STOKES_NAMES, Image, scratch_file


def _coordinate(coordinates: dict, kind: str) -> dict:
    return next((value for name, value in coordinates.items() if name.startswith(kind) and name[-1].isdigit()), {})


def _beam_table(info: dict, channels: int, planes: int) -> np.ndarray | None:
    """From the image's own record: spectral-cube gives every Stokes plane the beams of I."""
    if "perplanebeams" in info:
        each = info["perplanebeams"]
        beams = [
            each[f"*{plane % each['nStokes'] * each['nChannels'] + channel % each['nChannels']}"]
            for plane, channel in np.ndindex(planes, channels)
        ]
    elif "restoringbeam" in info:
        beams = [info["restoringbeam"]] * (channels * planes)
    else:
        return None
    sizes = [[beam[key]["value"] * units.Unit(beam[key]["unit"]).to("deg") for key in ("major", "minor", "positionangle")] for beam in beams]
    return np.c_[np.array(list(np.ndindex(planes, channels)))[:, ::-1], sizes]


def _read(path: Path, scratch: Path) -> Image:
    keywords = getdesc(str(path))["_keywords_"]
    coordinates = keywords["coords"]
    wcs = coordsys_to_astropy_wcs(coordinates)
    labels, spectral = list(_coordinate(coordinates, "stokes").get("stokes", [])), _coordinate(coordinates, "spectral")
    if labels and spectral:
        stokes = StokesSpectralCube.read(str(path), format="casa_image")
        # spectral-cube names the planes by position, whatever they hold; the true labels go in the header below.
        cubes = [stokes[name] for name in stokes.components]
    elif spectral:
        cubes = [SpectralCube.read(str(path), format="casa_image")]
    else:
        cubes = []

    header = wcs.celestial.to_header()
    if cubes:
        array = DiskArray.create(scratch_file(scratch), (len(cubes), *cubes[0].shape))
        step = max(1, 2**22 // int(np.prod(cubes[0].shape[1:])))
        for cube in cubes:
            for start in range(0, cube.shape[0], step):
                array.append(cube.unitless_filled_data[start : start + step])
        header = cubes[0].wcs.to_header()
    else:
        values = np.array(image_to_dask(str(path)), np.float32)
        array = DiskArray.create(scratch_file(scratch), (1, 1, *values.shape[-2:]))
        array.append(values)
    header["BUNIT"] = keywords.get("units", "")
    codes = [next((code for code, name in STOKES_NAMES.items() if name == label), 0) for label in labels]
    if codes:
        header.update(CTYPE4="STOKES", CRPIX4=1, CRVAL4=codes[0], CDELT4=codes[1] - codes[0] if len(codes) > 1 else 1)
        if len(set(np.diff(codes))) > 1:
            raise InputError(f"{path} has Stokes planes {', '.join(labels)}. Split out Q and U with imsubimage.")
    # Concatenated images list their frequencies, and the linear axis is then wrong.
    for number, hz in enumerate(spectral.get("tabular", {}).get("worldvalues", []), 1):
        header[f"FREQ{number:04}"] = hz
    beams = _beam_table(keywords.get("imageinfo", {}), array.shape[1], array.shape[0])
    return Image(path, fits.Header(header), array, beams)


def open_casa_image(path: Path, scratch: Path) -> Image:
    if not (path / "table.dat").is_file():
        raise InputError(f"{path} is a folder, not a CASA image. For channel images give a glob, such as {path / '*-Q-image.fits'}.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _read(path, scratch)
    except (ValueError, KeyError, NotImplementedError, FileNotFoundError) as error:
        raise InputError(f"{path} cannot be read as a CASA image ({error!r}). Export it with exportfits.") from error
