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
    """Smooths a map with a Gaussian beam of unit sum.

    Args:
        values: (y, x), in any unit.
        beam_pixels: The FWHM along y and along x.
    """
    return ndimage.gaussian_filter(values, np.divide(beam_pixels, FWHM_PER_SIGMA))


def turbulence(
    rng: np.random.Generator, shape: tuple[int, int], beam_pixels: tuple[float, float], outer_beams: float = OUTER_BEAMS
) -> np.ndarray:
    """Draws a Kolmogorov random field, smoothed by the beam.

    Args:
        rng: The source of random numbers.
        shape: The map's size (y, x) in pixels.
        beam_pixels: The beam's FWHM along y and along x.
        outer_beams: The outer scale of the turbulence.

    Returns:
        (y, x), with a mean of 0. Its rms would be 1 over an area far larger than the outer scale.
    """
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
        """Computes the noise-free Q + iU of a box, as (channel, pixel) in the unit of `pol_int`.

        Args:
            band: The channels.
            ys, xs: The box's rows and columns.
        """
        flux, rm, angle = (part[ys, xs].ravel() for part in (self.pol_int, self.rm_radm2, self.angle_rad))
        polarisation = np.zeros((len(band), len(flux)), np.complex64)
        if (emitting := flux > 0).any():
            parts = [torch.tensor(part[None, emitting], dtype=torch.float32) for part in (flux, rm, angle, 0 * rm)]
            polarisation[:, emitting] = observe(band, Sources(*parts, index=torch.full((1,), INDEX))).numpy()  # type: ignore[misc]
        return polarisation

    def total(self, band: Band, ys: slice, xs: slice, fraction: float) -> np.ndarray:
        """Computes the noise-free Stokes I of a box, as (channel, pixel) in the unit of `pol_int`.

        Args:
            band: The channels.
            ys, xs: The box's rows and columns.
            fraction: The polarised fraction.
        """
        return np.outer((band.freq_hz / band.reference_hz) ** INDEX, self.pol_int[ys, xs] / fraction).astype(np.float32)
