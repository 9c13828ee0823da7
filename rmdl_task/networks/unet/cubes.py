"""Components drawn as Faraday spectra, with the phases of the reference wavelength, like RM-Tools' cubes."""

import torch
from torch import Tensor

from ...faraday.band import FWHM_PER_SIGMA
from ...faraday.batched import where
from ...faraday.fitting.measure import Components
from ...faraday.terms import SKY_TERMS


def model_spectrum(components: Components, depths_radm2: Tensor, lambda0_sq_m2: Tensor | float) -> Tensor:
    """Draws components on a grid of depths. Each sums to its intensity, however coarse the grid is.

    Args:
        components: Those of each pixel.
        depths_radm2: (depth), evenly spaced.
        lambda0_sq_m2: The lambda^2 to which phases refer: one number, or (pixel).

    Returns:
        Complex (pixel, depth), in the flux unit.
    """
    step = depths_radm2[1] - depths_radm2[0]
    total = torch.zeros(components.rm.shape[1], len(depths_radm2), dtype=torch.complex64, device=depths_radm2.device)
    flux = torch.polar(components.pol_int, 2 * (components.pol_angle.deg2rad() + components.rm * lambda0_sq_m2))
    for rank, terms in enumerate(components.term):
        for number, term in enumerate(SKY_TERMS.values()):
            if len(pixels := where(terms == number)):
                distance = (depths_radm2 - components.rm[rank, pixels, None]).abs()
                profile = term.profile(distance, components.fwhm[rank, pixels, None] / FWHM_PER_SIGMA, step)
                total[pixels] += flux[rank, pixels, None] * (profile / profile.sum(1, keepdim=True)).nan_to_num(0.0)
    return total


def restored_size(model: Tensor, step_radm2: float, resolution_radm2: Tensor) -> Tensor:
    """Convolves model spectra with a Gaussian of peak 1, and returns the modulus (pixel, depth).

    Args:
        model: Complex (pixel, depth), in the flux unit.
        step_radm2: The spacing of the depths.
        resolution_radm2: (pixel): the Gaussian's FWHM.
    """
    depths = model.shape[1]
    lag = torch.fft.fftfreq(2 * depths, 1 / (2 * depths), device=model.device) * step_radm2
    beam = (-0.5 * (lag * FWHM_PER_SIGMA / resolution_radm2[:, None]).square()).clamp_min(-40).exp()
    return torch.fft.ifft(torch.fft.fft(model, 2 * depths) * torch.fft.fft(beam))[:, :depths].abs()
