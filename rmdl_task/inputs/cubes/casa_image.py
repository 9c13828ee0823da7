"""CASA images, read without CASA through spectral-cube."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units
from astropy.io import fits
from astropy.wcs import WCS
from casa_formats_io import coordsys_to_astropy_wcs, getdesc, image_to_dask
from spectral_cube import DaskSpectralCube

from ...errors import InputError
from .disk_array import DiskArray
from .image import Image, scratch_file


def _coordinate(coordinates: dict, kind: str) -> dict:
    return next((value for name, value in coordinates.items() if name.startswith(kind) and name[-1].isdigit()), {})


def _beam_table(info: dict, channels: int, planes: int) -> np.ndarray | None:
    """The rows of `Image.beam_table`. CASA may keep one set of beams for all Stokes planes."""
    if "perplanebeams" in info:
        per_plane = info["perplanebeams"]
        beams = [
            per_plane[f"*{plane % per_plane['nStokes'] * per_plane['nChannels'] + channel % per_plane['nChannels']}"]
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


def _wcs(coordinates: dict) -> WCS:
    """The image's WCS, mended: casa-formats-io drops the projection's parameters, and takes the frame of display."""
    direction = _coordinate(coordinates, "direction")
    # SIN stands in until the parameters are set, because some projections are invalid without theirs.
    mended = {**direction, "conversionSystem": direction.get("system"), "projection": "SIN"}
    wcs = coordsys_to_astropy_wcs(
        {name: mended if value is direction else value for name, value in coordinates.items()}
    )
    header = wcs.to_header()
    if direction:
        projection, latitude = direction["projection"], wcs.wcs.lat + 1
        del header["PV*"]
        for number, value in enumerate(direction["projection_parameters"], 0 if projection == "ZPN" else 1):
            header[f"PV{latitude}_{number}"] = float(value)
        for axis in (wcs.wcs.lng + 1, latitude):
            header[f"CTYPE{axis}"] = header[f"CTYPE{axis}"].replace("SIN", projection)
    return WCS(header)


def _tabulated_hz(table: dict, channels: int) -> np.ndarray:
    world = np.interp(np.arange(channels), table["pixelvalues"], table["worldvalues"], left=np.nan, right=np.nan)
    return world * units.Unit(table["units"][0]).to("Hz")


def _stokes_planes(values: Any, wcs: WCS) -> tuple[list[Any], WCS]:
    if "STOKES" not in (kinds := list(wcs.wcs.ctype)):
        return [values], wcs
    axis = kinds.index("STOKES")
    return list(np.moveaxis(values, -1 - axis, 0)), wcs.dropaxis(axis)


def _masked_planes(path: Path, mask: str, whole_wcs: WCS) -> tuple[list[Any], WCS, tuple[int, ...]]:
    """Lazy arrays (channel, y, x) for each Stokes plane, NaN where `mask` is false; and their WCS and shape."""
    # spectral-cube's own loader always takes mask0, names Stokes planes by position, and fails where they share their
    # beams. So it is given the planes and the mask here.
    values = image_to_dask(str(path))
    planes, wcs = _stokes_planes(values, whole_wcs)
    masks, _ = _stokes_planes(image_to_dask(str(path), mask=mask) if mask else np.ones_like(values, bool), whole_wcs)
    if wcs.naxis == 2:
        return (
            [np.where(valid, plane, np.nan)[None] for plane, valid in zip(planes, masks, strict=True)],
            wcs,
            (1, *planes[0].shape),
        )
    cubes = [
        DaskSpectralCube(plane, wcs).with_mask(DaskSpectralCube(valid.astype(np.float32), wcs) > 0)
        for plane, valid in zip(planes, masks, strict=True)
    ]
    return [cube.unitless_filled_data for cube in cubes], cubes[0].wcs, cubes[0].shape


def _read(path: Path, scratch: Path) -> Image:
    keywords = getdesc(str(path))["_keywords_"]
    coordinates = keywords["coords"]
    labels, spectral = tuple(_coordinate(coordinates, "stokes").get("stokes", [])), _coordinate(coordinates, "spectral")
    # An image may hold several masks, of which one or none is in force.
    planes, wcs, shape = _masked_planes(path, keywords.get("Image_defaultmask", ""), _wcs(coordinates))
    array = DiskArray.create(scratch_file(scratch), (len(planes), *shape))
    step = max(1, 2**22 // int(np.prod(shape[1:])))
    for plane in planes:
        for start in range(0, shape[0], step):
            array.append(plane[start : start + step])
    header = fits.Header(wcs.to_header())
    header["BUNIT"] = keywords.get("units", "")
    header["TELESCOP"] = str(coordinates.get("telescope", "")).replace("UNKNOWN", "")
    header["MJD-OBS"] = float(coordinates.get("obsdate", {}).get("m0", {}).get("value", 0))
    if labels:
        header["CTYPE4"] = "STOKES"
    # Concatenated images list their frequencies, and the linear axis is then wrong.
    tabulated = spectral.get("tabular")
    tabulated_hz = _tabulated_hz(tabulated, shape[0]) if tabulated and len(tabulated["worldvalues"]) > 1 else None
    beams = _beam_table(keywords.get("imageinfo", {}), array.shape[1], array.shape[0])
    return Image(path, header, array, beams, tabulated_hz, tuple(map(str, labels)))


def open_casa_image(path: Path, scratch: Path) -> Image:
    """Unpacks a CASA image into `scratch` as (Stokes, channel, y, x), with NaN where its default mask is false."""
    if not (path / "table.dat").is_file():
        raise InputError(
            f"{path} is a folder, not a CASA image. For channel images give a glob, such as {path / '*-Q-image.fits'}."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _read(path, scratch)
    except (ValueError, KeyError, NotImplementedError, FileNotFoundError) as error:
        raise InputError(
            f"{path} cannot be read as a CASA image ({error!r}). "
            "Export it with exportfits, and give freq_file if its channels are unevenly spaced."
        ) from error
