"""The keys `leakage_q` and `leakage_u`: the share of Stokes I in Q or U, as a number, an image or a cube."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
from astropy.coordinates import SkyCoord

from ..errors import InputError
from ..imaging.interpolation import bracket, corners, mean_of_valid
from ..parset.values import MAX_LEAKAGE
from .cubes.image import Image
from .cubes.observation import Observation
from .cubes.opening import open_image
from .cubes.sky import SkyGrid
from .cubes.stack import Stack, gather_stack, iau_sign, image_stack, written_unit
from .files import find_files

# Positions on the sky, or pixels (x, y) of the cubes that the map was opened for.
Places: TypeAlias = SkyCoord | tuple[np.ndarray, np.ndarray]
_SAMPLE_SIDE_PIXELS = 32


@dataclass(frozen=True)
class UniformLeakage:
    """A share of Stokes I that is the same at every position and frequency."""

    share: float

    def at(self, freq_hz: np.ndarray, places: Places) -> np.ndarray:
        """Returns the share as (1, place)."""
        return np.full((1, len(places[0] if isinstance(places, tuple) else places)), self.share, np.float32)


@dataclass(frozen=True, eq=False)
class LeakageMap:
    """An image or a cube of leakage. It is interpolated linearly, and read only where it is needed."""

    label: str
    stack: Stack  # in ascending frequency
    grid: SkyGrid
    cubes: SkyGrid | None  # the grid of the cubes, if it is another

    def _pixels(self, places: Places) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(places, tuple) and self.cubes is None:
            return places
        if isinstance(places, tuple) and self.cubes is not None:
            places = self.cubes.wcs.pixel_to_world(*places)
        return self.grid.wcs.world_to_pixel(places)

    def _planes(self, freq_hz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The two planes (2, channel) around each frequency, and their weights."""
        planes_hz = self.stack.freq_hz
        if len(planes_hz) == 1:
            return bracket(np.zeros(1), 1)
        # Each end plane reaches half a step beyond its centre, and a little more for rounding.
        low = planes_hz[0] - 0.55 * (planes_hz[1] - planes_hz[0])
        high = planes_hz[-1] + 0.55 * (planes_hz[-1] - planes_hz[-2])
        if freq_hz.min() < low or freq_hz.max() > high:
            raise InputError(
                f"{self.label} has planes from {planes_hz[0] / 1e6:.7g} to {planes_hz[-1] / 1e6:.7g} MHz, but the "
                f"channels run from {freq_hz.min() / 1e6:.7g} to {freq_hz.max() / 1e6:.7g} MHz. "
                "Give a cube that covers them."
            )
        return bracket(np.interp(freq_hz, planes_hz, np.arange(len(planes_hz))), len(planes_hz))

    def at(self, freq_hz: np.ndarray, places: Places) -> np.ndarray:
        """Returns the share (channel or 1, place); NaN where the map is blank or does not reach."""
        x, y = self._pixels(places)
        inside = self.grid.holds(x, y)
        rows, columns, weights = corners(np.where(inside, x, 0), np.where(inside, y, 0), self.grid.shape)
        planes, plane_weights = self._planes(freq_hz)
        needed, which = np.unique(planes, return_inverse=True)
        values = self.stack.select(needed).read_points(rows, columns)
        values[np.abs(values) >= 1] = np.nan  # as at the nulls of a measured beam
        values = mean_of_valid(values, weights * inside, 1)
        return mean_of_valid(values[which.reshape(planes.shape)], plane_weights[..., None], 0)


Leakage = UniformLeakage | LeakageMap


def _stokes_plane(image: Image, stokes: str, label: str) -> int:
    """The plane to read. The label of a single plane is ignored, since it is often copied from another image."""
    labels = image.stokes_labels or []
    if len(labels) > 1 and (stokes not in labels or "I" in labels):
        raise InputError(
            f"{label} has the planes {', '.join(labels)}. Give {stokes} / I alone, or beside the other of Q and U."
        )
    return labels.index(stokes) if len(labels) > 1 else 0


def _stack(images: list[Image], stokes: str, label: str, listed_hz: np.ndarray | None) -> Stack:
    sources = [(image, _stokes_plane(image, stokes, label)) for image in images]
    planes = sum(image.length(image.axes.spectral) for image in images)
    if planes == 1:
        stack = image_stack(*sources[0])
    else:
        listed_hz = listed_hz if listed_hz is not None and len(listed_hz) == planes else None
        stack = gather_stack("leakage", sources, label, listed_hz, "freq_file")
    in_percent = written_unit(images[0]).lower().replace(" ", "") in ("%", "percent", "10**-2")
    factor = np.full(len(stack.file), iau_sign(stokes, images[0]) * (0.01 if in_percent else 1), np.float32)
    return replace(stack, factor=factor, zeros_are_blank=False).select(np.argsort(stack.freq_hz))


def _check_size(stack: Stack, grid: SkyGrid, label: str) -> None:
    lines = (np.linspace(0, length - 1, _SAMPLE_SIDE_PIXELS).astype(int) for length in grid.shape)
    sizes = np.abs(stack.read_points(*np.meshgrid(*lines, indexing="ij")))
    if (sizes > MAX_LEAKAGE).sum() > 0.25 * np.isfinite(sizes).sum():
        raise InputError(
            f"{label} has values up to {np.nanmax(sizes):.3g}, but must be a share of Stokes I, such as 0.003. "
            "If it is in percent, set its BUNIT to %."
        )


def open_leakage(
    value: float | str | None, stokes: str, cubes: Observation | None, scratch: Path, freq_file: bool = False
) -> Leakage:
    """Opens the leakage into `stokes`, Q or U. `cubes` must still have all their channels, and are None for spectra.

    With `freq_file`, a leakage cube that has as many planes as they have takes their frequencies.
    """
    if not isinstance(value, str):
        return UniformLeakage(value or 0.0)
    key = f"leakage_{stokes.lower()}"
    label, images = f"{key} = {value}", [open_image(path, scratch) for path in find_files(value, key)]
    stack = _stack(images, stokes, label, cubes.freq_hz[np.argsort(cubes.number)] if cubes and freq_file else None)
    grid = SkyGrid.of(images[0])
    _check_size(stack, grid, label)
    if cubes and cubes.grid.matches(grid):
        return LeakageMap(label, stack, cubes.grid, None)
    if not grid.on_sky or (cubes and not cubes.grid.on_sky):
        raise InputError(
            f"{label} cannot be matched to the data without a sky WCS in both. A model of the beam must first be put "
            "on the sky. If the map has the pixels of the cubes, copy their WCS into its header."
        )
    return LeakageMap(label, stack, grid, cubes.grid if cubes else None)
