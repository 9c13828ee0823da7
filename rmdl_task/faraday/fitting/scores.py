"""How good a fit is."""

import torch
from torch import Tensor

from ..spectra import Spectra
from .least_squares import Fit

MISFIT_SIGMA = 3.0  # from which chi^2 is taken to show more scatter than the stated noise
# Structure below this share of the polarised signal may be calibration error. MeerKAT's spectrum of 3C286 leaves
# peaks of about 1% in Faraday depth.
RIPPLE_FLOOR = 0.012


def misfit_sigma(chi2: Tensor, dof: Tensor) -> Tensor:
    """Chi^2 with `dof` degrees of freedom as a Gaussian deviate (Wilson and Hilferty 1931)."""
    dof = dof.clamp_min(1)
    spread = 2 / (9 * dof)
    return ((chi2 / dof) ** (1 / 3) - 1 + spread) / spread.sqrt()


def degrees_of_freedom(spectra: Spectra, fit: Fit) -> Tensor:
    """(pixel), at least 1."""
    return (2 * spectra.channels - len(fit.parameters) - 2 * len(fit.amplitude)).clamp_min(1)


def excess_variance(spectra: Spectra, fit: Fit) -> Tensor:
    """Reduced chi^2 where it shows a misfit, else 1: by this much the data scatter more than their noise."""
    dof = degrees_of_freedom(spectra, fit)
    return torch.where(misfit_sigma(fit.chi2, dof) > MISFIT_SIGMA, fit.chi2 / dof, 1.0)
