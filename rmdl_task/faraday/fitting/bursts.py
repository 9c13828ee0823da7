"""Bursts and scintillation: the measured Stokes I as the template, where no smooth model fits it."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..batched import power, take, where
from ..spectra import Spectra
from ..stokes_i import INDEX_MISMATCH, TotalIntensity, with_stokes_i_prior
from .explainer import Explainer
from .explanation import gain, scores
from .instrument import Instrument
from .scores import MISFIT_SIGMA, misfit
from .thin_fit import ThinFit

_LOCAL_CELLS = 5  # channels or scales over which the power of Stokes I is averaged, to tell where there is any
# A choice. A Wiener filter would take 1, with which channels of pure noise keep a fifth of their power. With 1.5 they
# keep a tenth.
_NOISE_SHARE = 1.5
_LEAST_GAIN = 1e-3  # a floor, so that a channel without signal still counts in chi^2
_LEAST_GAIN_CHI2 = 4.0  # 2 sigma: where Q and U cannot tell, the smooth model stands
# The negative part of Stokes I must have this chi^2 (7 sigma), beyond 1 for each channel, which is twice what noise
# gives.
_NEGATIVE_CHI2 = 50.0
_LEAST_CHANNELS = 3.0  # the template's power must be shared by so many channels, or it would fit any depth


def _wiener_gain(snr_sq: Tensor, valid: Tensor) -> Tensor:
    """A Wiener filter along the first axis, from the square of the S/N around each place."""
    total, count = (
        functional.avg_pool1d(part.T[:, None], _LOCAL_CELLS, 1, _LOCAL_CELLS // 2)[:, 0].T
        for part in (snr_sq.where(valid, 0), valid.float())
    )
    return (1 - _NOISE_SHARE * count / total).nan_to_num(0.0).clamp_min(_LEAST_GAIN)


def _along_channels_fft(values: Tensor) -> Tensor:
    """The Fourier transform along the channels, mirrored so that the two ends of the band do not meet."""
    return torch.fft.rfft(torch.cat([values, values.flip(0)]), dim=0)


def _filtered(values: Tensor, by_scale: Tensor) -> Tensor:
    return torch.fft.irfft(_along_channels_fft(values) * by_scale, dim=0)[: len(values)]


def _template(values: Tensor, sigma: Tensor, smooth: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Wiener-filtered Stokes I (channel, pixel), its error, and the filter's gain on each scale in frequency."""
    valid = (values / sigma).isfinite()  # the `smooth` model fills the other channels
    sigma, deviation = sigma.where(valid, 0), (values - smooth).where(valid, 0)
    snr_sq = _along_channels_fft(deviation).abs().square() / (2 * sigma.square().sum(0))
    by_scale = _wiener_gain(snr_sq, torch.ones_like(snr_sq, dtype=torch.bool))
    template = smooth + _filtered(deviation, by_scale)
    by_channel = _wiener_gain((template / sigma).square() / by_scale.square().mean(0), valid).where(valid, 1)
    return by_channel * template, by_channel.sqrt() * sigma, by_scale


def _with_template_noise(
    instrument: Instrument, spectra: Spectra, thin: ThinFit, excess: Tensor, by_scale: Tensor
) -> Spectra:
    """Whitens the spectra again, where the template's own noise adds the variance `excess` (channel, pixel)."""
    # That noise lies along P. For a thin source the residual is scaled down in that direction alone, which keeps the
    # angles. That would distort any other source, so its noise is raised in both directions.
    fit, model = thin.fit, thin.spectra.data - thin.fit.residual
    along = model / model.square().sum(0).sqrt().clamp_min(1e-20)
    surplus = along * _filtered((fit.residual * along).sum(0), by_scale) * (1 - (1 + excess).rsqrt())
    residual = fit.residual - surplus
    simple = misfit(thin.spectra, replace(fit, chi2=power(residual))) < MISFIT_SIGMA
    simple &= instrument.peak(thin.spectra, residual).snr.square() < instrument.far_threshold
    share = spectra.weight.square() / spectra.weight.square().sum(0)
    factor = torch.where(simple, 1, (1 + (share * excess).sum(0)).sqrt())
    return replace(spectra, data=spectra.data - simple * surplus * thin.spectra.noise_factor).noisier(factor)


def follow_stokes_i(
    explainer: Explainer, plain: Spectra, values: Tensor, sigma: Tensor, total: TotalIntensity
) -> tuple[Tensor, Spectra, TotalIntensity]:
    """Tries the measured Stokes I, in place of its smooth model, as the spectral shape of Q and U.

    Both shapes are fitted with one thin source, and with any gross faults allowed for.

    Args:
        explainer: It makes those fits.
        plain: The spectra as whitened.
        values, sigma: Stokes I and its rms, (channel, pixel), in the flux unit.
        total: The smooth model of Stokes I.

    Returns:
        The pixels whose Q and U follow the measured shape better; and for those, the spectra and Stokes I. Their fluxes
        are means over the band, and their indices are relative to Stokes I.
    """
    smooth_score = scores(explainer.thin_hypotheses(with_stokes_i_prior(plain, total)), explainer.instrument)
    inverse_variance = (sigma**-2.0 + values * 0).nan_to_num(0.0, 0.0, 0.0)
    flux = (inverse_variance * values.nan_to_num(0.0, 0.0, 0.0)).sum(0) / inverse_variance.sum(0)
    template, error, by_scale = _template(values, sigma, torch.where(total.poor, flux, total.flux * total.shape(plain)))
    weight, prior = plain.weight * template / flux, flux.new_tensor([[0.0], [INDEX_MISMATCH]]).repeat(1, len(flux))
    spectra = replace(plain, weight=weight, index_prior=prior, curvature=0 * prior[0], gain_error=0 * prior[0])
    if limit := plain.response.leakage_limit:
        spectra = replace(spectra, leakage_ceiling=limit * flux.clamp_min(0))
    spread_out = weight.square().sum(0).square() > _LEAST_CHANNELS * weight.pow(4).sum(0)
    better, whitened = spread_out & (flux > 0), replace(spectra, data=spectra.data.clone(), noise=spectra.noise.clone())
    for part in explainer.thin_hypotheses(spectra):
        pixel, thin, score = part.pixel, part.thin, part.score(explainer.instrument)
        fraction = thin.fit.amplitude[0].square().sum(0).sqrt() * thin.spectra.noise / flux[pixel]
        excess = take((error * plain.weight / plain.noise).square(), pixel) * fraction**2
        scale_gain = take(by_scale, pixel)
        score[0] += _LEAST_GAIN_CHI2 - scale_gain.square().mean(0) * excess.sum(0)
        better[pixel] &= gain(score, take(smooth_score, pixel)) > 0
        rewhitened = _with_template_noise(explainer.instrument, spectra.take(pixel), thin, excess, scale_gain)
        whitened.data[..., pixel], whitened.noise[pixel] = rewhitened.data, rewhitened.noise
    # A real source is never negative in Stokes I, but a sidelobe is in some channels.
    negative = (inverse_variance * template.clamp_max(0).square()).sum(0) > len(template) + _NEGATIVE_CHI2
    flux_err = inverse_variance.sum(0).rsqrt()
    blank = torch.full_like(flux, torch.nan)
    nowhere = torch.zeros_like(better)
    measured = TotalIntensity(flux, flux_err, blank, blank, blank, 0 * flux, nowhere, total.rough, negative)
    return (rows := where(better)), whitened.take(rows), measured.take(rows)
