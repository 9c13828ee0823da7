"""DS9's pandas: the circular, elliptical and box-shaped rings that are cut into sectors."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from astropy import units

from .cubes.sky import SkyGrid

PANDAS = {"panda": "ellipse", "epanda": "ellipse", "bpanda": "box"}  # and the shape of their rings
_MOST_CELLS = 10_000
_OUTLINE_POINTS = 1441


@dataclass(frozen=True)
class Cut:
    """One of `count` equal sectors. Angles are in degrees, as the file has them."""

    start: float
    stop: float
    rotation: float | None  # of an epanda or a bpanda, which turns its sectors too
    number: int
    count: int


def _steps(inner: str, outer: str, count: int) -> list[str]:
    """Evenly spaced sizes, as text in the unit of the two ends."""
    (low, unit), (high, outer_unit) = (re.findall(r"(.*?)([\"'drpi]?)$", size)[0] for size in (inner, outer))
    if float(low) and unit != outer_unit:
        raise ValueError("its inner and outer sizes must be in one unit")
    return [f"{size:.10f}{outer_unit}" for size in np.linspace(float(low), float(high), count + 1)]


def panda_cells(kind: str, numbers: list[str]) -> Iterator[tuple[list[str], Cut]]:
    """Yields the numbers of each cell's ring, and its cut: outwards, sector by sector. Raises `ValueError`."""
    if len(numbers) not in ((8,) if kind == "panda" else (10, 11)):
        raise ValueError(f"a {kind} has {8 if kind == 'panda' else 11} numbers")
    if kind == "panda":
        inner, outer, rings, rotation = [numbers[5]] * 2, [numbers[6]] * 2, numbers[7], None
    else:
        inner, outer, rings = numbers[5:7], numbers[7:9], numbers[9]
        rotation = float([*numbers, "0"][10].removesuffix("d"))
    (start, stop), counts = (float(angle.removesuffix("d")) for angle in numbers[2:4]), (int(numbers[4]), int(rings))
    if min(counts) < 1 or np.prod(counts) > _MOST_CELLS or not np.isfinite(start + stop):
        raise ValueError(f"it must have finite angles, and from 1 to {_MOST_CELLS} cells")
    sizes = list(zip(*(_steps(*ends, counts[1]) for ends in zip(inner, outer, strict=True)), strict=True))
    for sector, ring in np.ndindex(counts):
        ring_numbers = [*numbers[:2], *sizes[ring], *sizes[ring + 1], str(rotation or 0)]
        yield ring_numbers, Cut(start, stop, rotation, sector, counts[0])


def _pixel_angle_deg(angle_deg: float, centre: Any, grid: SkyGrid) -> float:
    """Converts an angle to one from the x axis. On the sky, DS9 counts from its frame's west through north."""
    if not hasattr(centre, "frame"):
        return angle_deg
    tip = centre.directional_offset_by((angle_deg - 90) * units.deg, grid.pixel_deg * units.deg)
    x, y = np.subtract(*(grid.wcs.world_to_pixel(point) for point in (tip, centre)))
    return float(np.degrees(np.arctan2(y, x)))


@dataclass(frozen=True, eq=False)
class Sector:
    """Part of a ring in pixels, with as much of the interface of a `PixelRegion` as an `Area` needs."""

    ring: Any
    start_deg: float  # of the whole panda, anticlockwise from the x axis
    step_deg: float
    number: int

    @classmethod
    def of(cls, ring: Any, cut: Cut, centre: Any, grid: SkyGrid) -> "Sector":
        """Cuts a `ring` in pixels, whose `centre` is as the file has it.

        Like DS9, this converts each angle on its own.
        """
        start, stop = (_pixel_angle_deg(angle, centre, grid) for angle in (cut.start, cut.stop))
        span = round(stop - start, 3) % 360 or 360.0
        turn = 0.0 if cut.rotation is None else _pixel_angle_deg(cut.rotation, centre, grid)
        return cls(ring, start + turn, span / cut.count, cut.number)

    @property
    def center(self) -> Any:
        return self.ring.center

    @property
    def middle_deg(self) -> float:
        """The direction in which it lies, anticlockwise from the x axis; NaN if it is a whole ring."""
        return (self.start_deg + (self.number + 0.5) * self.step_deg) % 360 if self.step_deg < 360 else np.nan

    @property
    def area(self) -> float:
        return float(self.ring.area)  # enough to tell that it is no point

    @property
    def bounding_box(self) -> Any:
        from regions import RegionBoundingBox

        ring = self.ring
        angle = np.radians(self.start_deg + self.step_deg * (self.number + np.linspace(0, 1, _OUTLINE_POINTS)))
        turned = np.exp(1j * (angle - ring.angle.to_value(units.rad)))
        sizes = (
            [(ring.width, ring.height)]
            if hasattr(ring, "width")
            else [(ring.outer_width, ring.outer_height), (ring.inner_width, ring.inner_height)]
        )
        norm = np.maximum if type(ring).__name__.startswith("Rectangle") else np.hypot
        radii = [0.5 / norm(abs(turned.real) / width, abs(turned.imag) / height) for width, height in sizes]
        outer, inner = radii if len(radii) == 2 else (radii[0], 0 * angle)
        outline = complex(*ring.center.xy) + np.r_[outer, inner] * np.tile(np.exp(1j * angle), 2)
        return RegionBoundingBox.from_float(
            outline.real.min(), outline.real.max(), outline.imag.min(), outline.imag.max()
        )

    def contains(self, pixels: Any) -> np.ndarray:
        angle = np.degrees(np.arctan2(pixels.y - self.center.y, pixels.x - self.center.x))
        # Pixels often lie right on a cut, and rounding must not give one to both sectors or to neither.
        number = np.round(angle - self.start_deg, 6) % 360 // self.step_deg
        return self.ring.contains(pixels) & (number == self.number)
