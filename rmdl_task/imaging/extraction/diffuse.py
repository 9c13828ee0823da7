"""Diffuse polarised emission: the surface that follows it, and the error that is left where none does.

What is left adds up over the band as a source does, so its share of each channel's scatter understates it. It is
measured in sums over the band (source, place, depth), at the depths of `Syntheses.diffuse`.
"""

from dataclasses import dataclass, replace

import numpy as np

from .ring import PLANE, QUADRATIC, SIGNIFICANT, Ring, mean_power, mix, power
from .separation import Equations, Solution, variance_of

_LEAST_DOF = 8  # that a quadratic must leave to the noise
_BETTER = 0.5  # a quadratic must halve the variance; on rough emission, a smaller gain is chance
# Leftover emission may raise the rms at some depth this many times above the stated noise. At a threshold of 5.3,
# 0.2% of empty positions are then detected.
_TOLERATED_EXCESS = 1.5
_CENTRED_SNR, _CENTRED_WINGS = 4.0, 0.1  # the second is that of a Gaussian 2 beams wide, before convolution


@dataclass(frozen=True)
class Diffuse:
    terms: np.ndarray  # (source): of the surface
    correlation: np.ndarray  # (source, place, place): of the noise
    variance: np.ndarray  # (source, depth): of the probes about the model, in Q or U
    chance: np.ndarray  # (source): the factor by which noise alone may raise one of those
    peak: np.ndarray  # (source): the depth at which the source is brightest
    smooth_gain: np.ndarray  # (source): how much more of smooth emission than of noise reaches its flux, in variance
    snr: np.ndarray  # (source): of that peak, against the probes' scatter
    wings: np.ndarray  # (source): by how much the inner probes exceed the others there, as a share of that peak
    noise_gain: np.ndarray  # (source): the error of its flux over that of a lone point source, without a background

    @property
    def centred(self) -> np.ndarray:
        """(source): whether it is the top of emission that fills the ring, as a large source is."""
        return (self.snr > _CENTRED_SNR) & (self.wings > np.maximum(_CENTRED_WINGS, 2 / self.snr.clip(1)))

    def confusion(self, expected: np.ndarray) -> np.ndarray:
        """(source): the factor by which to widen errors that give the sums the variance `expected` (source)."""
        excess = self.variance / np.fmax(expected, np.median(self.variance, 1)).clip(1e-300)[:, None]
        excess = np.where(excess > self.chance[:, None], excess * self.smooth_gain[:, None], 1)
        return np.sqrt(np.maximum(excess[np.arange(len(excess)), self.peak], excess.max(1) / _TOLERATED_EXCESS**2))


def _left_by(
    ring: Ring, equations: Equations, terms: int, sums: np.ndarray, intact: np.ndarray, subtract: bool
) -> tuple[Diffuse, np.ndarray]:
    """What a surface of so many terms leaves, and the largest variance (source) that this gives the flux."""
    equations = replace(equations, terms=np.full(len(sums), terms))
    solution = Solution(ring, equations, subtract)
    residual, (_, beam_shaped, smooth) = solution.residual(sums), ring.correlations
    scatter = mean_power(residual, solution.probes) / 2
    correlation = ring.noise_correlation(residual, np.median(scatter, 1) / solution.noise_left(beam_shaped), intact)
    left = solution.noise_left(correlation)
    variance, chance = scatter / left[:, None], 1 + SIGNIFICANT / solution.dof(left) ** 0.5
    sources, flux = np.arange(len(sums)), mix(solution.flux[:, None], sums)[:, 0]
    flux = flux[sources, peak := power(flux).argmax(1)]
    inner, outer = (
        (residual[sources, :, peak] * own).sum(1) / own.sum(1).clip(1)
        for own in (solution.probes & ring.innermost, solution.probes & ~ring.innermost)
    )
    wings = ((inner - outer) * flux.conj()).real / power(flux).clip(1e-30)
    gain = np.sqrt(variance_of(solution.unsubtracted, correlation))
    of_noise, of_smooth = (variance_of(solution.flux, kind).clip(1e-30) for kind in (correlation, smooth))
    snr, smooth_gain = np.sqrt(power(flux) / (variance[sources, peak] * of_noise).clip(1e-300)), of_smooth / of_noise
    found = Diffuse(equations.terms, correlation, variance, chance, peak, smooth_gain.clip(1), snr, wings, gain)
    return found, variance.max(1) * of_noise


def follow_diffuse(
    ring: Ring, equations: Equations, sums: np.ndarray, intact: np.ndarray, may_curve: np.ndarray, subtract: bool
) -> Diffuse:
    """Chooses a plane; or a quadratic surface, for those that `may_curve` (source), where that fits much better."""
    found, worst = _left_by(ring, equations, PLANE, sums, intact, subtract)
    uneven = found.variance.max(1) > found.chance * np.median(found.variance, 1)
    if len(some := np.flatnonzero(uneven & may_curve & (equations.probes.sum(1) >= 3 * QUADRATIC))):
        curved, own = _left_by(ring, equations[some], QUADRATIC, sums[some], intact[some], subtract)
        curved = replace(curved, wings=found.wings[some])  # a quadratic would take them up
        better = own < _BETTER * worst[some]
        better &= curved.chance < 1 + SIGNIFICANT / _LEAST_DOF**0.5
        for name, values in vars(curved).items():
            getattr(found, name)[some[better]] = values[better]
    return found
