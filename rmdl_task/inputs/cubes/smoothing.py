"""Smoothing the channels: to the beam that they can share, and on to the one that `smooth_beam` names."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from ...errors import InputError
from ...imaging.beams import area_ratio, covariance_pixels2, differs, edge_noise, holds, smooth
from ...parset.options import Settings
from ..disk_space import check_disk_space
from .beams import beam_text
from .by_channel import NoiseChange, for_each_channel
from .disk_array import DiskArray
from .image import Axes, Planes, scratch_file
from .observation import Observation
from .patches import beam_and_correlation
from .restoring import restore_channels
from .stack import ALL

log = logging.getLogger(__name__)
_BLANKS_SOUGHT_IN = 5  # channels; a pixel that most of them lack counts as blank
_PIXEL_BYTES = 28  # of a plane that is being smoothed, at the peak


def _per_beam(observation: Observation) -> bool:
    return observation.unit in ("Jy/beam", "")


def _plane(observation: Observation, stokes: str, channel: int, hidden: np.ndarray | None) -> np.ndarray:
    plane = observation.stacks[stokes].select(np.array([channel])).read(ALL, ALL)[0]
    return plane if hidden is None else np.where(hidden, np.float32(np.nan), plane)


def _masked_sources(mask: Planes) -> np.ndarray:
    """A mask (y, x) of the patches that `mask` leaves out, but for any that is larger than all it keeps."""
    # Such a patch is the rest of the sky, over which a kept source must be free to spread.
    kept = np.abs(mask.read(slice(1), ALL, ALL)[0]) > 0
    patch = ndimage.label(~kept)[0]
    return (np.bincount(patch.ravel()) < kept.sum())[patch] & ~kept


def _smoothed(
    observation: Observation, target: np.ndarray, settings: Settings, scratch: Path, hidden: np.ndarray | None = None
) -> Observation:
    """Smooths all channels to `target`, with the `hidden` pixels as blanks."""
    stacks, count, grid = dict(observation.stacks), len(observation.number), observation.grid
    if not (unequal := [stokes for stokes in stacks if differs(observation.beams_of(stokes), target).any()]):
        return observation
    if not grid.on_sky:
        raise InputError(
            "The beam varies with channel, but the images have no sky WCS to smooth them by. Give them one."
        )
    check_disk_space(scratch, 4 * len(unequal) * count * int(np.prod(grid.shape)), "Smoothing the images")
    log.info("Smoothing %s to a common beam of %s.", ", ".join(unequal), beam_text(target))

    arrays = {stokes: DiskArray.create(scratch_file(scratch), (count, *grid.shape)) for stokes in unequal}
    beams, to_sky = {stokes: observation.beams_of(stokes) for stokes in unequal}, grid.east_north_deg()

    def smooth_channel(channel: int) -> float:
        noise = NoiseChange(grid.shape)
        for stokes, array in arrays.items():
            plane = smoothed = _plane(observation, stokes, channel, hidden)
            if differs(beams[stokes][channel], target) and np.isfinite(plane).any():
                smoothed = smooth(plane, beams[stokes][channel], target, to_sky, _per_beam(observation))
                if stokes == "Q":
                    noise.add(plane, smoothed)
            array.write(smoothed, channel)
        return noise.factor

    plane_bytes = _PIXEL_BYTES * int(np.prod(grid.shape))
    noise_factor = observation.noise_factor * for_each_channel(smooth_channel, count, settings, plane_bytes)
    for stokes, array in arrays.items():
        stacks[stokes] = replace(stacks[stokes].stored_in(array), beams=np.broadcast_to(target, (count, 3)))
    return replace(observation, stacks=stacks, noise_factor=noise_factor, beam=target)


def _chosen_beam(observation: Observation, stated: tuple[float, float, float]) -> np.ndarray:
    """Converts `smooth_beam` to degrees. Raises `InputError` if the images cannot be smoothed to it."""
    target, grid = np.divide(stated, (3600, 3600, 1)), observation.grid
    label = f"smooth_beam, {beam_text(target)},"
    if observation.beam is None or not grid.on_sky:
        missing = "beam. Add BMAJ, BMIN and BPA to their headers" if grid.on_sky else "sky WCS. Give them one"
        raise InputError(f"{label} cannot be reached, because the images have no {missing}.")
    if not holds(target, observation.beam):
        raise InputError(
            f"{label} is smaller in some direction than the data's common beam of {beam_text(observation.beam)}, "
            "and smoothing cannot sharpen an image. Give a beam, in arcsec, that holds that one."
        )
    if target[0] > grid.pixel_deg * min(grid.shape):
        raise InputError(f"{label} is wider than the images. Give a smaller beam, in arcsec.")
    return target


def _edge_noise(observation: Observation, kernel: np.ndarray, scratch: Path, hidden: np.ndarray | None) -> Planes:
    """The map of how much noisier smoothing leaves the pixels beside blanks and edges."""
    channels = np.unique(np.linspace(0, len(observation.number) - 1, _BLANKS_SOUGHT_IN).astype(int))
    votes = sum(np.isfinite(_plane(observation, "Q", channel, hidden)).astype(np.uint8) for channel in channels)
    array = DiskArray.create(scratch_file(scratch), (1, *observation.grid.shape))
    array.append(edge_noise(np.asarray(votes) > len(channels) / 2, kernel))
    return Planes(array, Axes(1, 2, 3, None))


def smooth_channels(
    observation: Observation, settings: Settings, scratch: Path, mask: Planes | None = None
) -> Observation:
    """Brings all channels to one Gaussian beam: that of `smooth_beam`, or else the common one. Raises `InputError`.

    Sources that the `mask` leaves out are blanked before `smooth_beam` can spread them.
    """
    hidden = _masked_sources(mask) if mask and settings.smooth_beam else None
    target = _chosen_beam(observation, settings.smooth_beam) if settings.smooth_beam else observation.beam
    if target is not None and observation.grid.on_sky and differs(beams := observation.beams_of("Q"), target).any():
        to_sky = observation.grid.east_north_deg()
        mean_kernel = covariance_pixels2(target, to_sky) - covariance_pixels2(beams, to_sky).mean(0)
        observation = replace(observation, edge_noise=_edge_noise(observation, mean_kernel, scratch, hidden))
    observation = restore_channels(observation, settings, scratch, for_points=False)
    if target is None or (common := observation.beam) is None:
        return observation
    if not differs(common, target):
        return _smoothed(observation, common, settings, scratch)
    to_sky = observation.grid.east_north_deg()
    kernel = covariance_pixels2(target, to_sky) - covariance_pixels2(common, to_sky)
    if not (settings.noise_file or settings.noise_map):
        return _smoothed(observation, target, settings, scratch, hidden)
    # A stated noise must be scaled too. After this much smoothing, emission that was faint dominates the median modulus
    # of the pixels, so the factor comes from the noise's correlation.
    observation = _smoothed(observation, common, settings, scratch)
    correlation = beam_and_correlation(observation, settings.phi_max or 0)[1]
    gain = correlation.variance_after(kernel) ** 0.5 * (area_ratio(target, common) if _per_beam(observation) else 1)
    noise_factor = observation.noise_factor * np.float32(gain)
    return replace(_smoothed(observation, target, settings, scratch, hidden), noise_factor=noise_factor)
