"""Leaving out the probes that hold a source which is not in the list, or one that the list describes badly."""

import numpy as np

from ...faraday.noise.median import median_variance
from .ring import MIN_PROBES, Ring, power
from .separation import Equations, Solution

_CLIP_POWER, _CLIP_ROUNDS = 12.0, 10  # times the usual power; noise in Q + iU passes it once in 160,000 tries
_WORST_SHARE = 0.05  # of the highest power. Through the plane, one probe gives the others up to 2% of its own
# The variance that the fit must leave of the noise at a probe, for its residual to tell anything; and in all.
_LEAST_LEFT, _LEAST_TOTAL_LEFT = 0.15, 1.5 * MIN_PROBES


def clip_probes(ring: Ring, equations: Equations, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fits sums over the band (source, place, depth), and drops the probes that stand out at any depth, in turns.

    Returns:
        (source, place): False for the probes that were dropped; the last residuals (source, probe, depth), scaled to
        the noise of a mean; and whether they tell anything (source, probe).
    """
    parts, probes = 2 if np.iscomplexobj(sums) else 1, ring.probes
    good, residual = np.ones(sums.shape[:2], bool), np.empty_like(sums[:, probes])
    todo, telling = np.arange(len(sums)), good[:, probes].copy()
    for _ in range(_CLIP_ROUNDS):
        solution = Solution(ring, equations[todo].at(good[todo]), subtract=True)
        left = solution.noise_left_at_probes(ring.correlations[1]).astype(np.float32)
        telling[todo] = used = solution.probes[:, probes] & (left > _LEAST_LEFT)
        residual[todo] = found = solution.residual(sums[todo], probes) * left.clip(_LEAST_LEFT)[..., None] ** -0.5
        found = np.where(used[..., None], power(found), np.float32(np.nan))
        usual = parts * median_variance(found, 1, parts)
        usual = np.maximum(usual, np.median(usual, 1, keepdims=True))
        excess = np.nan_to_num(found / np.where(usual > 0, usual, np.nan)[:, None]).max(-1)
        # The worst go first, since they raise the residuals of others; and enough must be left to judge them by.
        rank = np.argsort(np.argsort(-excess, axis=1, kind="stable"), axis=1)
        dropped = excess > np.maximum(_CLIP_POWER, _WORST_SHARE * excess.max(1, keepdims=True))
        dropped &= rank + 1 < (left * used).sum(1, keepdims=True) - _LEAST_TOTAL_LEFT
        good[todo, probes] &= ~dropped
        if not len(todo := todo[dropped.any(1)]):
            break
    return good, residual, telling & good[:, probes]
