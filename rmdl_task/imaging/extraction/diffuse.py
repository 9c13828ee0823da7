"""Diffuse polarised emission: the surface that follows it, and the error that is left where none does.

What is left adds up over the band as a source does, so its share of each channel's scatter understates it. It is
measured in sums over the band (source, place, depth), at the depths of `Syntheses.diffuse`.
"""

from dataclasses import dataclass, replace

import numpy as np

from .ring import PLANE, QUADRATIC, SIGNIFICANT, Ring, mean_power, mix, power
from .separation import Equations, Solution, variance_of

_LEAST_DOF = 8  # the degrees of freedom that a quadratic surface must leave to the noise
_MOST_VARIANCE_RATIO = 0.5  # a quadratic must halve the variance; on rough emission, a smaller gain is chance
# Leftover emission may raise the rms at some depth this many times above the stated noise. At a threshold of 5.3,
# 0.2% of empty positions are then detected.
_TOLERATED_EXCESS = 1.5
# For `centred`; the wings are those of a Gaussian 2 beams wide, before convolution.
_CENTRED_SNR, _CENTRED_WINGS = 4.0, 0.1


@dataclass(frozen=True)
class Diffuse:
    """What the fitted background leaves of the diffuse emission round each source."""

    terms: np.ndarray  # (source): the number of terms of the background's surface
    correlation: np.ndarray  # (source, place, place): of the noise
    variance: np.ndarray  # (source, depth): of the probes about the model, in Q or U
    chance: np.ndarray  # (source): the factor by which noise alone may raise one of those
    peak: np.ndarray  # (source): the index of the depth at which the source is brightest
    smooth_gain: np.ndarray  # (source): how much more of smooth emission than of noise reaches its flux, in variance
    snr: np.ndarray  # (source): of that peak, against the probes' scatter
    wings: np.ndarray  # (source): by how much the inner probes exceed the others there, as a share of that peak
    noise_gain: np.ndarray  # (source): the error of its flux over that of a lone point source, without a background

    @property
    def centred(self) -> np.ndarray:
        """A mask (source) of those that are the top of emission that fills the ring, as a large source is."""
        return (self.snr > _CENTRED_SNR) & (self.wings > np.maximum(_CENTRED_WINGS, 2 / self.snr.clip(1)))

    def confusion(self, expected: np.ndarray) -> np.ndarray:
        """Returns the factor (source) by which to widen errors that predict the variance `expected` for the sums."""
        excess = self.variance / np.fmax(expected, np.median(self.variance, 1)).clip(1e-300)[:, None]
        excess = np.where(excess > self.chance[:, None], excess * self.smooth_gain[:, None], 1)
        return np.sqrt(np.maximum(excess[np.arange(len(excess)), self.peak], excess.max(1) / _TOLERATED_EXCESS**2))


def _fit_surface(
    ring: Ring, equations: Equations, terms: int, sums: np.ndarray, intact: np.ndarray, subtract: bool
) -> tuple[Diffuse, np.ndarray]:
    """Fits a surface of so many terms. Returns what it leaves, and the largest variance (source) of the flux."""
    equations = replace(equations, terms=np.full(len(sums), terms))
    solution = Solution(ring, equations, subtract)
    residual, (_, beam_shaped, smooth) = solution.residual(sums), ring.correlations
    scatter = mean_power(residual, solution.probes) / 2
    correlation = ring.noise_correlation(residual, np.median(scatter, 1) / solution.noise_left(beam_shaped), intact)
    noise_left = solution.noise_left(correlation)
    variance, chance = scatter / noise_left[:, None], 1 + SIGNIFICANT / solution.dof(noise_left) ** 0.5
    sources, flux = np.arange(len(sums)), mix(solution.flux[:, None], sums)[:, 0]
    flux = flux[sources, peak := power(flux).argmax(1)]
    inner, outer = (
        (residual[sources, :, peak] * chosen).sum(1) / chosen.sum(1).clip(1)
        for chosen in (solution.probes & ring.innermost, solution.probes & ~ring.innermost)
    )
    wings = ((inner - outer) * flux.conj()).real / power(flux).clip(1e-30)
    gain = np.sqrt(variance_of(solution.unsubtracted, correlation))
    noise_variance, smooth_variance = (variance_of(solution.flux, kind).clip(1e-30) for kind in (correlation, smooth))
    snr, smooth_gain = (
        np.sqrt(power(flux) / (variance[sources, peak] * noise_variance).clip(1e-300)),
        smooth_variance / noise_variance,
    )
    diffuse = Diffuse(equations.terms, correlation, variance, chance, peak, smooth_gain.clip(1), snr, wings, gain)
    return diffuse, variance.max(1) * noise_variance


def follow_diffuse(
    ring: Ring, equations: Equations, sums: np.ndarray, intact: np.ndarray, may_curve: np.ndarray, subtract: bool
) -> Diffuse:
    """Fits the background with a plane; or with a quadratic, where it `may_curve` (source) and fits much better."""
    diffuse, plane_variance = _fit_surface(ring, equations, PLANE, sums, intact, subtract)
    uneven = diffuse.variance.max(1) > diffuse.chance * np.median(diffuse.variance, 1)
    if len(retried := np.flatnonzero(uneven & may_curve & (equations.probes.sum(1) >= 3 * QUADRATIC))):
        curved, curved_variance = _fit_surface(
            ring, equations[retried], QUADRATIC, sums[retried], intact[retried], subtract
        )
        curved = replace(curved, wings=diffuse.wings[retried])  # a quadratic would take them up
        better = curved_variance < _MOST_VARIANCE_RATIO * plane_variance[retried]
        better &= curved.chance < 1 + SIGNIFICANT / _LEAST_DOF**0.5
        for name, values in vars(curved).items():
            getattr(diffuse, name)[retried[better]] = values[better]
    return diffuse
