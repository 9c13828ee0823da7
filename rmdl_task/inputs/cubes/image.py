"""Opening one FITS file or CASA image, and finding its axes by their type."""

import errno
import re
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from astropy import units
from astropy.io import fits
from astropy.utils.data import get_readable_fileobj

from ...errors import InputError
from .disk_array import DiskArray, Index

SPECTRAL_TYPES = ("FREQ", "SPECL", "VRAD", "VOPT", "VELO", "FELO", "WAVE", "AWAV", "ZOPT", "ENER", "WAVN", "BETA")
STOKES_NAMES = {1: "I", 2: "Q", 3: "U", 4: "V"}
_SKY = re.compile(r"(RA|DEC)(-.*)?$|.L(ON|AT)")
_NUMERIC = re.compile(r"BMAJ|BMIN|BPA|CLEANB(MJ|MN|PA)|(CRVAL|CRPIX|CDELT)\d|(PC|CD)\d_\d|FRE[QLH]\d{4}")
_DTYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}


@dataclass(frozen=True)
class Axes:
    """FITS axis numbers, from 1. An axis may be in the header alone, with one plane."""

    x: int
    y: int
    spectral: int | None
    stokes: int | None


@dataclass(frozen=True)
class Planes:
    """The channels of one Stokes parameter in one file."""

    array: DiskArray
    axes: Axes
    stokes_plane: int = 0

    def read(self, channels: Index, ys: Index, xs: Index) -> np.ndarray:
        """(channel, y, x)."""
        count, axes = len(self.array.shape), self.axes
        parts = {
            axes.stokes: slice(self.stokes_plane, self.stokes_plane + 1),
            axes.spectral: channels,
            axes.y: ys,
            axes.x: xs,
        }
        values = self.array.read(tuple(parts.get(number, slice(1)) for number in range(count, 0, -1)))
        wanted = [count - number for number in (axes.spectral, axes.y, axes.x) if number and number <= count]
        values = np.moveaxis(values, wanted, range(-len(wanted), 0))
        return values.reshape(-1, *values.shape[-2:])


@dataclass(frozen=True)
class Image:
    path: Path
    header: fits.Header
    array: DiskArray
    beam_table: np.ndarray | None = None  # rows of channel, Stokes plane, major, minor, angle; in degrees

    def length(self, axis: int | None) -> int:
        return self.array.shape[-axis] if axis and axis <= len(self.array.shape) else 1

    def axis_type(self, axis: int | None) -> str:
        return str(self.header.get(f"CTYPE{axis}") or "").strip().upper()

    def step(self, axis: int) -> float | None:
        """The increment along a linear axis, from CD, or CDELT and PC."""
        header = self.header
        if header.get(f"CD{axis}_{axis}") and f"PC{axis}_{axis}" not in header:
            return float(header[f"CD{axis}_{axis}"])
        return (
            float(header[f"CDELT{axis}"]) * float(header.get(f"PC{axis}_{axis}", 1))
            if f"CDELT{axis}" in header
            else None
        )

    def linear_values(self, axis: int) -> np.ndarray:
        offsets = np.arange(1, self.length(axis) + 1) - float(self.header.get(f"CRPIX{axis}", 1))
        return float(self.header.get(f"CRVAL{axis}", 0)) + (self.step(axis) or 1) * offsets

    @cached_property
    def axes(self) -> Axes:
        count = len(self.array.shape)
        types = {number: self.axis_type(number) for number in range(1, max(count, 4) + 1)}
        if any(kind.startswith(("FDEP", "FARADAY")) and self.length(number) > 1 for number, kind in types.items()):
            raise InputError(f"{self.path} is a Faraday-depth cube. Give the frequency cubes that it was made from.")
        spectral = next((number for number, kind in types.items() if kind.startswith(SPECTRAL_TYPES)), None)
        stokes = next((number for number, kind in types.items() if kind.startswith("STOKES")), None)
        others = [number for number in range(1, count + 1) if number not in (spectral, stokes)]
        sky = [number for number in others if _SKY.match(types[number])] or others[:2]
        unknown = [number for number in others if number not in sky and self.length(number) > 1]
        if unknown and self.length(spectral) == 1:
            spectral = unknown.pop()
        if len(sky) != 2 or unknown:
            described = ", ".join(
                f"{types[number] or 'unnamed'} ({self.length(number)})" for number in range(1, count + 1)
            )
            raise InputError(
                f"{self.path} has axes {described}. Two sky axes, frequency and STOKES are needed; set its CTYPE cards."
            )
        return Axes(sky[0], sky[1], spectral, stokes)

    @property
    def shape(self) -> tuple[int, int]:
        return self.length(self.axes.y), self.length(self.axes.x)

    @property
    def stokes_labels(self) -> list[str] | None:
        if self.axes.stokes is None:
            return None
        return [STOKES_NAMES.get(round(code), f"code {code:g}") for code in self.linear_values(self.axes.stokes)]


def scratch_file(scratch: Path) -> Path:
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=scratch, suffix=".raw", delete=False) as file:
        return Path(file.name)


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
        packed = file.read(6) != b"SIMPLE"
    stored = path
    if packed:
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
                f"{path} has {key} = {header[key]!r} in its header, which is not a number. Mend or remove that card."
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
                f"{path} says that it has a beam table (CASAMBM), but has none. Copy it again, or remove that card."
            )
        return Image(path, header, array, beams)


def open_image(path: Path, scratch: Path) -> Image:
    """Whatever cannot be read in place (compressed files, CASA images) is unpacked into `scratch`."""
    if path.is_dir():
        from .casa_image import open_casa_image

        return open_casa_image(path, scratch)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _open_fits(path, scratch)
    except (OSError, EOFError, ValueError, KeyError, TypeError, fits.VerifyError) as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise
        raise InputError(
            f"{path} cannot be read as FITS ({str(error).split('.')[0]}). Check the file, or copy it again."
        ) from error
