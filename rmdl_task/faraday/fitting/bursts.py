"""Bursts and scintillation: the measured Stokes I as the template, where no smooth model fits it."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..batched import where
from ..spectra import Spectra
from ..stokes_i import INDEX_MISMATCH, TotalIntensity
from .instrument import Instrument
from .scores import MISFIT_SIGMA, misfit
from .thin_fit import ThinFit, fit_thin

_LOCAL_CHANNELS = 5  # over which the power of Stokes I is averaged, to tell where there is any
# A Wiener filter would take 1 here. With 1.5, channels of pure noise keep a tenth of their power and not a fifth.
_NOISE_SHARE = 1.5
_LEAST_GAIN = 1e-3  # so that a dark channel still counts in chi^2
_LEAST_CHANNELS = 3.0  # that must share the template's power: with fewer it fits any depth


def _template(values: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Stokes I with its dark channels damped, 0 where it is flagged; and its error. Both are (channel, pixel)."""
    snr_sq = (values / sigma).square()
    valid = snr_sq.isfinite()
    total, count = (
        functional.avg_pool1d(part.T[:, None], _LOCAL_CHANNELS, 1, _LOCAL_CHANNELS // 2)[:, 0].T
        for part in (snr_sq.where(valid, 0), valid.float())
    )
    gain = (1 - _NOISE_SHARE * count / total).clamp_min(_LEAST_GAIN)
    return (gain * values).where(valid, 0), (gain.sqrt() * sigma).where(valid, 0)


def _with_template_noise(instrument: Instrument, spectra: Spectra, weight_err: Tensor) -> tuple[Spectra, Tensor]:
    """Spectra whose noise is white again, and what the template's noise adds to their cost (pixel).

    That noise lies along P. For a thin source the residual is scaled down in that direction alone, which keeps the
    angles. That would distort any other source, so its noise is raised in both directions.
    """
    thin = fit_thin(instrument, spectra)
    fit, model = thin.fit, thin.spectra.data - thin.fit.residual
    scale = thin.spectra.noise / spectra.noise
    excess = (fit.amplitude[0].square().sum(0).sqrt() * scale * weight_err).square()
    along = model / model.square().sum(0).sqrt().clamp_min(1e-20)
    surplus = along * (fit.residual * along).sum(0) * (1 - (1 + excess).rsqrt())
    residual = fit.residual - surplus
    simple = misfit(thin.spectra, replace(fit, chi2=residual.square().sum((0, 1)))) < MISFIT_SIGMA
    simple &= instrument.peak(thin.spectra, residual).snr.square() < instrument.far_threshold
    share = spectra.weight.square() / spectra.weight.square().sum(0)
    factor = torch.where(simple, 1, (1 + (share * excess).sum(0)).sqrt())
    cost = torch.where(simple, excess.log1p().sum(0), 4 * spectra.channels * factor.log())
    return replace(spectra, data=spectra.data - simple * surplus * scale).noisier(factor), cost


def follow_stokes_i(
    instrument: Instrument, plain: Spectra, values: Tensor, sigma: Tensor, total: TotalIntensity, smooth: ThinFit
) -> tuple[Tensor, Spectra, TotalIntensity, ThinFit]:
    """Tries the measured Stokes I, `values` with the rms `sigma` (channel, pixel), in place of its model `total`.

    `plain` are the spectra as whitened, and `smooth` their fit with that model.

    Returns:
        The pixels whose Q and U follow it better; and for those the spectra, Stokes I and fit. Their fluxes are means
        over the band, and their indices are relative to Stokes I.
    """
    template, error = _template(values, sigma)
    inverse_variance = (sigma**-2.0 + values * 0).nan_to_num(0.0, 0.0, 0.0)
    flux = (inverse_variance * values.nan_to_num(0.0, 0.0, 0.0)).sum(0) / inverse_variance.sum(0)
    # Where only Stokes I is flagged, its mean stands in.
    weight = plain.weight * (template / flux).where(inverse_variance > 0, 1)
    error = (error / flux).where(inverse_variance > 0, 1)
    prior = flux.new_tensor([[0.0], [INDEX_MISMATCH]]).repeat(1, len(flux))
    spectra = replace(plain, weight=weight, index_prior=prior)
    spectra, cost = _with_template_noise(instrument, spectra, plain.weight * error)
    thin = fit_thin(instrument, spectra)

    def in_channel_units(fitted: ThinFit) -> Tensor:
        return fitted.fit.cost * (1 if fitted.spectra.inflation is None else fitted.spectra.inflation)

    spread_out = weight.square().sum(0).square() > _LEAST_CHANNELS * weight.pow(4).sum(0)
    better = in_channel_units(thin) + cost + instrument.near_threshold < in_channel_units(smooth)
    rows, blank = where(better & spread_out & (flux > 0)), torch.full_like(flux, torch.nan)
    flux_err = inverse_variance.sum(0).rsqrt()
    measured = TotalIntensity(flux, flux_err, blank, blank, blank, torch.zeros_like(total.poor), total.rough)
    return rows, spectra.take(rows), measured.take(rows), thin.take(rows)
