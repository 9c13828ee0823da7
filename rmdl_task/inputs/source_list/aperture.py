"""Weighted means of the pixels at each source, and at probes in a ring around it.

A probe is measured just as the source is, so the scatter of the probes is the source's noise, however that noise is
correlated between pixels. Offsets are (..., 2), x then y, in pixels.
"""

from dataclasses import dataclass

import numpy as np

from ...faraday.band import FWHM_PER_SIGMA
from ..cubes.beams import covariance_deg2
from ..cubes.observation import Observation

# The weights have k times the beam's covariance. That costs a variance of (1 + k)^2 / (1 + 2k) in noise shaped like
# the beam, and (1 + k)^2 / 4k in white noise; at 1/2 both are 6% in rms.
_WEIGHT_SHARE = 0.5
_WEIGHT_REACH_SIGMA = 2.7  # 97% of the weight; the flux is scaled for the pixels that are used
# In beam widths. At 2 a point source has fallen to 6e-4 in the weighted mean; 5 is the outer radius of SPICE-RACS.
CLEAR_BEAMS, OUTER_BEAMS = 2.0, 5.0
_PIXELS_A_BEAM = 3  # finer sampling adds nothing, so only every nth pixel is read
_VOXELS_AT_ONCE = 2**20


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

    def fill(
        self, channels: slice, values: np.ndarray, outside: np.ndarray, weight: np.ndarray, response: np.ndarray
    ) -> None:
        """From values (channel, source, place, pixel). `response` is `weight` times a point source."""
        value, cover, gain = self.value[channels], self.cover[channels], self.gain[channels]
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

    @classmethod
    def of(cls, observation: Observation) -> "Aperture":
        """For cubes that have a sky WCS and a common beam."""
        common, to_sky = covariance_deg2(np.asarray(observation.beam)), observation.grid.east_north_deg()
        variances, axes = np.linalg.eigh(common)
        to_beams = (axes / (FWHM_PER_SIGMA * variances**0.5)).T @ to_sky
        # The smallest beam needs the finest sampling, and the widest weights to reach the common resolution.
        shares = np.linalg.eigvals(np.linalg.solve(common, covariance_deg2(observation.beams_of("Q")))).real.min(1)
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
        return cls(footprint, probes, to_beams, 16 ** -(apart_sq.sum(-1) / spread), diameter_deg)

    @property
    def probes_beams(self) -> np.ndarray:
        return self.probes @ self.to_beams.T

    def measure(self, observation: Observation, pixel: np.ndarray, to_sky: np.ndarray) -> dict[str, Means]:
        """Each Stokes parameter, for sources at `pixel` (source, 2) on the image.

        `to_sky` (source, 2, 2) turns an offset there into degrees east and north.
        """
        middle, (rows, columns) = np.round(pixel).astype(int), observation.grid.shape
        places = np.concatenate([[[0, 0]], self.probes])
        x, y = np.moveaxis(middle[:, None, None] + places[:, None] + self.footprint, -1, 0)
        outside = ~observation.grid.holds(x, y)
        x, y = x.clip(0, columns - 1), y.clip(0, rows - 1)
        offsets_deg = (self.footprint + (middle - pixel)[:, None]) @ to_sky.swapaxes(1, 2)

        common, channels = covariance_deg2(np.asarray(observation.beam)), np.arange(len(observation.number))
        means, weights = {}, {}
        for stokes in observation.stacks:
            # Beam and weights add up to one resolution in every channel, so that resolved sources keep their spectra.
            own = covariance_deg2(observation.beams_of(stokes))
            weight = _gaussian(offsets_deg, (1 + _WEIGHT_SHARE) * common - own)
            weight /= weight.sum(-1, keepdims=True)
            weights[stokes] = weight, weight * _gaussian(offsets_deg, own)
            shape = (len(channels), *x.shape[:2])
            value, cover = np.ones((2, *shape), np.float32)
            means[stokes] = Means(value, cover, weights[stokes][1].sum(-1))
        step = max(1, _VOXELS_AT_ONCE // x.size)
        for some in (slice(start, start + step) for start in range(0, len(channels), step)):
            part = observation.select(channels[some])
            values = dict(zip("QU", part.read_points(y, x), strict=True))
            values |= {"I": part.stacks["I"].read_points(y, x)} if "I" in part.stacks else {}
            for stokes, found in means.items():
                found.fill(some, values[stokes], outside, *(array[some] for array in weights[stokes]))
        return means
