"""One image on disk, with its axes found by their type."""

import re
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from astropy.io import fits

from ...errors import InputError
from .disk_array import DiskArray, Index

SPECTRAL_TYPES = ("FREQ", "SPECL", "VRAD", "VOPT", "VELO", "FELO", "WAVE", "AWAV", "ZOPT", "ENER", "WAVN", "BETA")
_STOKES_NAMES = dict(
    zip(range(-8, 5), ("YX", "XY", "YY", "XX", "LR", "RL", "LL", "RR", "code 0", *"IQUV"), strict=True)
)
_SKY = re.compile(r"(RA|DEC)(-.*)?$|.L(ON|AT)")


@dataclass(frozen=True)
class Axes:
    """The FITS numbers of an image's axes, from 1. An axis may be in the header alone, with one plane."""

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
        """Reads these channels, rows and columns, as (channel, y, x)."""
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

    def read_points(self, channels: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Reads single pixels, which must be within the image, as (channel, *y.shape)."""

        def stride(axis: int | None) -> int:
            return int(np.prod(self.array.shape[::-1][: axis - 1])) if axis else 0

        starts = channels * stride(self.axes.spectral) + self.stokes_plane * stride(self.axes.stokes)
        offsets = y * stride(self.axes.y) + x * stride(self.axes.x)
        return self.array.gather(starts, offsets.ravel()).reshape(len(channels), *y.shape)


@dataclass(frozen=True)
class Image:
    """A FITS or CASA image: its header, and its values on disk."""

    path: Path
    header: fits.Header
    array: DiskArray
    beam_table: np.ndarray | None = None  # rows of channel, Stokes plane, major, minor, angle; in degrees
    # What a linear axis in the header cannot hold: the frequency and the Stokes label of each plane.
    tabulated_hz: np.ndarray | None = None
    tabulated_stokes: tuple[str, ...] = ()
    ionosphere_rm_radm2: float = np.nan  # what spinifex has removed from it

    def length(self, axis: int | None) -> int:
        """Returns the number of pixels along a FITS axis; 1 for one that the image lacks."""
        return self.array.shape[-axis] if axis and axis <= len(self.array.shape) else 1

    def axis_type(self, axis: int | None) -> str:
        """Returns the CTYPE of an axis in capitals, or an empty string."""
        return str(self.header.get(f"CTYPE{axis}") or "").strip().upper()

    def step(self, axis: int) -> float | None:
        """Returns the increment along a linear axis, from CD, or CDELT and PC."""
        header = self.header
        if header.get(f"CD{axis}_{axis}") and f"PC{axis}_{axis}" not in header:
            return float(header[f"CD{axis}_{axis}"])
        return (
            float(header[f"CDELT{axis}"]) * float(header.get(f"PC{axis}_{axis}", 1))
            if f"CDELT{axis}" in header
            else None
        )

    def linear_values(self, axis: int) -> np.ndarray:
        """Returns the world coordinate of each pixel along a linear axis, in the header's unit."""
        offsets = np.arange(1, self.length(axis) + 1) - float(self.header.get(f"CRPIX{axis}", 1))
        return float(self.header.get(f"CRVAL{axis}", 0)) + (self.step(axis) or 1) * offsets

    @cached_property
    def axes(self) -> Axes:
        """Which axis is which. Raises `InputError` unless there are two sky axes and no unknown ones."""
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
        """The name of each plane of the Stokes axis, or None without that axis."""
        if self.axes.stokes is None:
            return None
        if self.tabulated_stokes:
            return list(self.tabulated_stokes)
        return [_STOKES_NAMES.get(round(code), f"code {code:g}") for code in self.linear_values(self.axes.stokes)]


def scratch_file(scratch: Path) -> Path:
    """Makes a new, empty file in the folder `scratch`, and returns its path."""
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=scratch, suffix=".raw", delete=False) as file:
        return Path(file.name)
