"""CASA images, read without CASA through spectral-cube."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units
from astropy.io import fits
from casa_formats_io import coordsys_to_astropy_wcs, getdesc, image_to_dask
from spectral_cube import DaskSpectralCube

from ...errors import InputError
from .disk_array import DiskArray
from .image import STOKES_NAMES, Image, scratch_file


def _coordinate(coordinates: dict, kind: str) -> dict:
    return next((value for name, value in coordinates.items() if name.startswith(kind) and name[-1].isdigit()), {})


def _beam_table(info: dict, channels: int, planes: int) -> np.ndarray | None:
    """Rows as in `Image.beam_table`. CASA may keep one set of beams for all Stokes planes."""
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
    sizes = [
        [beam[key]["value"] * units.Unit(beam[key]["unit"]).to("deg") for key in ("major", "minor", "positionangle")]
        for beam in beams
    ]
    return np.c_[np.array(list(np.ndindex(planes, channels)))[:, ::-1], sizes]


def _masked_values(path: Path) -> Any:
    """A lazy array in the image's own axis order, with NaN where its mask is false."""
    values = image_to_dask(str(path))
    try:
        return np.where(image_to_dask(str(path), mask=True), values, np.nan)
    except FileNotFoundError:
        return values


def _read(path: Path, scratch: Path) -> Image:
    keywords = getdesc(str(path))["_keywords_"]
    coordinates, values = keywords["coords"], _masked_values(path)
    wcs = coordsys_to_astropy_wcs(coordinates)
    labels, spectral = list(_coordinate(coordinates, "stokes").get("stokes", [])), _coordinate(coordinates, "spectral")
    # spectral-cube's own loader names Stokes planes by position, and fails where they share their beams.
    planes = [values]
    if labels:
        axis = list(wcs.wcs.ctype).index("STOKES")
        planes, wcs = list(np.moveaxis(values, -1 - axis, 0)), wcs.dropaxis(axis)
    if spectral:
        cubes = [DaskSpectralCube(plane, wcs) for plane in planes]
        planes, shape, wcs = [cube.unitless_filled_data for cube in cubes], cubes[0].shape, cubes[0].wcs
    else:
        planes, shape = [plane[None] for plane in planes], (1, *planes[0].shape)

    array, step = (
        DiskArray.create(scratch_file(scratch), (len(planes), *shape)),
        max(1, 2**22 // int(np.prod(shape[1:]))),
    )
    for plane in planes:
        for start in range(0, shape[0], step):
            array.append(plane[start : start + step])
    header = wcs.to_header()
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
        raise InputError(
            f"{path} is a folder, not a CASA image. For channel images give a glob, such as {path / '*-Q-image.fits'}."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _read(path, scratch)
    except (ValueError, KeyError, NotImplementedError, FileNotFoundError) as error:
        raise InputError(f"{path} cannot be read as a CASA image ({error!r}). Export it with exportfits.") from error
