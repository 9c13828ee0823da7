"""Weighted means of the pixels at a pattern of places round each source.

Place 0 is the source. The places within 2 beams of it lie half a beam apart, and tell it from its neighbours. Those
beyond are the probes of its ring. All are measured alike, so the scatter of the probes is the noise of one mean,
however that noise is correlated between pixels. Offsets are (..., 2), x then y.
"""

from dataclasses import dataclass

import numpy as np
import torch

from ...faraday.band import FWHM_PER_SIGMA
from ..beams import covariance_deg2
from .gaussians import Layout, packed

# The weights have k times the beam's covariance. That costs a variance of (1 + k)^2 / (1 + 2k) in noise shaped like
# the beam, as an interferometer's is, and (1 + k)^2 / 4k in white noise. At 1/4 those are 2% and 25% in rms.
WEIGHT_SHARE = 0.25
# The radius of those weights, which holds 97% of them; and that of the part that smooths a small beam to the common
# one.
_WEIGHT_REACH_SIGMA, _SMOOTHING_REACH_SIGMA = 2.7, 3.0
# Finer sampling of the common beam and of the smallest adds nothing, so only every nth pixel is read.
_PIXELS_PER_BEAM, _PIXELS_PER_SMALL_BEAM = 2.5, 1.5
_MOST_EXACT_PIXELS = 64  # weights on more pixels are so nearly Gaussian that the model need not take each
CORE_BEAMS, OUTER_BEAMS = 2.0, 4.0  # the radii of the ring, in beam widths
CLEAR_BEAMS = 1.8  # here a point source has fallen to 8e-4 in a mean
# The least share of the weight that must be on valid pixels. The first is for the source, which has about 0.6 on the
# image's last row; the second for any other place; and above the third a mean still has the beam's shape.
_SOURCE_COVER, PLACE_COVER, _WHOLE_COVER = 0.4, 0.7, 0.97


def _lattice(reach: int) -> np.ndarray:
    """All whole offsets (point, 2) up to `reach` along each axis."""
    return np.indices((2 * reach + 1,) * 2).reshape(2, -1).T - reach


def _exponent(offsets: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """The exponent (channel, source, pixel) of Gaussians (channel, 2, 2), at offsets (source, pixel, 2)."""
    products = (offsets[..., None] * offsets[..., None, :]).reshape(-1, 4)
    exponent = -0.5 * np.linalg.inv(covariance).reshape(-1, 4) @ products.T
    return exponent.astype(np.float32).reshape(len(covariance), *offsets.shape[:2])


def _weighted_sums(values: np.ndarray, index: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Sums values (channel, pixel) over `index` (source, place, footprint), giving (source, place, channel)."""
    # `weight` is (channel, source, footprint). Where one channel of it serves all, the sums are several times faster.
    table = torch.from_numpy(values).T.contiguous()
    pixels = torch.from_numpy(index).flatten(0, 1)
    if len(weight) == 1:
        shares = torch.from_numpy(weight[0]).repeat_interleave(index.shape[1], 0)
        sums = torch.nn.functional.embedding_bag(pixels, table, mode="sum", per_sample_weights=shares)
        return sums.numpy().reshape(*index.shape[:2], -1)
    sums = torch.zeros(*index.shape[:2], len(values))
    for taken, shares in zip(pixels.T, torch.from_numpy(weight.T.copy()), strict=True):
        sums.addcmul_(table.index_select(0, taken).view(sums.shape), shares[:, None])
    return sums.numpy()


@dataclass(frozen=True)
class Means:
    """The means of one Stokes parameter, scaled so that a point source gives its peak in the cube at its own place."""

    value: np.ndarray  # (source, place, channel); NaN where too many pixels are blank
    cut: np.ndarray  # (source, place): in how many channels the mean has a value but lacks some blank pixels
    cover: np.ndarray  # (source, channel): the share of the weight on valid pixels, at the source
    weight: np.ndarray  # (channel or 1, source, footprint), which gives that scale
    response: np.ndarray  # the same shape: `weight` times the image of a point source, with a sum of 1

    def fill(self, channels: slice, values: np.ndarray, index: np.ndarray) -> None:
        """Computes and stores the means of some channels.

        Args:
            channels: Which of the band's they are.
            values: (channel, pixel), in the cube's unit, with NaN for blanks.
            index: (source, place, footprint): the pixels of `values` that each mean takes.
        """
        weight, response = (part[channels] if len(part) > 1 else part for part in (self.weight, self.response))
        value = self.value[..., channels]
        value[:] = sums = _weighted_sums(values, index, weight)
        # The few means that touch a blank are taken again without it, unless too much is blank in all channels.
        if not (blank := np.isnan(sums)).any():
            return
        valid = np.isfinite(values)
        source, place = np.divmod(np.unique(np.flatnonzero(blank & valid.any(1)) // len(values)), index.shape[1])
        best_cover = (weight[:, source] * valid.any(0)[index[source, place]]).sum(-1) / weight[:, source].sum(-1)
        recoverable = best_cover.max(0, initial=0) >= np.where(place, PLACE_COVER, _SOURCE_COVER)
        source, place = source[recoverable], place[recoverable]
        pixel_values, weight, is_source = values[:, index[source, place]], weight[:, source], place == 0
        valid = np.isfinite(pixel_values)
        cover = (weight * valid).sum(-1) / weight.sum(-1)
        scale = np.where(cover >= PLACE_COVER, cover, np.float32(np.nan))
        source_response = (response[:, source[is_source]] * valid[:, is_source]).sum(-1)
        scale[:, is_source] = np.where(cover[:, is_source] >= _SOURCE_COVER, source_response, np.nan)
        recomputed = (weight * np.where(valid, pixel_values, np.float32(0))).sum(-1) / scale
        value[source, place] = np.where(blank[source, place], recomputed.T, value[source, place])
        self.cover[source[is_source], channels] = cover[:, is_source].T
        self.cut[source, place] += ((cover < _WHOLE_COVER) & np.isfinite(scale)).sum(0)


@dataclass(frozen=True, eq=False)
class Aperture:
    """The pattern of places round a source, and of pixels round each place. All sources share it."""

    footprint: np.ndarray  # the offsets in pixels that one mean takes
    places: np.ndarray  # the offsets in pixels from the source: itself, the rest of the core, and the probes
    area: np.ndarray  # (place): the sky that each stands for, in square beam widths
    probes: slice  # of the places
    sky_to_beams: np.ndarray  # turns degrees east and north into widths of the common beam along its axes
    to_beams: np.ndarray  # (2, 2): turns a step in pixels into those widths, in the middle of the image
    diameter_deg: float

    @classmethod
    def of(cls, common_beam: np.ndarray, beams: np.ndarray, to_sky: np.ndarray) -> "Aperture":
        """Lays out the pixels of one mean, and the places.

        Args:
            common_beam: (3), in degrees: a beam to which every channel's could be smoothed.
            beams: (channel, 3), in degrees: the channels' beams.
            to_sky: (2, 2): turns a step in pixels into degrees east and north.
        """
        common = covariance_deg2(common_beam)
        variances, axes = np.linalg.eigh(common)
        sky_to_beams = (axes / (FWHM_PER_SIGMA * variances**0.5)).T
        to_beams = sky_to_beams @ to_sky
        # The smallest beam needs the finest sampling, and the widest weights to reach the common resolution.
        share = min(1.0, np.linalg.eigvals(np.linalg.solve(common, covariance_deg2(beams))).real.min())
        narrow_pixels, wide_pixels = 1 / np.linalg.svd(to_beams, compute_uv=False)
        step = max(1, int(narrow_pixels * min(1 / _PIXELS_PER_BEAM, share**0.5 / _PIXELS_PER_SMALL_BEAM)))
        radius = (_WEIGHT_REACH_SIGMA**2 * WEIGHT_SHARE + _SMOOTHING_REACH_SIGMA**2 * (1 - share)) ** 0.5
        radius /= FWHM_PER_SIGMA
        footprint = step * _lattice(int(radius * wide_pixels / step) + 2)
        # A source lies up to half a pixel from the middle.
        footprint = footprint[np.hypot(*to_beams @ footprint.T) <= radius + 0.4 / narrow_pixels]

        ideal = _lattice(int(2 * OUTER_BEAMS)) / 2
        in_core = (distance := np.hypot(*ideal.T)) < CORE_BEAMS
        taken = in_core | ((ideal % 1 == 0).all(1) & (distance <= OUTER_BEAMS))
        # With large pixels, several places fall on one.
        pixels = np.round(np.linalg.solve(to_beams, ideal[taken].T).T).astype(int)
        places, first, merged = np.unique(pixels, axis=0, return_index=True, return_inverse=True)
        area = np.bincount(merged, np.where(in_core[taken], 0.25, 1.0)).clip(max=1)
        distance = np.hypot(*to_beams @ places.T)
        is_probe = (np.bincount(merged, ~in_core[taken]) > 0) & (distance > 0.999 * CLEAR_BEAMS)
        order = np.lexsort((first, distance, is_probe))
        diameter_deg = 2 * radius * FWHM_PER_SIGMA * float(variances.prod()) ** 0.25
        probes = slice(int((~is_probe).sum()), None)
        return cls(footprint, places[order], area[order], probes, sky_to_beams, to_beams, diameter_deg)

    @property
    def places_beams(self) -> np.ndarray:
        """The offsets (place, 2) from the source, in widths of the common beam."""
        return self.places @ self.to_beams.T

    def pixels(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns x and y (source, place, footprint) of the pixels to read, for sources at pixels (source, 2)."""
        x, y = (
            np.round(centres[:, axis]).astype(int)[:, None, None] + self.places[:, None, axis] + self.footprint[:, axis]
            for axis in range(2)
        )
        return x, y

    def empty_means(self, centres: np.ndarray, to_sky: np.ndarray, beams: np.ndarray) -> tuple[Means, Layout]:
        """Computes the weights of the means for some sources.

        Beam and weights add up to one resolution in every channel, so that one model of a source and its neighbours
        serves all channels.

        Args:
            centres: (source, 2): x and y, in pixels.
            to_sky: (source, 2, 2): turns a step in pixels there into degrees east and north.
            beams: (channel, 3), in degrees.

        Returns:
            The means, whose values `Means.fill` must still compute; and where they lie and how they see the sky.
        """
        to_beams = (self.sky_to_beams @ to_sky).swapaxes(1, 2)
        offsets = (self.footprint + (np.round(centres) - centres)[:, None]) @ to_beams
        distinct_beams = beams if np.ptp(beams, axis=0).any() else beams[:1]
        beam_covariance = self.sky_to_beams @ covariance_deg2(distinct_beams) @ self.sky_to_beams.T
        weight = np.exp(_exponent(offsets, (1 + WEIGHT_SHARE) * np.eye(2) / FWHM_PER_SIGMA**2 - beam_covariance))
        weight /= weight.sum(-1, keepdims=True)
        # On pixels, the weights are not quite centred, nor quite as wide as intended.
        mean_weight = weight.mean(0, dtype=float)[..., None]
        middle = (mean_weight * offsets).sum(1, keepdims=True)
        psf = beam_covariance.mean(0) + (mean_weight * (offsets - middle)).swapaxes(1, 2) @ (offsets - middle)
        if len(beam_covariance) == 1 and len(self.footprint) <= _MOST_EXACT_PIXELS:
            beam, beam_offsets, shares = (
                np.broadcast_to(beam_covariance, psf.shape),
                offsets - middle,
                mean_weight[..., 0],
            )
        else:  # one Gaussian stands for them all
            beam, beam_offsets, shares = psf, np.zeros_like(middle), np.ones((len(psf), 1))
        layout = Layout(self.places @ to_beams + middle, packed(psf), packed(beam), beam_offsets, shares)

        response = weight * np.exp(_exponent(offsets, beam_covariance))
        gain, shape = response.sum(-1, keepdims=True), (len(centres), len(self.places), len(beams))
        cut, cover = np.zeros(shape[:2], int), np.ones(shape[::2], np.float32)
        return Means(np.empty(shape, np.float32), cut, cover, weight / gain, response / gain), layout
