"""What lies round each source, from sums over the band: its own shape, its neighbours, and the clear probes."""

from dataclasses import dataclass

import numpy as np

from .clipping import clip_probes
from .gaussians import Layout
from .neighbours import choose_gaussians, separable
from .ring import Ring
from .separation import Equations
from .sums import Channels, Syntheses, at_peaks, channel_weights, noise_of_sums

# A source is lost among others if its ring scatters in Stokes I by this many times the noise of Q and U, and by this
# share of its peak. Both are choices; Stokes I is often a few times noisier than they are.
_CONFUSED_NOISE, _CONFUSED_SHARE = 5.0, 0.15


@dataclass(frozen=True)
class Surroundings:
    """The model of each source's neighbourhood, ready to be solved in each channel."""

    gaussians: np.ndarray  # (source, slot) of `GAUSSIAN`
    mixed: np.ndarray  # (source): whether its flux may be mixed with other emission
    equations: Equations  # with which they are separated in each channel
    weight: np.ndarray  # (source, channel): the weights of the sums
    diffuse: np.ndarray  # (source, place, depth): the sums at the depths of diffuse emission
    intact: np.ndarray  # (source, place): those whose sums blanks hardly touch


def find_surroundings(
    ring: Ring, layout: Layout, listed: np.ndarray, polarisation: Channels, total: Channels | None, syntheses: Syntheses
) -> Surroundings:
    """Fits each source's shape and neighbours, and chooses the probes of its background.

    `listed` is (source, slot) of `GAUSSIAN`: each source, then the listed ones that reach its ring.
    """
    gaussians, merged, others = separable(layout, listed, polarisation.usual)

    # Sum over the band. Stokes I is 0 where there is none.
    clear = ring.clear(layout, listed, polarisation.usual)[:, ring.probes]
    weight = channel_weights(ring, polarisation, clear)
    diffuse = polarisation.summed(weight, syntheses.diffuse.templates)
    peaks = at_peaks(ring, polarisation, weight, clear, syntheses.compact)
    intact, total_sum = polarisation.intact, np.zeros_like(peaks.real[..., :1])
    if total:
        total_sum = total.summed(weight, np.ones((weight.shape[1], 1), np.float32))
        intact = intact & (total.intact | ~total.usual[:, :1])

    # Leave out the probes that the listed sources do not explain.
    usable = polarisation.usual & (ring.clear(layout, others, polarisation.usual) | ~ring.is_probe)
    equations = Equations.of(ring, layout, gaussians, usable, usable & ring.is_probe)
    good_i, residual_i, informative_i = clip_probes(ring, equations.at(intact), total_sum)
    good, residual, informative = clip_probes(ring, equations.at(good_i), np.concatenate([peaks, diffuse], -1))
    usable &= good_i & good

    # Fit the sums. The Gaussians that this gives may clear some probes, and cover others.
    noise, thermal = noise_of_sums(ring, residual_i, residual, informative_i & informative)
    sums = np.concatenate([total_sum, peaks], -1).mT / noise[..., None]
    gaussians, mixed = choose_gaussians(ring, layout, gaussians, sums, usable & intact)
    kept = ring.clear(layout, np.hstack([gaussians, others]), usable)
    confused = noise[:, 0] > np.maximum(_CONFUSED_NOISE * thermal, _CONFUSED_SHARE * total_sum[:, 0, 0])
    equations = Equations.of(ring, layout, gaussians, usable, kept)
    return Surroundings(gaussians, merged | mixed | confused, equations, weight, diffuse, intact)
