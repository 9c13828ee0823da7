"""The beam in pixels, and the correlation of the noise between pixels, measured on patches of the images."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from ...faraday.band import FWHM_PER_SIGMA, Band
from ...faraday.noise.spatial import PixelCorrelation, measure_pixel_correlation
from .observation import Observation

_PATCH_BEAMS, _REACH_BEAMS = 16, 2.5  # a correlation 1.4 times as wide as the beam is down to 0.0002 at that reach
_CHANNELS, _PATCHES, _VOXELS = 24, 12, 1_500_000  # the correlation is then good to 0.005 at each lag
_PATCHES_TRIED_A_SIDE = 8
_LEAST_BEAM_PIXELS, _BEAM_ROUNDS = 2.0, 4


def _patches(observation: Observation, side: int) -> Iterator[np.ndarray]:
    """Those that are not blank in their middle, in an order that spreads the first ones over the image."""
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
    """The beam's covariance in pixels (x, y), and the noise's correlation.

    Images that state no beam are taken to have one as wide as that correlation. Where there are too few valid pixels
    to measure it, it is taken to be the beam.
    """
    count = len(observation.number)
    some = observation.select(np.unique(np.linspace(0, count - 1, min(count, _CHANNELS)).round().astype(int)))
    band, stated = Band.of(some.freq_hz, some.stacks["Q"].width_hz), observation.beam_covariance_pixels2
    width = observation.beam_pixels
    for _ in range(_BEAM_ROUNDS):
        beam = np.eye(2) * (width / FWHM_PER_SIGMA) ** 2 if stated is None else stated
        reach, patches = int(np.ceil(_REACH_BEAMS * width)), _patches(some, int(_PATCH_BEAMS * max(width, 2)))
        found = measure_pixel_correlation(patches, band, max(phi_max_radm2, band.default_phi_max_radm2), reach)
        correlation = found or PixelCorrelation.gaussian(beam, reach)
        if stated is not None or abs(np.log(max(correlation.fwhm_pixels, _LEAST_BEAM_PIXELS) / width)) < 0.05:
            break
        width = max(correlation.fwhm_pixels, _LEAST_BEAM_PIXELS)
    return beam, correlation
