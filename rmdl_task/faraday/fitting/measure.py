"""From a fitted model to physical quantities with 1-sigma errors."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn import functional

from ..band import FWHM_PER_SIGMA
from ..batched import PerPixel, diagonal, joined
from ..noise.outliers import misfit_sigma
from ..spectra import Spectra
from ..terms import SKY_TERMS
from .least_squares import Fit, covariance
from .scores import excess_variance, stated_goodness
from .source_model import SourceModel

MAX_COMPONENTS = 5  # as in Gustafsson et al. (2024)
NOISE_BIAS = 2.3  # George et al. (2012), as in RM-Tools
# Fitted to benchmarks/deconvolution.py. At zero width the whole error would hold the truth in 3 of 4 cases. This share
# of it holds 68 to 71% of the FWHMs of 1 to 10 rad/m2.
_UNRESOLVED_ERROR_SHARE = 0.85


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
    index: Tensor
    index_err: Tensor
    term: Tensor  # its place in SKY_TERMS
    sigma: Tensor  # the widths of that term's envelope
    delta: Tensor
    curvature: Tensor
    leakage: Tensor  # 1 for those in `leakage_window`, which rank last and weigh nothing in the moments; else 0
    # The rest are (pixel).
    count: Tensor
    pol_int_total: Tensor
    pol_int_total_err: Tensor
    rm_mean: Tensor
    rm_mean_err: Tensor
    rm_dispersion: Tensor
    rm_dispersion_err: Tensor
    chi2: Tensor  # reduced, for the stated noise
    misfit: Tensor  # chi^2 as a Gaussian deviate

    @classmethod
    def blank(cls, pixels: int, device: torch.device) -> "Components":
        """Components of so many `pixels`, with NaN for every value."""
        per_component = [field.name for field in fields(cls)].index("count")
        shapes = [(MAX_COMPONENTS, pixels)] * per_component + [(pixels,)] * (len(fields(cls)) - per_component)
        return cls(*(torch.full(shape, torch.nan, dtype=torch.float32, device=device) for shape in shapes))


def _dispersion_error(variance: Tensor, variance_err: Tensor) -> Tensor:
    """The distance to the top of the 1-sigma interval, which stays finite for an unresolved component.

    For a resolved one that is a little short of the linear error, which then takes over.
    """
    linear = variance_err / (2 * variance.hypot(variance_err).sqrt().clamp_min(1e-12))
    upper = (variance + variance_err).sqrt() - variance.sqrt()
    return upper.clamp(linear, _UNRESOLVED_ERROR_SHARE * variance_err.sqrt())


class _Derived:
    """Each component's intensity, angle and variance, (component, pixel), with their gradients.

    `gradient` is (quantity, component, unknown, pixel), with the unknowns in the order of `covariance`.
    """

    def __init__(self, model: SourceModel, spectra: Spectra, fit: Fit) -> None:
        count, reference, log_freq = model.count, spectra.response.reference, spectra.reference_log_freq
        modulus = fit.amplitude.square().sum(1).sqrt().clamp_min(1e-12)
        cos, sin = (fit.amplitude / modulus[:, None]).unbind(1)
        self.angle_rad = sin.atan2(cos) / 2 - fit.parameters[:count] * reference
        spectral_shape = (fit.parameters[model.index_rows] * log_freq).exp().expand_as(modulus)
        self.gradient = modulus.new_zeros(3, count, 2 * count + len(fit.parameters), len(spectra))
        by_size, by_angle, by_variance = self.gradient
        component = torch.arange(count, device=modulus.device)
        surviving, variance = [], []
        for run, term_params in model.each_run(fit.parameters):
            rows = 2 * count + torch.arange(run.rows.start, run.rows.stop, device=component.device)
            rows = rows.view(term_params.shape[:2])
            size, size_slope = run.term.surviving(term_params, reference, spectra.reference)
            spread, by_variance[component[run.components], rows] = run.term.variance(term_params)
            by_size[component[run.components], rows] = size_slope * (modulus * spectral_shape)[run.components]
            surviving.append(size)
            variance.append(spread)
        factor, self.variance = joined(surviving) * spectral_shape, joined(variance)
        self.size = modulus * factor
        by_size[component, 2 * component], by_size[component, 2 * component + 1] = factor * cos, factor * sin
        by_size[component, component - count if model.index == "own" else -1] = self.size * log_freq
        by_angle[component, 2 * component] = -sin / (2 * modulus)
        by_angle[component, 2 * component + 1] = cos / (2 * modulus)
        by_angle[component, 2 * count + component] = -reference


def _propagated(gradient: Tensor, covariances: Tensor) -> Tensor:
    """The 1-sigma errors (quantity, pixel) of quantities with gradients (quantity, unknown, pixel)."""
    return ((gradient[:, :, None] * covariances).sum(1) * gradient).sum(1).clamp_min(0).sqrt()


def screen_dispersion(model: SourceModel, spectra: Spectra, fit: Fit) -> tuple[Tensor, Tensor]:
    """(pixel): the dispersion of one screen and its error, in rad/m2. It is a faster form of part of `measure`."""
    variance_err = (covariance(model, spectra, fit)[0][3, 3] * excess_variance(spectra, fit)).clamp_min(0).sqrt()
    resolution_radm2 = spectra.response.resolution_radm2
    variance = fit.parameters[1]
    return variance.sqrt() * resolution_radm2, _dispersion_error(variance, variance_err) * resolution_radm2


def measure(model: SourceModel, spectra: Spectra, fit: Fit, leakage_radm2: float = 0.0) -> Components:
    """Turns a fit into physical components and their moments, with errors propagated from its covariance.

    Args:
        model: The model that was fitted.
        spectra: The whitened data, whose `noise` gives the flux unit.
        fit: The parameters and amplitudes.
        leakage_radm2: Components this near to the instrumental RM are taken as leakage, and left out of the moments.

    Returns:
        Depths and widths in rad/m2, angles in degrees at lambda^2 = 0, and debiased intensities in the flux unit.
    """
    count, resolution_radm2 = model.count, spectra.response.resolution_radm2
    covariances, snr_sq = covariance(model, spectra, fit)
    covariances *= excess_variance(spectra, fit)
    errors = diagonal(covariances)[2 * count :].clamp_min(0).sqrt()
    depth, derived = fit.parameters[:count], _Derived(model, spectra, fit)
    size_err, angle_err, variance_err = _propagated(derived.gradient.flatten(0, 1), covariances).split(count)
    pol_int = derived.size * (1 - NOISE_BIAS / snr_sq).clamp_min(0.25).sqrt()

    # The moments of all components together, weighted by intensity, and their gradients by the unknowns.
    leakage = (depth - spectra.response.instrumental_depth).abs() * resolution_radm2 < leakage_radm2
    flux_share = pol_int.clamp_min(1e-12) * ~leakage
    flux_share = flux_share / flux_share.sum(0)
    mean = (flux_share * depth).sum(0)
    spread = derived.variance + (depth - mean).square()
    variance = (flux_share * spread).sum(0)
    by_share = flux_share / derived.size.clamp_min(1e-12) * torch.stack([depth - mean, spread - variance])
    by_moment = (derived.gradient[0] * by_share[:, :, None]).sum(1)
    by_moment[:, 2 * count : 3 * count] += torch.stack([flux_share, 2 * flux_share * (depth - mean)])
    by_moment[1] += (derived.gradient[2] * flux_share[:, None]).sum(0)
    mean_err, total_variance_err = _propagated(by_moment, covariances)
    (total_err,) = _propagated((derived.gradient[:1] * ~leakage[:, None]).sum(1), covariances)
    to_flux = spectra.noise + 0 * mean  # NaN where all is leakage, as the moments are

    curvature = torch.zeros_like(mean) if spectra.curvature is None else spectra.curvature
    widths = [run.term.widths(term_params) for run, term_params in model.each_run(fit.parameters)]
    per_component = torch.stack(
        [
            depth * resolution_radm2,
            errors[:count] * resolution_radm2,
            derived.variance.sqrt() * resolution_radm2 * FWHM_PER_SIGMA,
            _dispersion_error(derived.variance, variance_err) * resolution_radm2 * FWHM_PER_SIGMA,
            pol_int * spectra.noise,
            size_err * spectra.noise,
            derived.angle_rad.rad2deg() % 180 % 180,  # rounding can make the first remainder 180
            angle_err.rad2deg(),
            fit.parameters[model.index_rows].expand_as(depth),
            errors[model.index_rows].expand_as(depth),
            depth.new_tensor([[list(SKY_TERMS).index(term.name)] for term in model.terms]).expand_as(depth),
            *(joined(parts) * resolution_radm2 for parts in zip(*widths, strict=True)),
            curvature.clamp_max(0 if model.index == "own" else torch.inf).expand_as(depth),
            leakage.float(),
        ]
    )
    if count > 1:
        brightest_first = torch.where(leakage, -1 / snr_sq, snr_sq).argsort(0, descending=True)
        per_component = per_component.gather(1, brightest_first.expand_as(per_component))
    chi2, dof = stated_goodness(spectra, fit)
    return Components(
        *functional.pad(per_component, (0, 0, 0, MAX_COMPONENTS - count), value=torch.nan),
        count=torch.full_like(mean, count),  # type: ignore[misc]
        pol_int_total=(pol_int * ~leakage).sum(0) * to_flux,
        pol_int_total_err=total_err * to_flux,
        rm_mean=mean * resolution_radm2,
        rm_mean_err=mean_err * resolution_radm2,
        rm_dispersion=variance.sqrt() * resolution_radm2,
        rm_dispersion_err=_dispersion_error(variance, total_variance_err) * resolution_radm2,
        chi2=chi2 / dof,
        misfit=misfit_sigma(chi2, dof),
    )
