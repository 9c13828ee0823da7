"""Field calibration on cubes. The calibrators are found in Stokes I, so no list, region or mask changes them."""

from dataclasses import replace

import numpy as np

from ...analysis.batch import Batch
from ...faraday.band import MIN_CHANNELS
from ...faraday.flags import Flag
from ...imaging.blocks import blocks_of
from ...imaging.field_calibration.calibrators import LEAST_SNR, choose_calibrators, compact_peaks
from ...imaging.field_calibration.solution import MIN_CALIBRATORS
from ...parset.options import Settings
from ..calibration import Calibration
from ..cubes.field_noise import band_of
from ..cubes.observation import Observation
from ..field_calibration import solve_on_grid
from .extraction import as_batch, extract, in_jansky
from .listed import LEAST_BEAM_PIXELS, ListedSources

_SEARCHED_CHANNELS = 4  # on 288 channels, a source of S/N 70 is 8 sigma in their mean
_BLOCK_SIDE_PIXELS, _MARGIN_BEAMS, _LEAST_APART_BEAMS = 1024, 3, 5


def _compact_sources(observation: Observation, beam_covariance_pixels2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds the compact sources of the whole Stokes I image. Returns their pixels x + iy, and their peaks."""
    stack, shape, by_block = observation.stacks["I"], observation.grid.shape, []
    usable = np.flatnonzero(np.isfinite(stack.factor))
    spread = np.linspace(0, len(usable) - 1, 2 * _SEARCHED_CHANNELS + 1)[1::2].astype(int)
    stack = stack.select(usable[np.unique(spread)])
    for block in blocks_of(shape, _BLOCK_SIDE_PIXELS):
        outer, inner = block.padded([2 + int(_MARGIN_BEAMS * observation.beam_pixels)] * 2, shape)
        planes = stack.read(*outer)
        if np.isnan(image := planes.mean(0)).any():
            count = np.isfinite(planes).sum(0, np.float32)
            image = np.nansum(planes, 0) / np.where(count > 0, count, np.nan)
        pixel, peak = compact_peaks(image, beam_covariance_pixels2)
        x, y = pixel.T
        in_block = (inner.xs.start <= x) & (x < inner.xs.stop) & (inner.ys.start <= y) & (y < inner.ys.stop)
        by_block.append(np.stack([x + outer.xs.start, y + outer.ys.start, peak])[:, in_block])
    x, y, peak = np.concatenate(by_block, 1)
    return x + 1j * y, peak


def with_field_solution(calibration: Calibration, observation: Observation, settings: Settings) -> Calibration:
    """Adds to a calibration what the field's own sources show. `observation` has been through `choose_beam`."""
    beam, grid = observation.beam_covariance_pixels2, observation.grid
    if settings.field_calibration == "none" or "I" not in observation.stacks or beam is None:
        return calibration
    if observation.beam_pixels < 2 * LEAST_BEAM_PIXELS:
        return calibration
    position, peak = _compact_sources(observation, beam)
    chosen = choose_calibrators(position, peak, _LEAST_APART_BEAMS * observation.beam_pixels)
    if len(chosen) < MIN_CALIBRATORS:
        return calibration
    pixel, wanted = np.c_[position.real, position.imag], np.isin(np.arange(len(peak)), chosen)
    listed = ListedSources(observation, [""] * len(peak), grid.position(*pixel.T), pixel, wanted, subtract=True)
    parts = []
    for group in listed.groups():
        extracted = extract(group)
        batch = in_jansky(as_batch(group, extracted), observation)
        snr = np.sqrt(np.nansum((batch.i / batch.sigma) ** 2 - 1, 0).clip(0))  # type: ignore[operator]
        clear = np.array([not source.flags & (Flag.EDGE | Flag.BLENDED) for source in extracted])
        enough = np.isfinite(batch.q + batch.sigma + batch.i).sum(0) >= MIN_CHANNELS  # type: ignore[operator]
        parts.append(batch.take(np.flatnonzero(clear & enough & (snr >= LEAST_SNR))))
    batch, band = Batch.join(parts), band_of(observation)
    batch = calibration.without_given_leakage(batch, band, tuple(pixel[batch.row].T))
    removed_rm, with_leakage = calibration.earlier_rm_radm2, calibration.leakage is None
    return replace(
        calibration, field=solve_on_grid(batch, band, grid, position[batch.row], settings, removed_rm, with_leakage)
    )
