"""The goodness of a fit, and the excess variance that a misfit implies."""

import torch
from torch import Tensor

from ..batched import power
from ..noise.covariance import ChannelCovariance
from ..noise.outliers import misfit_sigma
from ..spectra import Spectra
from .least_squares import Fit

MISFIT_SIGMA = 3.0  # from which chi^2 is taken to show more scatter than the stated noise
POOR_FIT_SIGMA = 4.0  # from which a fit is flagged: 3 in 100,000 right models
_CHANNELS_TO_JUDGE_NOISE = 32  # with fewer, real structure shows in the steps between channels


def goodness(spectra: Spectra, fit: Fit) -> tuple[Tensor, Tensor]:
    """Computes a fit's chi^2 and degrees of freedom, counting correlated channels as fewer independent ones.

    Args:
        spectra: The whitened data.
        fit: A fit to them.

    Returns:
        Chi^2 and the degrees of freedom, each (pixel). The second is at least 1.
    """
    unknowns = len(fit.parameters) + 2 * len(fit.amplitude)
    if spectra.inflation is None:
        return fit.chi2, (2 * spectra.channels - unknowns).clamp_min(1)
    redundancy = spectra.response.covariance.redundancy
    dof = (2 * spectra.channels - spectra.inflation * unknowns) / redundancy
    return fit.chi2 * spectra.inflation / redundancy, dof.clamp_min(1)


def stated_goodness(spectra: Spectra, fit: Fit) -> tuple[Tensor, Tensor]:
    """`goodness` for the noise as it was stated, before any was added for the channels' scatter."""
    chi2, dof = goodness(spectra, fit)
    return chi2 if spectra.scatter is None else chi2 * spectra.scatter, dof


def misfit(spectra: Spectra, fit: Fit) -> Tensor:
    """(pixel): by how many sigma chi^2 is too high."""
    return misfit_sigma(*goodness(spectra, fit))


def shown_excess(chi2: Tensor, dof: Tensor) -> Tensor:
    """The reduced chi^2 where that shows a misfit, else 1."""
    return torch.where(misfit_sigma(chi2, dof) > MISFIT_SIGMA, chi2 / dof, 1.0)


def excess_variance(spectra: Spectra, fit: Fit) -> Tensor:
    """(pixel): the variance that the fit's components are subject to, over that of the noise.

    It is the reduced chi^2 where that shows a misfit. With correlated channels, it is that of the noisiest depth.
    """
    excess = shown_excess(*goodness(spectra, fit))
    if spectra.inflation is None:
        return excess
    return excess * spectra.response.depth_variance(fit.parameters[: len(fit.amplitude)]).amax(0) / spectra.inflation


def channel_scatter(covariance: ChannelCovariance, residual: Tensor, valid: Tensor) -> Tensor:
    """(pixel): the channels' variance over the stated one where that is clearly above 1, else 1.

    Faraday structure varies slowly from one narrow channel to the next, so the steps between them show the noise.
    `residual` (2, channel, pixel) is in units of the stated noise, and only the `valid` (channel, pixel) count.
    """
    both = valid[1:] & valid[:-1]
    pairs = both.sum(0).clamp_min(1)
    variance = power(residual.diff(dim=1) * both) / (4 * pairs * covariance.step_variance)
    # The variance of that estimate is 1.5 / pairs, because neighbouring steps share a channel.
    clear = variance > 1 + MISFIT_SIGMA * (1.5 * covariance.redundancy / pairs).sqrt()
    return variance.where(clear & (pairs >= _CHANNELS_TO_JUDGE_NOISE - 1), 1.0)
