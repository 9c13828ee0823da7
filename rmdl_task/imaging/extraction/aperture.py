"""Weighted means of the pixels at each source, and at probes in a ring around it.

A probe is measured just as the source is, so the scatter of the probes is the source's noise, however that noise is
correlated between pixels. Offsets are (..., 2), x then y, in pixels.
"""

from dataclasses import dataclass

import numpy as np

from ...faraday.band import FWHM_PER_SIGMA
from ..beams import covariance_deg2

# The weights have k times the beam's covariance. That costs a variance of (1 + k)^2 / (1 + 2k) in noise shaped like
# the beam, and (1 + k)^2 / 4k in white noise; at 1/2 both are 6% in rms.
_WEIGHT_SHARE = 0.5
_WEIGHT_REACH_SIGMA = 2.7  # 97% of the weight; the flux is scaled for the pixels that are used
# In beam widths. At 2 a point source has fallen to 6e-4 in the weighted mean; 5 is the outer radius of SPICE-RACS.
CLEAR_BEAMS, OUTER_BEAMS = 2.0, 5.0
_PIXELS_A_BEAM = 3  # finer sampling adds nothing, so only every nth pixel is read


def _lattice(reach: int) -> np.ndarray:
    return np.indices((2 * reach + 1,) * 2).reshape(2, -1).T - reach


def _gaussian(offsets_deg: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """(channel, source, pixel), from offsets (source, pixel, 2) and a covariance (channel, 2, 2) for each channel."""
    products = (offsets_deg[..., None] * offsets_deg[..., None, :]).reshape(-1, 4)
    exponent = np.linalg.inv(covariance).reshape(-1, 4) @ products.T
    return np.exp(-0.5 * exponent).astype(np.float32).reshape(len(covariance), *offsets_deg.shape[:2])


@dataclass(frozen=True)
class Means:
    """One Stokes parameter, in the cube's unit. Place 0 is the source, and the probes follow."""

    value: np.ndarray  # (channel, source, place); NaN where all pixels are blank
    cover: np.ndarray  # the same shape: the share of the weight that is on valid pixels
    gain: np.ndarray  # (channel, source): the value that a point source with a peak of 1 gives
    weight: np.ndarray  # (channel, source, pixel), with a sum of 1 over the pixels
    response: np.ndarray  # that times a point source

    def fill(self, channels: slice, values: np.ndarray, outside: np.ndarray) -> None:
        """Takes these channels' means of values (channel, source, place, pixel), but for those `outside` the image."""
        value, cover, gain = self.value[channels], self.cover[channels], self.gain[channels]
        weight, response = self.weight[channels], self.response[channels]
        value[:] = (values @ weight[..., None])[..., 0]
        # The few means that touch a blank are taken again without it.
        channel, source, place = again = np.nonzero(np.isnan(value) | outside.any(-1))
        valid = np.isfinite(values[again]) & ~outside[source, place]
        cover[again] = (weight[channel, source] * valid).sum(-1)
        scale = 1 / np.where(cover[again] > 0, cover[again], np.float32(np.nan))
        value[again] = (weight[channel, source] * np.where(valid, values[again], 0)).sum(-1) * scale
        own = channel[place == 0], source[place == 0]
        gain[own] = (response[own] * valid[place == 0]).sum(-1) * scale[place == 0]


@dataclass(frozen=True, eq=False)
class Aperture:
    footprint: np.ndarray  # the offsets that one mean takes
    probes: np.ndarray  # the offsets of the probes from the source
    to_beams: np.ndarray  # turns an offset into beam widths along the beam's axes
    correlation: np.ndarray  # (probe, probe), for noise that is shaped like the beam
    diameter_deg: float
    beam_covariance_deg2: np.ndarray  # of the common beam

    @classmethod
    def of(cls, common_beam: np.ndarray, beams: np.ndarray, to_sky: np.ndarray) -> "Aperture":
        """Lays out the pixels of one mean, and the probes.

        Args:
            common_beam: One to which every channel's beam could be smoothed.
            beams: (channel, 3): their own.
            to_sky: (2, 2): turns a step in pixels into degrees east and north.
        """
        common = covariance_deg2(common_beam)
        variances, axes = np.linalg.eigh(common)
        to_beams = (axes / (FWHM_PER_SIGMA * variances**0.5)).T @ to_sky
        # The smallest beam needs the finest sampling, and the widest weights to reach the common resolution.
        shares = np.linalg.eigvals(np.linalg.solve(common, covariance_deg2(beams))).real.min(1)
        narrow_pixels, wide_pixels = 1 / np.linalg.svd(to_beams, compute_uv=False)
        step = max(1, int(narrow_pixels * shares.min() ** 0.5 / _PIXELS_A_BEAM))
        radius = _WEIGHT_REACH_SIGMA * (1 + _WEIGHT_SHARE - shares.min()) ** 0.5 / FWHM_PER_SIGMA
        footprint = step * _lattice(int(radius * wide_pixels / step) + 2)
        # A source lies up to half a pixel from the middle.
        footprint = footprint[np.hypot(*to_beams @ footprint.T) <= radius + 0.5 / narrow_pixels]

        probes = np.unique(np.round(np.linalg.solve(to_beams, _lattice(int(OUTER_BEAMS)).T).T).astype(int), axis=0)
        distance = np.hypot(*to_beams @ probes.T)
        probes = probes[(distance > 0.999 * CLEAR_BEAMS) & (distance < 1.001 * OUTER_BEAMS)]
        apart_sq = ((probes[:, None] - probes) @ to_beams.T) ** 2
        spread = 2 + 2 * _WEIGHT_SHARE - shares.mean()  # a channel's beam, and the weights of both probes
        diameter_deg = 2 * radius * FWHM_PER_SIGMA * float(variances.prod()) ** 0.25
        return cls(footprint, probes, to_beams, 16 ** -(apart_sq.sum(-1) / spread), diameter_deg, common)

    @property
    def probes_beams(self) -> np.ndarray:
        return self.probes @ self.to_beams.T

    def pixels(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """x and y, (source, place, pixel), of all that the means of sources at `centres` (source, 2) take."""
        places = np.concatenate([[[0, 0]], self.probes])
        x, y = np.moveaxis(np.round(centres).astype(int)[:, None, None] + places[:, None] + self.footprint, -1, 0)
        return x, y

    def empty_means(self, centres: np.ndarray, to_sky: np.ndarray, beams: np.ndarray) -> Means:
        """The weights for sources at `centres` (source, 2), in a cube with these `beams` (channel, 3).

        `to_sky` (source, 2, 2) turns an offset there into degrees east and north. Beam and weights add up to one
        resolution in every channel, so that resolved sources keep their spectra.
        """
        offsets_deg = (self.footprint + (np.round(centres) - centres)[:, None]) @ to_sky.swapaxes(1, 2)
        own = covariance_deg2(beams)
        weight = _gaussian(offsets_deg, (1 + _WEIGHT_SHARE) * self.beam_covariance_deg2 - own)
        weight /= weight.sum(-1, keepdims=True)
        response = weight * _gaussian(offsets_deg, own)
        value, cover = np.ones((2, len(beams), len(centres), 1 + len(self.probes)), np.float32)
        return Means(value, cover, response.sum(-1), weight, response)
