"""Leaving out the probes that hold a source which is not in the list, or one that the list describes badly."""

import numpy as np

from ...faraday.noise.median import median_variance
from .ring import MIN_PROBES, Ring, power
from .separation import Equations, Solution

_CLIP_POWER, _CLIP_ROUNDS = 12.0, 10  # times the usual power; noise in Q + iU passes it once in 160,000 tries
_WORST_SHARE = 0.05  # of the highest power. Through the plane, one probe gives the others up to 2% of its own
# A probe's residual is informative only if the fit leaves this share of its noise variance. Clipping stops where the
# shares of all the probes would add up to less than the second.
_LEAST_LEFT, _LEAST_TOTAL_LEFT = 0.15, 1.5 * MIN_PROBES


def clip_probes(ring: Ring, equations: Equations, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fits sums over the band (source, place, depth), and drops the probes that stand out at any depth, in turns.

    Returns:
        A mask (source, place) that is False for the dropped probes; the last residuals (source, probe, depth), scaled
        to the noise of a mean; and a mask (source, probe) of the residuals that are informative.
    """
    parts, probes = 2 if np.iscomplexobj(sums) else 1, ring.probes
    good, residual = np.ones(sums.shape[:2], bool), np.empty_like(sums[:, probes])
    todo, informative = np.arange(len(sums)), good[:, probes].copy()
    for _ in range(_CLIP_ROUNDS):
        solution = Solution(ring, equations[todo].at(good[todo]), subtract=True)
        noise_left = solution.noise_left_at_probes(ring.correlations[1]).astype(np.float32)
        informative[todo] = used = solution.probes[:, probes] & (noise_left > _LEAST_LEFT)
        residual[todo] = scaled = (
            solution.residual(sums[todo], probes) * noise_left.clip(_LEAST_LEFT)[..., None] ** -0.5
        )
        probe_power = np.where(used[..., None], power(scaled), np.float32(np.nan))
        typical_power = parts * median_variance(probe_power, 1, parts)
        typical_power = np.maximum(typical_power, np.median(typical_power, 1, keepdims=True))
        excess = np.nan_to_num(probe_power / np.where(typical_power > 0, typical_power, np.nan)[:, None]).max(-1)
        # The worst go first, since they raise the residuals of others; and enough must be left to judge them by.
        rank = np.argsort(np.argsort(-excess, axis=1, kind="stable"), axis=1)
        dropped = excess > np.maximum(_CLIP_POWER, _WORST_SHARE * excess.max(1, keepdims=True))
        dropped &= rank + 1 < (noise_left * used).sum(1, keepdims=True) - _LEAST_TOTAL_LEFT
        good[todo, probes] &= ~dropped
        if not len(todo := todo[dropped.any(1)]):
            break
    return good, residual, informative & good[:, probes]
