"""The cubes of several bands as one observation: corrected, at one beam, in Jy/beam and on the first band's grid."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from astropy.wcs.utils import pixel_to_pixel
from scipy import ndimage

from ...analysis.batch import Batch
from ...errors import InputError
from ...faraday.band import Band
from ...imaging.beams import common_beam
from ...imaging.coarse_grid import CoarseGrid
from ..calibration import Calibration, Losses
from ..disk_space import check_disk_space
from ..field_calibration import SolvedField
from ..leakage import Places
from ..source import KnownLeakage
from .beams import jansky_per_beam, outsized
from .disk_array import DiskArray
from .field_noise import band_of
from .image import Axes, Planes, scratch_file
from .observation import Observation
from .sky import SkyGrid
from .stack import ALL, Stack

log = logging.getLogger(__name__)
_STRIP_VOXELS, _NODES_A_SIDE = 2**20, 64
_LEAST_VALID_SHARE = 0.99  # of the pixels round a regridded one: a spline rings beside a blank


@dataclass(frozen=True)
class JoinedCalibration(Calibration):
    """The record of what has already been removed from each of the joined bands."""

    each: tuple[tuple[Calibration, Band], ...] = ()  # from the lowest band up
    error: CoarseGrid | None = None  # the largest of their `Batch.leakage_err`

    def __bool__(self) -> bool:
        return self.error is not None

    @property
    def solved_fields(self) -> tuple[SolvedField, ...]:
        return tuple(field for calibration, _ in self.each for field in calibration.solved_fields)

    def known_leakage(self, band: Band) -> KnownLeakage:
        known = [calibration.known_leakage(its_band) for calibration, its_band in self.each]
        return KnownLeakage(
            known[0].rm_radm2, max(leakage.share for leakage in known), all(leakage.removed for leakage in known)
        )

    def details(self, band: Band, places: Places | None, count: int) -> dict[str, np.ndarray]:
        calibration, lowest_band = self.each[0]
        return calibration.details(lowest_band, None, count)

    def attach(self, batch: Batch, band: Band, places: Places | None, earlier: np.ndarray | None = None) -> Batch:
        assert self.error is not None and isinstance(places, tuple)
        x, y = (np.round(pixel / self.error.step).astype(int) for pixel in places)
        return replace(batch, leakage_err=self.error.values[0, y, x])


def check_units(observations: Sequence[Observation]) -> None:
    """Raises `InputError` if some of the bands have a known unit of flux, and others have none."""
    if len({bool(observation.unit) for observation in observations}) > 1:
        raise InputError("Some of the bands state no unit of flux that is known. Set BUNIT in each, such as Jy/beam.")


def _usable_beams(observation: Observation) -> np.ndarray:
    """The beams (beam, 3) of all channels that `choose_beam` would keep."""
    stacks = (stack.select(np.isfinite(stack.beams).all(1)) for stack in observation.stacks.values())
    usable = (stack.beams[~outsized(stack.beams, stack.freq_hz)] for stack in stacks if len(stack.file))
    return np.concatenate([np.zeros((0, 3)), *usable])


def shared_beams(observations: Sequence[Observation], stated_arcsec: Sequence[float] | None = None) -> list[np.ndarray]:
    """Finds the smallest beam that all bands can share. Returns it in degrees (3), in the frame of each band.

    `stated_arcsec` is `smooth_beam`, with its angle in the frame of the first band, and takes that beam's place. Raises
    `InputError`.
    """
    beams = list(map(_usable_beams, observations))
    if not all(
        observation.grid.on_sky and len(band_beams) for observation, band_beams in zip(observations, beams, strict=True)
    ):
        raise InputError("Several bands can only be joined if each has a sky WCS and a beam: BMAJ, BMIN and BPA.")
    centre = observations[0].grid.centre
    rotations = [np.array([0, 0, float(observation.grid.north_deg(centre))]) for observation in observations]
    shared = common_beam(
        np.concatenate([band_beams + rotation for band_beams, rotation in zip(beams, rotations, strict=True)])
    )
    shared = np.divide(stated_arcsec, (3600, 3600, 1)) + rotations[0] if stated_arcsec else shared
    return [shared - rotation for rotation in rotations]


def _corrected(observation: Observation, calibration: Calibration, scratch: Path) -> Observation:
    """Applies the calibration, and writes the corrected Q and U into `scratch`."""
    band, (rows, columns), stacks, losses = band_of(observation), observation.grid.shape, observation.stacks, Losses()
    shape, paths = (len(band), rows, columns), [scratch_file(scratch) for _ in "QU"]
    cubes = [np.memmap(path, np.float32, "w+", shape=shape) for path in paths]
    step = 1 + _STRIP_VOXELS // (len(band) * columns)
    for ys in (slice(start, min(start + step, rows)) for start in range(0, rows, step)):
        planes = [*observation.read(ys, ALL), *([stacks["I"].read(ys, ALL)] if "I" in stacks else [])]
        q, u, *total = (values.reshape(len(band), -1) for values in planes)
        (y, x), unit_noise = np.mgrid[ys, :columns].reshape(2, -1), np.ones_like(q)
        stokes_i = (total[0], unit_noise) if total else ()
        batch = calibration.apply(Batch(x, q, u, unit_noise, *stokes_i), band, (x, y), losses)
        for cube, values in zip(cubes, (batch.q, batch.u), strict=True):
            cube[:, ys] = values.reshape(len(band), -1, columns)
    losses.report()
    corrected = {
        stokes: stacks[stokes].stored_in(DiskArray(path, 0, "f4", shape))
        for stokes, path in zip("QU", paths, strict=True)
    }
    noise_factor = observation.noise_factor * calibration.noise_gain(band).astype(np.float32)
    return replace(observation, stacks=stacks | corrected, noise_factor=noise_factor)


def _regridder(original: SkyGrid, grid: SkyGrid) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function that takes a plane from the `original` grid to `grid`, by a cubic spline."""
    coordinates = np.array(pixel_to_pixel(grid.wcs, original.wcs, *np.indices(grid.shape)[::-1]))[::-1]
    if not (inside := original.holds(*coordinates[::-1])).any():
        raise InputError("The bands do not overlap on the sky. Give cubes of one field.")
    coordinates = np.where(inside, coordinates, 0)
    # Only the part that is needed is filtered.
    start = np.maximum(coordinates[:, inside].min(1).astype(int) - 8, 0)
    part = tuple(map(slice, start, coordinates.max((1, 2)).astype(int) + 9))
    coordinates = (coordinates - start[:, None, None]).clip(0)

    def regridded(plane: np.ndarray) -> np.ndarray:
        valid, kept = np.isfinite(plane := plane[part]), inside
        if not valid.all():
            share = ndimage.map_coordinates(valid.astype(np.float32), coordinates, order=1, mode="nearest")
            kept = inside & (share > _LEAST_VALID_SHARE)
        return np.where(
            kept, ndimage.map_coordinates(np.nan_to_num(plane), coordinates, mode="nearest"), np.float32(np.nan)
        )

    return regridded


def _regridded(observation: Observation, grid: SkyGrid, scratch: Path) -> Observation:
    """Regrids the cubes onto `grid`, and rotates Q + iU so that angles count from its north."""
    if (original := observation.grid).matches(grid):
        return observation
    log.info("Regridding the band at %.4g MHz onto the first.", observation.freq_hz.mean() / 1e6)
    regridded, stacks, rotation = _regridder(original, grid), dict(observation.stacks), np.complex64(1)
    if original.wcs.wcs.lngtyp != grid.wcs.wcs.lngtyp:

        def phasor(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            where = grid.position(x, y)
            angle_rad = 2 * np.radians(original.north_deg(where) - grid.north_deg(where))
            return np.stack([np.cos(angle_rad), np.sin(angle_rad)])

        coarse = CoarseGrid.of(phasor, grid.shape, 1 + max(grid.shape) // _NODES_A_SIDE)
        cos, sin = coarse.at(*map(np.arange, grid.shape))
        rotation = cos + np.complex64(1j) * sin

    def planes(stack: Stack) -> Iterator[np.ndarray]:
        return (regridded(stack.select(np.array([channel])).read(ALL, ALL)[0]) for channel in range(len(stack.file)))

    shape = (len(observation.number), *grid.shape)
    arrays = {stokes: DiskArray.create(scratch_file(scratch), shape) for stokes in "QU"}
    for q, u in zip(planes(stacks["Q"]), planes(stacks["U"]), strict=True):
        rotated = (q + np.complex64(1j) * u) * rotation
        arrays["Q"].append(rotated.real)
        arrays["U"].append(rotated.imag)
    stacks |= {stokes: stacks[stokes].stored_in(array) for stokes, array in arrays.items()}
    if "I" in stacks:
        stacks["I"] = stacks["I"].rewritten(planes(stacks["I"]), grid.shape, scratch)
    edge_noise = regridded(observation.edge_noise.read(slice(1), ALL, ALL)[0]) if observation.edge_noise else None
    return replace(observation, stacks=stacks, grid=grid, edge_noise=_as_planes(edge_noise, scratch))


def _as_planes(image: np.ndarray | None, scratch: Path) -> Planes | None:
    """Stores a map (y, x) of `edge_noise` in `scratch`, with 1 for blanks."""
    if image is None:
        return None
    array = DiskArray.create(scratch_file(scratch), (1, *image.shape))
    array.append(np.fmax(image, 1))
    return Planes(array, Axes(1, 2, 3, None))


def _one_stack(stacks: Sequence[Stack], beam: np.ndarray) -> Stack:
    """Concatenates the channels of stacks that all have this beam."""
    first_files = np.cumsum([0, *(len(stack.files) for stack in stacks)])
    file = np.concatenate([stack.file + first for stack, first in zip(stacks, first_files, strict=False)])
    plane, factor, freq_hz, width_hz = (
        np.concatenate([getattr(stack, name) for stack in stacks])
        for name in ("plane", "factor", "freq_hz", "width_hz")
    )
    files = tuple(planes for stack in stacks for planes in stack.files)
    return Stack(files, file, plane, factor, freq_hz, width_hz, np.tile(beam, (len(file), 1)))


def _leakage_error(calibrations: Sequence[Calibration], grid: SkyGrid) -> CoarseGrid | None:
    """A map of the largest error of the bands' solved leakage, or None if none was solved."""
    if not (
        fields := [
            calibration.field
            for calibration in calibrations
            if calibration.field and calibration.field.solution.leakage
        ]
    ):
        return None

    def largest(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.max([field.error_within_grid(grid.position(x, y)) for field in fields], 0)[None]

    return CoarseGrid.of(largest, grid.shape, 1 + max(grid.shape) // _NODES_A_SIDE)


def join_cubes(
    bands: Sequence[tuple[Observation, Calibration]], scratch: Path
) -> tuple[Observation, JoinedCalibration]:
    """Joins bands that have been smoothed to one beam. Channels are numbered through the bands, in the given order."""
    first, parts, count = bands[0][0], [], 0
    if len({"I" in observation.stacks for observation, _ in bands}) > 1 or any(
        cubes.whole_band_hz for cubes, _ in bands
    ):
        raise InputError("To make maps of several bands, give a cube of Stokes I for each of them, or for none.")
    check_disk_space(
        scratch, 20 * sum(len(cubes.number) for cubes, _ in bands) * int(np.prod(first.grid.shape)), "Joining"
    )
    for observation, calibration in bands:
        to_jansky = jansky_per_beam(observation.unit, observation.beams_of("Q"), observation.freq_hz, observation.grid)
        prepared = observation.scaled(to_jansky)
        prepared = _regridded(
            _corrected(prepared, calibration, scratch) if calibration else prepared, first.grid, scratch
        )
        dropped = tuple((count + number, hz, reason) for number, hz, reason in prepared.dropped)
        parts.append(replace(prepared, number=count + prepared.number, dropped=dropped))
        count += len(prepared.number) + len(dropped)
    by_frequency = np.argsort([part.freq_hz.mean() for part in parts], kind="stable")
    edges = [part.edge_noise.read(slice(1), ALL, ALL)[0] for part in parts if part.edge_noise]
    joined = replace(
        first,
        stacks={
            stokes: _one_stack([part.stacks[stokes] for part in parts], np.asarray(first.beam))
            for stokes in first.stacks
        },
        unit="Jy/beam" if first.unit else "",
        number=np.concatenate([part.number for part in parts]),
        noise_factor=np.concatenate([part.noise_factor for part in parts]),
        receiver=np.repeat(by_frequency.argsort(), [len(part.number) for part in parts]).astype(np.int8),
        dropped=sum((part.dropped for part in parts), ()),
        edge_noise=_as_planes(np.fmax.reduce(edges) if edges else None, scratch),
        from_imager=any(part.from_imager for part in parts),
        may_be_uncleaned=any(part.may_be_uncleaned for part in parts),
    )
    each = tuple((bands[number][1], band_of(bands[number][0])) for number in by_frequency)
    calibration = JoinedCalibration(each=each, error=_leakage_error([applied for _, applied in bands], first.grid))
    return joined.select(np.argsort(joined.freq_hz, kind="stable")), calibration
