"""How good a fit is."""

import torch
from torch import Tensor

from ..noise.outliers import misfit_sigma
from ..spectra import Spectra
from .least_squares import Fit

MISFIT_SIGMA = 3.0  # from which chi^2 is taken to show more scatter than the stated noise
POOR_FIT_SIGMA = 4.0  # from which a fit is flagged: 3 in 100,000 right models
# Structure below this share of the polarised signal may be calibration error. MeerKAT's spectrum of 3C286 leaves
# peaks of about 1% in Faraday depth.
RIPPLE_FLOOR = 0.012
SMOOTH_PER_SCATTER = 1.5  # with 1, ripple passes for a component in three of ten MeerKAT scans of J1733-1304
_HIGHEST_RIPPLE = 0.04  # of a source that is 4% polarised, with errors of 0.15% of Stokes I, as MeerKAT's J1733-1304


def goodness(spectra: Spectra, fit: Fit) -> tuple[Tensor, Tensor]:
    """Chi^2 and its degrees of freedom (pixel), at least 1. Correlated channels count as fewer."""
    unknowns = len(fit.parameters) + 2 * len(fit.amplitude)
    if spectra.inflation is None:
        return fit.chi2, (2 * spectra.channels - unknowns).clamp_min(1)
    redundancy = spectra.response.covariance.redundancy
    dof = (2 * spectra.channels - spectra.inflation * unknowns) / redundancy
    return fit.chi2 * spectra.inflation / redundancy, dof.clamp_min(1)


def misfit(spectra: Spectra, fit: Fit) -> Tensor:
    """(pixel): by how many sigma chi^2 is too high."""
    return misfit_sigma(*goodness(spectra, fit))


def excess_variance(spectra: Spectra, fit: Fit) -> Tensor:
    """(pixel): the variance that the fit's components are subject to, over that of the noise.

    It is the reduced chi^2 where that shows a misfit. With correlated channels, it is that of the noisiest depth.
    """
    chi2, dof = goodness(spectra, fit)
    excess = torch.where(misfit_sigma(chi2, dof) > MISFIT_SIGMA, chi2 / dof, 1.0)
    if spectra.inflation is None:
        return excess
    return excess * spectra.response.depth_variance(fit.parameters[: len(fit.amplitude)]).amax(0) / spectra.inflation


def ripple_floor(snr: Tensor, channel_scatter: Tensor) -> Tensor:
    """The S/N under which structure may be calibration error, for sources of this S/N.

    `channel_scatter` is the S/N that the channels' excess scatter would have if it were all at one depth. Errors that
    differ from channel to channel come with smooth ones of a like size, and those do not average down.
    """
    return (SMOOTH_PER_SCATTER * channel_scatter).clamp(RIPPLE_FLOOR * snr, _HIGHEST_RIPPLE * snr)
