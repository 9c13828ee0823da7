"""From a fitted model to physical quantities with 1-sigma errors."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..band import FWHM_PER_SIGMA
from ..batched import PerPixel, diagonal, power
from ..models.source_model import Gaussians, Model, Slab
from ..simulate.population import MAX_COMPONENTS
from ..spectra import Spectra
from .least_squares import Fit, covariance
from .thin_fit import misfit_sigma

MISFIT_SIGMA = 3.0
_NOISE_BIAS = 2.3  # George et al. (2012), as in RM-Tools


@dataclass(frozen=True)
class Components(PerPixel):
    """Up to five components a pixel, brightest first, as (component, pixel) with NaN for the absent ones."""

    rm: Tensor  # rad/m2, as are widths
    rm_err: Tensor
    fwhm: Tensor
    fwhm_err: Tensor
    pol_int: Tensor  # in the flux unit
    pol_int_err: Tensor
    pol_angle: Tensor  # degrees
    pol_angle_err: Tensor
    # The rest are (pixel).
    rm_mean: Tensor
    rm_mean_err: Tensor
    rm_dispersion: Tensor
    index: Tensor
    index_err: Tensor
    chi2: Tensor  # reduced
    misfit: Tensor  # chi^2 as a Gaussian deviate
    thin: Tensor  # whether the model has no width, whatever `fwhm` says
    slab: Tensor


def freedom(spectra: Spectra, fit: Fit) -> Tensor:
    return (2 * spectra.channels - len(fit.parameters) - 2 * len(fit.amplitude)).clamp_min(1)


def excess_variance(spectra: Spectra, fit: Fit) -> Tensor:
    """Reduced chi^2 where it shows a misfit, else 1: by this much the data scatter more than their noise."""
    degrees = freedom(spectra, fit)
    return torch.where(misfit_sigma(fit.chi2, degrees) > MISFIT_SIGMA, fit.chi2 / degrees, 1.0)


def _dispersion_error(variance: Tensor, variance_err: Tensor) -> Tensor:
    """The distance to the top of the 1-sigma interval, which stays finite for an unresolved component.

    For a resolved one that is a little short of the linear error, which then takes over. At zero width it would
    hold the truth in 3 of 4 cases, and is trimmed.
    """
    linear = variance_err / (2 * variance.hypot(variance_err).sqrt().clamp_min(1e-12))
    return ((variance + variance_err).sqrt() - variance.sqrt()).clamp(linear, 0.85 * variance_err.sqrt())


def measure(model: Model, spectra: Spectra, fit: Fit, leakage_radm2: float = 0.0) -> Components:
    count, response = model.count, model.response
    radm2 = response.resolution_radm2
    cov = (covariance(model, spectra, fit.parameters, fit.amplitude) * excess_variance(spectra, fit)).float()
    own = diagonal(cov).clamp_min(0)
    slot = torch.arange(count, device=cov.device)
    re, im, at = 2 * slot, 2 * slot + 1, 2 * count + slot

    depth, variance = model.depth(fit.parameters), model.variance(fit.parameters)
    size = fit.amplitude.square().sum(1).sqrt().clamp_min(1e-12)
    cos, sin = (fit.amplitude / size[:, None]).unbind(1)
    cross = 2 * cos * sin * cov[re, im]
    size_var = cos.square() * own[re] + sin.square() * own[im] + cross
    phase_var = (sin.square() * own[re] + cos.square() * own[im] - cross) / size.square()
    phase_with_depth = (cos * cov[im, at] - sin * cov[re, at]) / size
    angle = sin.atan2(cos) / 2 - depth * response.reference
    angle_var = phase_var / 4 + response.reference**2 * own[at] - response.reference * phase_with_depth

    observed = power(model.shapes(fit.parameters, spectra.weight)[0]) * size.square()
    pol_int = size * (1 - _NOISE_BIAS / observed).clamp_min(0.25).sqrt()
    variance_err = own[3 * count : 4 * count].sqrt() if isinstance(model, Gaussians) else torch.zeros_like(depth)
    if isinstance(model, Slab):
        width = fit.parameters[1:2]
        turn = width * response.reference
        surviving = turn.sin() / turn
        by_width = size * (turn.cos() - surviving) / width
        size_with_width = cos * cov[0, 3] + sin * cov[1, 3]
        size_var = (
            surviving.square() * size_var + by_width.square() * own[3] + 2 * surviving * by_width * size_with_width
        )
        pol_int, variance_err = pol_int * surviving.abs(), width / 6 * own[3].sqrt()

    leakage = depth.abs() * radm2 < leakage_radm2
    share = pol_int.clamp_min(1e-12) * ~leakage
    share = share / share.sum(0)
    mean = (share * depth).sum(0)
    by_size = share * (depth - mean) / size
    gradient = torch.cat([torch.stack([by_size * cos, by_size * sin], 1).flatten(0, 1), share])
    mean_var = (gradient * (cov[: 3 * count, : 3 * count] * gradient).sum(1)).sum(0)

    each = torch.stack(
        [
            depth * radm2,
            own[at].sqrt() * radm2,
            variance.sqrt() * radm2 * FWHM_PER_SIGMA,
            _dispersion_error(variance, variance_err) * radm2 * FWHM_PER_SIGMA,
            pol_int * spectra.noise,
            size_var.clamp_min(0).sqrt() * spectra.noise,
            angle.rad2deg() % 180 % 180,  # rounding can make the first remainder 180
            angle_var.clamp_min(0).sqrt().rad2deg(),
        ]
    )
    if count > 1:
        each = each.gather(1, torch.where(leakage, -1 / observed, observed).argsort(0, descending=True).expand_as(each))
    degrees = freedom(spectra, fit)
    return Components(
        *functional.pad(each, (0, 0, 0, MAX_COMPONENTS - count), value=torch.nan),
        rm_mean=mean * radm2,  # type: ignore[misc]
        rm_mean_err=mean_var.clamp_min(0).sqrt() * radm2,
        rm_dispersion=(share * (variance + (depth - mean).square())).sum(0).sqrt() * radm2,
        index=fit.parameters[-1].clone(),
        index_err=own[-1].sqrt(),
        chi2=fit.chi2 / degrees,
        misfit=misfit_sigma(fit.chi2, degrees),
        thin=torch.full_like(mean, type(model) is Model, dtype=torch.bool),
        slab=torch.full_like(mean, isinstance(model, Slab), dtype=torch.bool),
    )
