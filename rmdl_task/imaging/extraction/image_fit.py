"""Least-squares fits of Gaussians and a surface to the sums over the band round each source.

The sums share the Gaussians' centres and shapes, and each has its own amplitudes. Those are solved for at every step
of a Levenberg-Marquardt search (variable projection).
"""

from dataclasses import dataclass, replace

import numpy as np

from ...faraday.band import FWHM_PER_SIGMA
from .gaussians import Layout, bounded, distance

NEAR_BEAMS = 2.4  # a Gaussian farther out than this has too few places round it to fit its centre or its shape
# A listed position has this error in the prior, and may move this far. Both are choices, in beams: a source finder's
# positions are good to half a beam over the S/N. The second grows with the size of a resolved source.
_POSITION_ERROR, _MOST_SHIFT = 0.15, 0.3
# Bounds on a fitted shape's variance. Noise, or a PSF that is narrower than the stated beam, makes it negative.
_LEAST_VARIANCE, _MOST_VARIANCE = -0.3 / FWHM_PER_SIGMA**2, 6.0**2 / FWHM_PER_SIGMA**2
_RIDGE = 1e-6  # it gives an amplitude of 0 to what no place sees
_STEPS, _CONVERGED_CHI2, _CONVERGED_SHARE, _MOST_DAMPING = 12, 0.1, 0.01, 10.0


@dataclass(frozen=True)
class Images:
    """The sums that are fitted. With these weights, a point source lowers chi^2 by the square of its significance."""

    layout: Layout
    surface: np.ndarray  # (term, place): of the background
    root_weight: np.ndarray  # (source, place)
    values: np.ndarray  # (source, sum, place), complex, in units of the noise. Sum 0 is Stokes I

    def __getitem__(self, sources: np.ndarray) -> "Images":
        return Images(self.layout[sources], self.surface, self.root_weight[sources], self.values[sources])

    def with_model_error(self, share: float) -> "Images":
        """Adds this share of each sum's peak to its noise, since no source is exactly a Gaussian."""
        near = (self.root_weight > 0) & (np.linalg.norm(self.layout.places, axis=-1) < NEAR_BEAMS)
        peak = (np.abs(self.values) * near[:, None]).max(-1, keepdims=True)
        return replace(self, values=self.values / np.hypot(1, share * peak))


class LinearFit:
    """The best amplitudes for given Gaussians.

    The fitted images are real: I, the real parts, then the imaginary ones.
    """

    def __init__(self, images: Images, gaussians: np.ndarray, profiles: np.ndarray | None = None) -> None:
        """Solves for the amplitudes. `profiles` are those of the Gaussians, if they are known already."""
        root, self.slots = images.root_weight[:, None], gaussians.shape[1]
        self.layout, self.gaussians = images.layout, gaussians
        self.profiles = profiles = self.layout.profiles(gaussians) if profiles is None else profiles
        # (source, column, place): the Gaussians, then the terms of the surface.
        self.design = np.concatenate([profiles * root, images.surface * root], 1)
        self.covariance = np.linalg.inv(self.design @ self.design.mT + _RIDGE * np.eye(self.design.shape[1]))
        data = np.concatenate([images.values.real, images.values[:, 1:].imag], 1) * root
        self.amplitude = data @ self.design.mT @ self.covariance  # (source, image, column)
        self.residual = data - self.amplitude @ self.design  # (source, image, place)
        listed = gaussians["present"] & ~gaussians["unlisted"]
        self.position_residual = (
            (gaussians["listed_centre"] - gaussians["centre"]) * listed[..., None] / _POSITION_ERROR
        )
        self.chi2 = (self.residual**2).sum((1, 2)) + (self.position_residual**2).sum((1, 2))

    def unexplained(self, trials: np.ndarray) -> np.ndarray:
        """Returns the part of each weighted image (source, trial, place) that the amplitudes cannot fit."""
        return trials - trials @ self.design.mT @ self.covariance @ self.design

    def normal_equations(self, slot: np.ndarray, kind: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the curvature matrix and the gradient for some parameters.

        Each has a `slot`, and a `kind` from 0 to 4: x, y, and the shape's xx, xy and yy.
        """
        slots, place = np.unique(slot, return_inverse=True)
        x, y = self.layout.slopes(self.gaussians[:, slots])
        factors = np.stack([x, y, x * x / 2, x * y, y * y / 2], 2)[:, place, kind]
        slopes, amplitude = self.unexplained(factors * self.design[:, slot]), self.amplitude[..., slot]
        gradient = (self.residual @ slopes.mT * amplitude).sum(1)
        gradient += (kind < 2) * self.position_residual[:, slot, kind.clip(max=1)] / _POSITION_ERROR
        return slopes @ slopes.mT * (amplitude.mT @ amplitude), gradient


def shift(layout: Layout, gaussians: np.ndarray) -> np.ndarray:
    """Returns how far (source, slot) each listed Gaussian has moved, in beams, or in its own width if resolved."""
    moved = np.linalg.norm(gaussians["centre"] - gaussians["listed_centre"], axis=-1)
    return moved * ~gaussians["unlisted"] / np.sqrt(layout.area_ratio(gaussians))


def _stepped(layout: Layout, gaussians: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Applies a step (source, slot, 5), shortened so that each Gaussian changes little and stays within bounds."""
    variance, moved = layout.covariance(gaussians)[..., ::2].mean(-1, keepdims=True), gaussians.copy()
    centre_step, shape_step = step[..., :2], step[..., 2:]
    moved["centre"] += centre_step / (np.linalg.norm(centre_step, axis=-1, keepdims=True) / variance**0.5).clip(1)
    shape = gaussians["shape"] + shape_step / (np.abs(shape_step).max(-1, keepdims=True) / variance / 2).clip(1)
    moved["shape"][moved["refitted"]] = bounded(shape[moved["refitted"]], _LEAST_VARIANCE, _MOST_VARIANCE)
    beyond = (shift(layout, moved)[..., None] / _MOST_SHIFT).clip(1)
    moved["centre"] -= (1 - 1 / beyond) * (moved["centre"] - moved["listed_centre"])
    return moved


def refined(images: Images, gaussians: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fits the centres of the Gaussians near the source, and the shapes of the `refitted` ones.

    Returns:
        The Gaussians (source, slot), and their chi^2 (source).
    """
    near = distance(gaussians) < NEAR_BEAMS
    free = np.stack([near] * 2 + [near & gaussians["refitted"]] * 3, -1)
    slot, kind = np.nonzero(free.any(0))
    free, prior = free[:, slot, kind], (kind < 2) * ~gaussians["unlisted"][:, slot] / _POSITION_ERROR**2
    best, fit = gaussians.copy(), LinearFit(images, gaussians)
    chi2, (curvature, gradient) = fit.chi2, fit.normal_equations(slot, kind)
    fixed = fit.profiles * ~near[..., None]
    todo, damping = np.arange(len(best)), np.full(len(best), 1e-3)
    for _ in range(_STEPS):
        matrix = curvature[todo] * (free[todo, None] & free[todo, :, None])
        diagonal = np.einsum("sii->si", matrix)
        diagonal += damping[todo, None] * diagonal + prior[todo] + 1e-3
        change = np.linalg.solve(matrix, (gradient[todo] * free[todo])[..., None])[..., 0]
        worthwhile = (change * gradient[todo]).sum(1) > _CONVERGED_CHI2 + _CONVERGED_SHARE * chi2[todo]
        worthwhile &= damping[todo] <= _MOST_DAMPING
        if not len(todo := todo[worthwhile]):
            break
        step = np.zeros((len(todo), best.shape[1], 5))
        step[:, slot, kind] = change[worthwhile]
        active = images[todo]
        trial = _stepped(active.layout, best[todo], step)
        fit = LinearFit(active, trial, fixed[todo] + active.layout.profiles(trial, near[todo]))
        better = fit.chi2 < chi2[todo]
        # A step that gains little has run into a bound.
        stalled = better & (chi2[todo] - fit.chi2 < _CONVERGED_SHARE * fit.chi2)
        damping[todo] = np.where(better, damping[todo] / 3, (damping[todo] * 10).clip(0.1))
        accepted = todo[better]
        best[accepted], chi2[accepted] = trial[better], fit.chi2[better]
        curvature[accepted], gradient[accepted] = (part[better] for part in fit.normal_equations(slot, kind))
        todo = todo[~stalled]
    return best, chi2
