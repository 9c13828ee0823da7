"""Components drawn as Faraday spectra, with the phases of the reference wavelength, like RM-Tools' cubes."""

import torch
from torch import Tensor

from ...faraday.band import FWHM_PER_SIGMA
from ...faraday.fitting.measure import Components


def model_spectrum(found: Components, depths_radm2: Tensor, lambda0_sq_m2: float) -> Tensor:
    """(pixel, depth). Each component sums to its polarised intensity, however coarse the depths are."""
    step = depths_radm2[1] - depths_radm2[0]
    total = torch.zeros(found.rm.shape[1], len(depths_radm2), dtype=torch.complex64, device=depths_radm2.device)
    for rm, fwhm, pol_int, angle in zip(found.rm, found.fwhm, found.pol_int, found.pol_angle, strict=True):
        if rm.isnan().all():
            break
        distance, sigma = (depths_radm2 - rm[:, None]).abs(), fwhm[:, None] / FWHM_PER_SIGMA
        # Each profile is widened by half a cell, so that a thin one keeps its depth between two cells.
        profile = (-0.5 * distance.square() / (sigma.square() + (step / 2) ** 2)).softmax(1)
        profile = torch.where(found.slab[:, None], (0.5 + (3**0.5 * sigma - distance) / step).clamp(0, 1), profile)
        flux = torch.polar(pol_int, 2 * (angle.deg2rad() + rm * lambda0_sq_m2))
        total += torch.view_as_complex(
            torch.view_as_real(flux[:, None] * profile / profile.sum(1, keepdim=True)).nan_to_num(0.0)
        )
    return total


def restored_size(model: Tensor, step_radm2: float, resolution_radm2: Tensor) -> Tensor:
    """The modulus of the model, convolved with a Gaussian of peak 1 and each pixel's own FWHM."""
    depths = model.shape[1]
    lag = torch.fft.fftfreq(2 * depths, 1 / (2 * depths), device=model.device) * step_radm2
    beam = (-0.5 * (lag * FWHM_PER_SIGMA / resolution_radm2[:, None]).square()).clamp_min(-40).exp()
    return torch.fft.ifft(torch.fft.fft(model, 2 * depths) * torch.fft.fft(beam))[:, :depths].abs()
