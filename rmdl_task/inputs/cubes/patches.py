"""Reading the patches of the images on which the correlation of the noise between pixels is measured."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from ...faraday.band import Band
from ...imaging.noise.pixel_correlation import PixelCorrelation, measure_beam_and_correlation
from .observation import Observation

_CHANNELS, _PATCHES, _VOXELS = 24, 12, 1_500_000  # the correlation is then good to 0.005 at each lag
_PATCHES_TRIED_A_SIDE = 8


def _patches(observation: Observation, side: int) -> Iterator[np.ndarray]:
    """Yields square patches of Q + iU (channel, y, x) that are not blank in their middle, spread over the image."""
    shape = observation.grid.shape
    starts = [
        np.linspace(0, max(0, length - side), np.clip(length // side, 1, _PATCHES_TRIED_A_SIDE)).astype(int)
        for length in shape
    ]
    middles = (
        np.minimum(start + side // 2, (start + length) // 2) for start, length in zip(starts, shape, strict=True)
    )
    filled = np.isfinite(observation.read(*middles)[0]).any(0).ravel()
    corners = np.array(list(product(*starts)))[filled if filled.any() else slice(None)]
    count = int(np.clip(_VOXELS // (side**2 * len(observation.number)), 3, _PATCHES))
    for y, x in np.random.default_rng(0).permutation(corners)[:count]:
        q, u = observation.read(slice(y, y + side), slice(x, x + side))
        yield q + np.complex64(1j) * u


def beam_and_correlation(observation: Observation, phi_max_radm2: float) -> tuple[np.ndarray, PixelCorrelation]:
    """Returns the beam's covariance in pixels (x, y), and measures the noise's correlation on some of the channels."""
    count = len(observation.number)
    subset = observation.select(np.unique(np.linspace(0, count - 1, min(count, _CHANNELS)).round().astype(int)))
    band, stated = Band.of(subset.freq_hz, subset.stacks["Q"].width_hz), observation.beam_covariance_pixels2
    return measure_beam_and_correlation(partial(_patches, subset), band, phi_max_radm2, stated, observation.beam_pixels)
