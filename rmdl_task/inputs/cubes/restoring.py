"""Restoring the images anew, so that the cleaned and the uncleaned emission have one Gaussian beam."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress, groupby
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...imaging.beams import covariance_pixels2, differs, smooth, smoothing_cover
from ...imaging.blocks import blocks_of
from ...imaging.dirty_beam import Convolver, extended_share, filter_reach, gaussian_kernel, residual_kernel
from ...parset.options import Settings
from ...parset.values import size_bytes
from ..disk_space import check_disk_space
from .by_channel import NoiseChange, for_each_channel
from .disk_array import DiskArray
from .image import scratch_file
from .imager_planes import ImagerPlanes, UnusablePSF, find_imager_planes
from .observation import Observation

log = logging.getLogger(__name__)
_PIXEL_BYTES = 64  # of a block with its margin, at the peak
_LARGEST_SIDE = 2048  # pixels; the memory of a larger block is better spent on more threads
# A choice: a channel is dropped if it keeps under this share of what the others do of a source so many beams wide.
_EXTENDED_BEAMS, _LEAST_SHARE = 4, 0.8


class _Filters:
    """Makes the filters of a plane's residual and model. The Stokes parameters of a channel mostly share them."""

    def __init__(self, reach: int, for_points: bool) -> None:
        self.reach, self.for_points = reach, for_points
        self._last: tuple[np.ndarray, np.ndarray, Convolver, Convolver] | None = None

    def __call__(self, planes: ImagerPlanes, beam_pixels2: np.ndarray) -> tuple[Convolver, Convolver]:
        psf = planes.read_psf(self.reach)
        if not (self._last and np.array_equal(self._last[0], psf) and np.array_equal(self._last[1], beam_pixels2)):
            kernel = residual_kernel(psf, beam_pixels2, self.reach, self.for_points)
            self._last = psf, beam_pixels2, Convolver(kernel), Convolver(gaussian_kernel(beam_pixels2))
        return self._last[2:]


def _restored_strips(
    planes: ImagerPlanes, target: np.ndarray, shape: tuple[int, int], side: int, filters: _Filters
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yields each strip of one plane: its first row, and its pixels (y, x) as given and as restored.

    The new beam is `target`. The work is done in square blocks of `side` pixels.
    """
    beam, reach = covariance_pixels2(target, planes.to_sky), filters.reach
    filter_residual, restore_model = filters(planes, beam)
    for ys, row in groupby(blocks_of(shape, side), lambda block: block.ys):
        parts = []
        for block in row:
            outer, inner = block.padded((reach, reach), shape)
            image, residual, model, gain = planes.parts(outer)
            near, middle = inner.padded((restore_model.reach,) * 2, outer.shape)
            restored = filter_residual(residual, inner)
            if differs(planes.beam, target):
                smoothing = beam - covariance_pixels2(planes.beam, planes.to_sky)
                restored /= smoothing_cover(np.isfinite(residual[near]), smoothing)[middle]
            if model is None:
                restored += smooth((image - residual)[near], planes.beam, target, planes.to_sky, True)[middle]
            elif model[near].any():
                restored += restore_model(model[near], middle)
            with np.errstate(invalid="ignore"):
                gain = np.broadcast_to(gain, outer.shape)[inner]
                parts.append((image[inner] * gain, restored * gain + 0 * residual[inner]))
        yield ys.start, np.hstack([given for given, _ in parts]), np.hstack([new for _, new in parts])


def _usable_planes(observation: Observation, settings: Settings, scratch: Path) -> dict[str, list[ImagerPlanes]]:
    """Finds the imager's products by Stokes parameter. Q and U have them together or not at all."""
    usable: dict[str, list[ImagerPlanes]] = {}
    for group in ("QU", "I") if settings.psf != "none" else ():
        try:
            wanted = [stokes for stokes in group if stokes in observation.stacks]
            usable |= {stokes: find_imager_planes(observation, stokes, settings.psf, scratch) for stokes in wanted}
        except UnusablePSF as cause:
            if settings.psf != "auto" and group == "QU":
                raise InputError(
                    f"psf = {settings.psf} cannot be used: {cause}. Give the imager's own files, with the residuals "
                    "and models beside the images or the PSFs; or set psf = none."
                ) from None
            if observation.from_imager:
                log.warning("Warning: the dirty beam of %s is not corrected: %s.", " and ".join(group), cause)
    return usable


def _lacks_short_baselines(observation: Observation, channels: list[ImagerPlanes]) -> np.ndarray:
    """A mask of the channels that see far less extended emission than the rest, as after flagging."""
    beam, reach = np.asarray(observation.beam_covariance_pixels2), int(3 * _EXTENDED_BEAMS * observation.beam_pixels)
    psfs = (planes.read_psf(reach) for planes in channels)
    shares = np.array([extended_share(psf, beam, _EXTENDED_BEAMS) if psf.any() else np.nan for psf in psfs])
    return shares < _LEAST_SHARE * np.nanmedian(shares)


def restore_channels(observation: Observation, settings: Settings, scratch: Path, for_points: bool) -> Observation:
    """Brings the residuals from the dirty beam to the common one, for the Stokes parameters that have PSFs.

    `for_points` keeps each channel's own beam instead, and drops no channel. Raises `InputError`.
    """
    usable = _usable_planes(observation, settings, scratch)
    if "Q" in usable and not for_points:
        lacking = _lacks_short_baselines(observation, usable["Q"])
        observation = observation.drop(lacking, "its PSF lacks the short baselines that the others have")
        usable = {stokes: list(compress(channels, ~lacking)) for stokes, channels in usable.items()}
    uncleaned = (observation.from_imager or bool(usable)) and len(usable) < len(observation.stacks)
    observation = replace(observation, may_be_uncleaned=uncleaned)
    if not usable:
        return observation
    count, shape = len(observation.number), observation.grid.shape
    check_disk_space(scratch, 4 * len(usable) * count * int(np.prod(shape)), "Restoring the images")
    log.info("Correcting %s for the dirty beam, with the imager's PSFs.", ", ".join(usable))

    reach = filter_reach(observation.beam_pixels, shape)
    side = int(np.clip((size_bytes(settings.memory_limit) / _PIXEL_BYTES) ** 0.5 - 2 * reach, reach, _LARGEST_SIDE))
    arrays = {stokes: DiskArray.create(scratch_file(scratch), (count, *shape)) for stokes in usable}
    common = np.broadcast_to(np.asarray(observation.beam), (count, 3))
    targets = {stokes: observation.beams_of(stokes) if for_points else common for stokes in usable}

    def restore(channel: int) -> float:
        filters, noise = _Filters(reach, for_points), NoiseChange(shape)
        for stokes, planes in usable.items():
            strips = _restored_strips(planes[channel], targets[stokes][channel], shape, side, filters)
            for first_row, given, restored in strips:
                arrays[stokes].write(restored, channel, first_row)
                if stokes == "Q":
                    noise.add(given, restored, first_row)
        return noise.factor

    block_bytes = _PIXEL_BYTES * (min(side, max(shape)) + 2 * reach) ** 2
    noise_factor = observation.noise_factor * for_each_channel(restore, count, settings, block_bytes)
    stacks = observation.stacks | {
        stokes: replace(observation.stacks[stokes].stored_in(arrays[stokes]), beams=targets[stokes])
        for stokes in usable
    }
    return replace(observation, stacks=stacks, noise_factor=noise_factor)
