"""Extended emission behind a turbulent Faraday screen, as maps of the truth."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import fft, ndimage

from ..band import FWHM_PER_SIGMA, Band
from .sources import Sources, observe

OUTER_BEAMS = 40.0  # the largest eddies: about 200 kpc in a cluster at z = 0.05, seen with MeerKAT
INDEX = -1.0  # of a relic


def through_beam(values: np.ndarray, beam_pixels: tuple[float, float]) -> np.ndarray:
    """(y, x) values smoothed by a beam with these FWHMs along y and x."""
    return ndimage.gaussian_filter(values, np.divide(beam_pixels, FWHM_PER_SIGMA))


def turbulence(
    rng: np.random.Generator, shape: tuple[int, int], beam_pixels: tuple[float, float], outer_beams: float = OUTER_BEAMS
) -> np.ndarray:
    """A Kolmogorov field as the beam sees it, with mean 0, and an rms of 1 over an area far larger than its eddies."""
    # It is drawn on a field that holds the eddies, so that a small map is as rough as a large one.
    size = [max(length, int(2 * outer_beams * width)) for length, width in zip(shape, beam_pixels, strict=True)]
    k_sq = (beam_pixels[0] * fft.fftfreq(size[0])[:, None]) ** 2 + (beam_pixels[1] * fft.rfftfreq(size[1])) ** 2
    amplitude = (k_sq + outer_beams**-2) ** (-11 / 12) * np.exp(-2 * k_sq * (np.pi / FWHM_PER_SIGMA) ** 2)
    field = fft.irfft2(fft.rfft2(rng.standard_normal(size)) * amplitude, size)
    part = field[: shape[0], : shape[1]] / field.std()
    return part - part.mean()


@dataclass(frozen=True, eq=False)
class Emission:
    """Maps (y, x) of one thin component."""

    pol_int: np.ndarray  # at the reference frequency
    rm_radm2: np.ndarray
    angle_rad: np.ndarray

    def polarisation(self, band: Band, ys: slice, xs: slice) -> np.ndarray:
        """Q + iU of these pixels, (channel, pixel)."""
        flux, rm, angle = (part[ys, xs].ravel() for part in (self.pol_int, self.rm_radm2, self.angle_rad))
        found = np.zeros((len(band), len(flux)), np.complex64)
        if (lit := flux > 0).any():
            parts = [torch.tensor(part[None, lit], dtype=torch.float32) for part in (flux, rm, angle, 0 * rm)]
            found[:, lit] = observe(band, Sources(*parts, index=torch.full((1,), INDEX))).numpy()  # type: ignore[misc]
        return found

    def total(self, band: Band, ys: slice, xs: slice, fraction: float) -> np.ndarray:
        """Stokes I of the same, for this polarised fraction."""
        return np.outer((band.freq_hz / band.reference_hz) ** INDEX, self.pol_int[ys, xs] / fraction).astype(np.float32)
