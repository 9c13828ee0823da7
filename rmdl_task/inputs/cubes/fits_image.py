"""FITS images, read in place where they are not compressed."""

import errno
import re
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from astropy import units
from astropy.io import fits
from astropy.utils.data import get_readable_fileobj
from astropy.wcs import WCS

from ...errors import InputError
from .disk_array import DiskArray
from .image import Image, scratch_file

_NUMERIC = re.compile(r"(BMAJ|BMIN|BPA)\d*|CLEANB(MJ|MN|PA)|(CRVAL|CRPIX|CDELT)\d|(PC|CD)\d_\d|(FRE[QLH]|FEFF)\d{4}")
_SPINIFEX = "SPINIFEX_IONORM"  # the extension in which it keeps its correction
_DTYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}


def _tabulated_hz(image: Image, file: fits.HDUList) -> np.ndarray | None:
    """The frequencies of a -TAB axis, which are in an extension. wcslib cannot cut such an axis out of a WCS."""
    axis, header = image.axes.spectral, image.header
    if axis is None or not image.axis_type(axis).endswith("-TAB"):
        return None
    alone = fits.Header({"CTYPE1": image.axis_type(axis), "CDELT1": image.step(axis) or 1.0})
    for key in header:
        if match := re.fullmatch(rf"(CRVAL|CRPIX|CUNIT|PS|PV){axis}(_\d+)?", key):
            alone[f"{match[1]}1{match[2] or ''}"] = header[key]
    try:
        unit = file[alone["PS1_0"]].columns[alone["PS1_1"]].unit or alone.get("CUNIT1") or "Hz"
        alone["CUNIT1"] = unit
        values = WCS(alone, file).wcs_pix2world(np.arange(image.length(axis)), 0)[0]
        return (values * units.Unit(unit)).to_value("Hz", units.spectral())
    except (KeyError, ValueError):
        return None  # the run then asks for freq_file


def _beam_table(file: fits.HDUList) -> np.ndarray | None:
    if "BEAMS" not in file:
        return None
    table = file["BEAMS"]
    names = [name.upper() for name in table.columns.names]
    channel = table.data["CHAN"] if "CHAN" in names else np.arange(len(table.data))
    plane = table.data["POL"] if "POL" in names else np.zeros(len(table.data))
    sizes = [
        table.data[name].astype(float) * units.Unit((table.columns[name].unit or unit).lower()).to("deg")
        for name, unit in (("BMAJ", "arcsec"), ("BMIN", "arcsec"), ("BPA", "deg"))
    ]
    return np.stack([channel, plane, *sizes], 1)


def _open_fits(path: Path, scratch: Path) -> Image:
    with path.open("rb") as file:
        compressed = file.read(6) != b"SIMPLE"
    stored = path
    if compressed:
        stored = scratch_file(scratch)
        with get_readable_fileobj(str(path), encoding="binary") as source, stored.open("wb") as target:
            shutil.copyfileobj(source, target)
    with fits.open(stored, do_not_scale_image_data=True) as file:
        hdu = next((hdu for hdu in file if hdu.is_image and len(hdu.shape) >= 2), None)
        if hdu is None or 0 in hdu.shape:
            raise InputError(f"{path} holds no image. Give a FITS cube or a CASA image.")
        hdu.verify("silentfix+ignore")
        header = hdu.header.copy()
        if key := next(
            (key for key in header if _NUMERIC.fullmatch(key) and not isinstance(header[key], int | float)), None
        ):
            raise InputError(
                f"{path} has {key} = {header[key]!r} in its header, which is not a number. Mend that card."
            )
        scaling = (
            float(header.get("BSCALE", 1)),
            float(header.get("BZERO", 0)),
            header.get("BLANK") if header["BITPIX"] > 0 else None,
        )
        if isinstance(hdu, fits.CompImageHDU):
            array = DiskArray(scratch_file(scratch), 0, _DTYPES[header["BITPIX"]], hdu.shape, *scaling)
            # Whole tiles at a time, so that none is unpacked twice.
            split = next((axis for axis, length in enumerate(hdu.shape) if length > 1), 0)
            step = max(hdu.tile_shape[split], 2**22 * hdu.shape[split] // int(np.prod(hdu.shape)))
            for start in range(0, hdu.shape[split], step):
                array.append(hdu.section[(slice(None),) * split + (slice(start, start + step),)])
        else:
            array = DiskArray(stored, hdu.fileinfo()["datLoc"], _DTYPES[header["BITPIX"]], hdu.shape, *scaling)
            needed = array.offset + np.dtype(array.dtype).itemsize * int(np.prod(hdu.shape))
            if stored.stat().st_size < needed:
                raise InputError(
                    f"{path} is cut short: it has {stored.stat().st_size} bytes of {needed}. Copy or download it again."
                )
        beams = _beam_table(file)
        if header.get("CASAMBM") is True and beams is None and "BMAJ" not in header:
            raise InputError(
                f"{path} says that it has a beam table (CASAMBM), but has none. "
                "Copy or export it again with that table."
            )
        image = Image(path, header, array, beams)
        removed = file[_SPINIFEX].header.get("RM", np.nan) if _SPINIFEX in file else np.nan
        return replace(image, tabulated_hz=_tabulated_hz(image, file), ionosphere_rm_radm2=float(removed))


def open_fits_image(path: Path, scratch: Path) -> Image:
    """Opens the first image in a FITS file. A compressed one is unpacked into `scratch`. Raises `InputError`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _open_fits(path, scratch)
    except (OSError, EOFError, ValueError, KeyError, TypeError, fits.VerifyError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(
            f"{path} cannot be read as FITS ({str(error).split('.')[0]}). Check the file, or copy it again."
        ) from error
