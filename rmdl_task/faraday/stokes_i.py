"""A smooth, positive model of Stokes I: a curved power law, fitted only where there is signal."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from .band import TYPICAL_INDEX
from .batched import PerPixel, diagonal, in_blocks, inverse, solve, take, where
from .noise.outliers import isolated_outliers, misfit_sigma
from .spectra import TYPICAL_INDEX_SPREAD, Spectra
from .terms.band_step import STEP_RMS
from .vectorised import exp

MIN_SNR = 5.0  # a fraction is then good to 20%
INDEX_MISMATCH = 0.7  # a chosen prior: how far the polarised index may stray from that of Stokes I, 1 sigma
_CALIBRATION_FLOOR = 0.01  # a choice: the least relative error of a channel, as bandpasses are seldom better
_CURVATURE_SPREAD = 0.7  # a chosen prior, 1 sigma; a peaked source has about -1
_WORST_REDUCED_CHI2 = 25.0  # misses of 5 sigma, or of 5% on a bright source
_ROUGH_SIGMA = 4.0  # of chi^2, from which outliers are sought and the measured spectrum is tried as a template
_BLOCKS = 12  # across the band, in which a broad misfit is sought
_CONFUSING_SNR = 40.0  # of structure in I: at a polarisation of 10%, it is near the threshold in P
_STEPS = 5  # enough for 0.1% from the typical index to any other


@dataclass(frozen=True)
class TotalIntensity(PerPixel):
    """I = flux * exp(index x + curvature x^2), with x = ln(nu / nu0). All are NaN where there is no signal.

    Where bands were calibrated apart, each has its own flux scale, and `flux` is on that of the lowest.
    """

    flux: Tensor
    flux_err: Tensor
    index: Tensor
    index_err: Tensor
    curvature: Tensor
    smooth_misfit: Tensor  # the rms of what it misses on scales above a channel, as a share of it; else 0
    poor: Tensor  # whether the model misses the data badly
    rough: Tensor  # whether it misses them significantly
    confused: Tensor  # whether what it misses could show in Q and U, as a sidelobe of a polarised source would

    @property
    def is_template(self) -> Tensor:
        """Whether the measured spectrum stands in for the model. The flux is then its mean, and there is no index."""
        return self.flux.isfinite() & self.index.isnan()

    def shape(self, spectra: Spectra) -> Tensor:
        """(channel, pixel): the model over its flux, or 1 where there is none."""
        log_freq = spectra.response.log_freq - spectra.reference_log_freq
        return (self.index * log_freq + self.curvature * log_freq.square()).nan_to_num(0.0).exp()


def _smooth_misfit(spectra: Spectra, residual: Tensor, model: Tensor) -> Tensor:
    """`TotalIntensity.smooth_misfit`, from a `residual` and a `model` (channel, pixel) over the noise."""
    # Only the variance beyond what the steps between channels show counts, so understated noise does not.
    covariance, both = spectra.response.covariance, (model[1:] * model[:-1]).sign()
    count = model.sign().sum(0).clamp_min(1)
    white = (residual.diff(dim=0) * both).square().sum(0) / (2 * covariance.step_variance * both.sum(0))
    variance = residual.square().sum(0) / count
    significant = variance > white.clamp_min(1) * (1 + _ROUGH_SIGMA * (2 * covariance.redundancy / count).sqrt())
    return ((variance - white) * count / model.square().sum(0)).sqrt().where(significant, 0)


def _fit_power_law(spectra: Spectra, values: Tensor, sigma: Tensor) -> tuple[TotalIntensity, Tensor]:
    """Fits by Gauss-Newton in flux, so that negative channels count. Returns the model and each channel's chi^2."""
    response = spectra.response
    weight = (sigma**-2.0 + values * 0).nan_to_num(0.0, 0.0, 0.0)
    values = values.nan_to_num(0.0, 0.0, 0.0)
    typical = (TYPICAL_INDEX * response.log_freq).exp()
    information = (weight * typical.square()).sum(0)
    level = (weight * typical * values).sum(0) / information
    detected = level * information.sqrt() >= MIN_SNR
    level, inverse_variance = torch.where(detected, level, 1.0), weight
    values = values / level
    weight = (weight * level.square()).reciprocal_().add_((_CALIBRATION_FLOOR * typical).square()).reciprocal_()

    # The logarithm of the model is linear in these: 1, x and x^2, and 1 in each band but the lowest.
    steps = [torch.zeros_like(typical.T).index_fill_(1, channels, 1) for channels in response.calibrated_apart[1:]]
    columns = torch.cat([response.log_freq.T ** torch.arange(3, device=values.device)[:, None], *steps])
    pairs = columns[:, None] * columns
    expected = values.new_tensor([0.0, TYPICAL_INDEX, 0.0, *[0.0] * len(steps)])[:, None]
    prior_curvature = (
        values.new_tensor([1e3, TYPICAL_INDEX_SPREAD, _CURVATURE_SPREAD, *[STEP_RMS] * len(steps)])[:, None] ** -2
    )
    coefficients = expected.repeat(1, values.shape[1])
    for _ in range(_STEPS):
        model = exp(columns.T @ coefficients)
        weighted_model = weight * model
        curvature = (pairs.flatten(0, 1) @ (weighted_model * model)).unflatten(0, pairs.shape[:2])
        diagonal(curvature).add_(prior_curvature)
        gradient = columns @ (weighted_model * (values - model)) + prior_curvature * (expected - coefficients)
        coefficients = coefficients + solve(curvature, gradient).clamp(-2, 2)

    chi2, dof = weight * (values - model).square(), (weight.sign().sum(0) - 2).clamp_min(1)
    reduced = chi2.sum(0) / dof
    # The coefficients move from the band's reference frequency to each spectrum's own.
    x, one = spectra.reference_log_freq, torch.ones_like(level)
    to_own_reference = torch.stack([torch.stack([one, x, x * x]), torch.stack([0 * x, one, 2 * x])])
    covariance = inverse(curvature)[:3, :3]
    variances = ((to_own_reference[:, :, None] * covariance).sum(1) * to_own_reference).sum(1)
    errors = (variances * reduced.clamp_min(1)).sqrt()
    coefficients = torch.cat([(to_own_reference * coefficients[:3]).sum(1), coefficients[2:3]])
    flux = level * coefficients[0].exp()
    fitted = torch.where(
        detected, torch.stack([flux, flux * errors[0], coefficients[1], errors[1], coefficients[2]]), torch.nan
    )
    per_noise = inverse_variance.sqrt() * level
    residual = per_noise * (values - detected * model)
    misfit_chi2, smooth = residual.square().sum(0), torch.zeros_like(level)
    rows = where(detected & (misfit_sigma(misfit_chi2, dof) > _ROUGH_SIGMA))
    smooth[rows] = _smooth_misfit(spectra, take(residual, rows), take(per_noise, rows) * take(model, rows))
    poor, rough = reduced > _WORST_REDUCED_CHI2, misfit_sigma(reduced * dof, dof) > _ROUGH_SIGMA
    if len(values) >= 3 * _BLOCKS:
        # A broad misfit is lost in the chi^2 of many channels.
        block = torch.arange(len(values), device=values.device) * _BLOCKS // len(values)
        member = functional.one_hot(block).T.to(values.dtype)
        information = member @ weight
        blocks = ((member @ (weight * (values - model))).square() / information.clamp_min(1e-20)).sum(0)
        rough |= misfit_sigma(blocks / response.variance_at_zero, information.sign().sum(0) - 2) > _ROUGH_SIGMA
    flux, flux_err, index, index_err, curvature = fitted
    confused = (misfit_chi2 - 2 * dof > _CONFUSING_SNR**2) & (rough | ~detected)
    poor, rough = detected & poor, detected & rough
    return TotalIntensity(flux, flux_err, index, index_err, curvature, smooth, poor, rough, confused), chi2


def fit_total_intensity(spectra: Spectra, values: Tensor, sigma: Tensor) -> TotalIntensity:
    """Fits a curved power law to Stokes I, leaving out single bad channels.

    Args:
        spectra: Q and U of the same pixels, which give the channels and the reference frequencies.
        values, sigma: Stokes I and its rms, (channel, pixel), in the flux unit, with NaN for flags.
    """
    sigma = sigma.expand_as(values)
    total = in_blocks(lambda *block: _fit_power_law(*block)[0], values, spectra, values, sigma, copies=1 / 2)
    if len(rows := where(total.rough)):
        spectra, values, sigma = spectra.take(rows), take(values, rows), take(sigma, rows)
        chi2 = _fit_power_law(spectra, values, sigma)[1]
        outliers = isolated_outliers(chi2, chi2 > 0, spectra.response.half_width)
        total.put(rows, _fit_power_law(spectra, values.where(~outliers, torch.nan), sigma)[0])
    return total


def with_stokes_i_prior(spectra: Spectra, total: TotalIntensity) -> Spectra:
    """Returns the spectra with what Stokes I says about them.

    That is the prior on the polarised index, the spectral curvature, the limit on leakage, and the gain errors.

    Args:
        spectra: Whitened Q and U.
        total: The model of Stokes I for the same pixels.
    """
    usable = total.flux.isfinite() & ~total.poor
    spread = (total.index_err.square() + INDEX_MISMATCH**2).sqrt().clamp_max(TYPICAL_INDEX_SPREAD)
    prior = torch.where(usable, torch.stack([total.index, spread]), spectra.index_prior)
    log_freq = spectra.response.log_freq - spectra.reference_log_freq
    curvature = total.curvature.where(usable, 0.0)
    weight = exp(curvature * log_freq.square()).mul_(spectra.weight)
    spectra = replace(
        spectra, weight=weight, index_prior=prior, curvature=curvature, gain_error=total.smooth_misfit.clone()
    )
    limit = spectra.response.leakage_limit
    return replace(spectra, leakage_ceiling=limit * total.flux.nan_to_num(0.0)) if limit else spectra
