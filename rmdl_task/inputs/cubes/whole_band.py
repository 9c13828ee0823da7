"""Stokes I as one image of the whole band (MFS), which a spectral index carries to each channel."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...faraday.band import TYPICAL_INDEX
from ...parset.options import Settings
from ...parset.values import MAX_INDEX
from ..disk_space import check_disk_space
from .maps import open_map
from .observation import Observation
from .stack import ALL

_INDEX_SPREAD = 0.5  # a choice, 1 sigma: it holds flat cores and steep relics within 1.5 sigma of the typical index
_BAND_MEAN_ERR = 0.02  # by which the mean of a typical spectrum over a 2:1 band exceeds its value in the middle


def with_spectral_index(observation: Observation, settings: Settings, scratch: Path) -> Observation:
    """Scales a whole-band Stokes I to each channel by a power law. A cube stays as it is. Raises `InputError`."""
    index = settings.stokes_i_index
    if observation.whole_band_hz is None:
        if index is not None:
            raise InputError("stokes_i_index needs a stokes_i that is one image of the whole band. Leave it out.")
        return observation
    if observation.unit == "K":
        raise InputError("A stokes_i of the whole band cannot be in K. Convert all images to Jy/beam.")
    if index is None and (settings.sources or settings.corrects_leakage):
        raise InputError(
            f"{'sources' if settings.sources else 'A correction for leakage'} needs Stokes I in each channel, but "
            "stokes_i is one image. Give a cube, or its spectral index as stokes_i_index."
        )
    stack, ratio = observation.stacks["I"], (observation.freq_hz / observation.whole_band_hz).astype(np.float32)
    if isinstance(index, str):
        indices = open_map(index, "stokes_i_index", observation.grid, scratch, "bilinear").read(slice(1), ALL, ALL)[0]
        check_disk_space(scratch, indices.nbytes * len(ratio), "Spreading Stokes I over the band")
        # Maps of the index are blank, or mere noise, where Stokes I is faint.
        indices = np.where(np.abs(indices) <= MAX_INDEX, indices, np.float32(TYPICAL_INDEX))
        plane = stack.select(np.zeros(1, int)).read(ALL, ALL)[0]
        stack = stack.rewritten(
            (plane * channel_ratio**indices for channel_ratio in ratio), observation.grid.shape, scratch
        )
    else:
        stack = replace(stack, factor=stack.factor * ratio ** (TYPICAL_INDEX if index is None else index))
    return replace(observation, stacks=observation.stacks | {"I": stack})


def whole_band_error(observation: Observation, settings: Settings, reference_hz: float) -> float | None:
    """Returns the relative error of a whole-band Stokes I at `reference_hz`, beside its noise; None for a cube."""
    if observation.whole_band_hz is None:
        return None
    ln_freq_ratio = np.log(reference_hz / observation.whole_band_hz) * (settings.stokes_i_index is None)
    return float(np.hypot(_BAND_MEAN_ERR, _INDEX_SPREAD * ln_freq_ratio))
