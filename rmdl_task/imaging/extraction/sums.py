"""Sums over the band at each place, in which emission adds up and noise does not.

They show where the sources are far better than one channel can. All are weighted means, in the cube's unit.
"""

from dataclasses import dataclass

import numpy as np

from ...faraday.band import Band
from ...faraday.synthesis import RMSynthesis
from .aperture import Means
from .ring import DOME, Ring, mix, power, shrunk_variance

# Diffuse emission is looked for within this depth, which holds the Galaxy's, but in no more resolutions than this.
_DIFFUSE_RADM2, _DIFFUSE_RESOLUTIONS, _STEPS_PER_RESOLUTION = 500.0, 50, 2.5
_MOST_TEMPLATE_VALUES = 2**21  # 16 MB, which limits the depths of neighbours in a band of over 600 channels
# A place is used if it has a value in half the source's channels. It shows shapes if it has one in most of them, and
# if many of those miss no pixel.
_USUAL_SHARE, _INTACT_SHARE, _UNCUT_SHARE = 0.5, 0.8, 0.4
# Noise gives a full ring this much more than the usual variance at 3.5 sigma. The factor is about the number of beams
# in the core, all of which a bump of diffuse emission raises together.
_CHANCE_SCATTER, _DIFFUSE_FACTOR = 1.6, 10.0


@dataclass(frozen=True)
class Syntheses:
    """The two RM syntheses with which the means are summed over the band."""

    diffuse: RMSynthesis  # at the depths where diffuse emission is looked for
    compact: RMSynthesis  # at all depths that the channels are sensitive to

    @classmethod
    def of(cls, band: Band) -> "Syntheses":
        """Builds them for a band."""

        def within(resolutions: float) -> RMSynthesis:
            steps = int(_STEPS_PER_RESOLUTION * max(3, resolutions))
            depths_radm2 = np.arange(-steps, steps + 1) * band.resolution_radm2 / _STEPS_PER_RESOLUTION
            return RMSynthesis.plain(band, depths_radm2, np.complex64)

        reach = band.half_sensitivity_radm2 / band.resolution_radm2
        diffuse = min(reach, _DIFFUSE_RADM2 / band.resolution_radm2, _DIFFUSE_RESOLUTIONS)
        return cls(within(diffuse), within(min(reach, _MOST_TEMPLATE_VALUES / (2 * _STEPS_PER_RESOLUTION * len(band)))))


@dataclass(frozen=True)
class Channels:
    """Stokes I or Q + iU at all places."""

    value: np.ndarray  # (source, place, channel), with 0 for blanks
    known: np.ndarray  # a mask of the same shape; all False in a channel where the source is blank
    usual: np.ndarray  # (source, place): the places that are known in most of the source's channels
    intact: np.ndarray  # (source, place): the `usual` places that blanks hardly touch
    complete: np.ndarray  # (source, place): the places that are known in all of the source's channels
    cover: np.ndarray  # (source, channel), as in `Means`

    @classmethod
    def of(cls, *parts: Means) -> "Channels":
        """Builds them from the means of I, or of Q and U. The blanks in those of I are overwritten."""
        value = parts[0].value
        if len(parts) == 2:
            value = np.empty(value.shape, np.complex64)
            value.real, value.imag = (part.value for part in parts)
        known = np.isfinite(value)
        known &= known[:, :1].copy()
        np.copyto(value, 0, where=~known)
        count = known.sum(-1, dtype=np.int16).astype(int)
        usual = count >= (_USUAL_SHARE * count[:, :1]).clip(1)
        uncut = count - np.max([part.cut for part in parts], 0)
        intact = usual & (count >= _INTACT_SHARE * count[:, :1]) & (uncut >= _UNCUT_SHARE * count)
        return cls(value, known, usual, intact, count == count[:, :1], np.min([part.cover for part in parts], 0))

    @property
    def seen(self) -> np.ndarray:
        """A mask (source, channel) of where the source has a value."""
        return self.known[:, 0]

    def summed(self, weight: np.ndarray, templates: np.ndarray) -> np.ndarray:
        """Sums over the band, giving (source, place, depth).

        `weight` is (source, channel), and the `templates` are ([source,] channel, depth).
        """
        sums = self.value @ (weight[..., None] * templates.conj())
        # Places that are blank in some channels have less than the whole weight.
        source, place = np.nonzero(self.usual & ~self.complete)
        sums[source, place] /= (self.known[source, place] * weight[source]).sum(1, keepdims=True).clip(1e-6)
        return sums


def channel_weights(ring: Ring, polarisation: Channels, used: np.ndarray) -> np.ndarray:
    """Returns inverse variances (source, channel) that sum to 1, from the `used` (source, probe); 0 without a ring."""
    variance = ring.variance(polarisation.value[:, ring.probes], used)
    variance = shrunk_variance(variance, (2 * used.sum(1) / ring.probes_per_dof).clip(1))
    weight = np.divide(1, variance, out=np.zeros(variance.shape), where=variance > 0)
    return (weight / weight.sum(1, keepdims=True).clip(1e-300)).astype(np.float32)


def at_peaks(
    ring: Ring, polarisation: Channels, weight: np.ndarray, used: np.ndarray, synthesis: RMSynthesis
) -> np.ndarray:
    """Sums Q + iU at the Faraday depths of the source and of its brightest neighbour, giving (source, place, 2).

    That neighbour is at the place of the core which holds most that is unlike the source's spectrum. The second sum
    leaves out what the first has, so that their noise is independent.
    """
    background = mix((used / used.sum(1, keepdims=True).clip(1))[:, None], polarisation.value[:, ring.probes])
    root_weight = np.sqrt(weight)[:, None]
    core = (polarisation.value[:, : ring.probes.start] - background) * root_weight
    source_spectrum, sources = core[:, 0], np.arange(len(core))
    unit = source_spectrum / np.linalg.norm(source_spectrum, axis=1, keepdims=True).clip(1e-30)
    along, flat = (core @ unit.conj()[..., None])[..., 0], core.view(np.float32)
    orthogonal_power = np.einsum("spc,spc->sp", flat, flat) - power(along)
    neighbour_place = np.where(polarisation.usual[:, : ring.probes.start], orthogonal_power, -1).argmax(1)
    spectra = (
        np.stack([source_spectrum, core[sources, neighbour_place] - along[sources, neighbour_place, None] * unit], 1)
        * root_weight
    )
    peaks = power(synthesis(spectra.reshape(-1, spectra.shape[-1]).T)).argmax(0).reshape(-1, 2)
    first, second = synthesis.templates.T[peaks.T]
    second = second - (weight * first.conj() * second).sum(1, keepdims=True) * first
    second /= np.sqrt((weight * power(second)).sum(1, keepdims=True).clip(0.1))
    return polarisation.summed(weight, np.stack([first, second], -1))


def noise_of_sums(
    ring: Ring, total: np.ndarray, polarised: np.ndarray, used: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimates the rms (source, 3) of the sum of Stokes I and of those of `at_peaks`; and the thermal rms (source).

    Each is the ring's scatter, and at least that of noise. In Stokes I it is the scatter about a dome, which follows
    the wings of a resolved source. In Q and U, where a bump of diffuse emission looks like a source, scatter beyond the
    noise counts several times. Without a ring all are infinite.

    Args:
        ring: The geometry of the places.
        total: (source, probe, 1): what the listed sources leave of the sum of Stokes I.
        polarised: (source, probe, depth): what they leave of the sums of `at_peaks`, and then of those at many other
            depths.
        used: (source, probe): a mask of the probes that count.
    """
    peaks, others = np.split(ring.variance(polarised, used) / 2, [2], 1)
    thermal = np.median(others, 1, keepdims=True)
    peaks += _DIFFUSE_FACTOR * (peaks - _CHANCE_SCATTER * thermal).clip(0)
    domed, flat = ring.variance(total, used, DOME), ring.variance(total, used)
    variance = np.maximum(np.hstack([np.where(domed > 0, domed, flat), peaks]), thermal)
    return np.sqrt(np.where(thermal > 0, variance, np.inf)), np.sqrt(np.where(thermal > 0, thermal, np.inf))[:, 0]
