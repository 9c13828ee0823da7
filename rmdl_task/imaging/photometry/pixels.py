"""Each pixel's own polarised intensity, however faint, in a form whose sum over a region has no noise bias."""

import numpy as np
import scipy  # it imports `signal`, which takes a third of a second, only when that is used
import torch

from ...faraday.batched import inner, power, without_common
from ...faraday.noise.outliers import outlier_chi2, typical_variance
from ...faraday.spectra import Spectra
from ..noise.pixel_correlation import PixelCorrelation

# The radii of the ring, in widths of the noise's correlation. That is under 0.01 at the first, and the ring holds about
# 10 independent beams.
_RING = (1.3, 2.3)
# The modulus of A plus noise is high by 1 / 2A, and by up to half as much again for an RM that its noise helped to set.
# Rice's distribution then leaves under 3% from A = 1 on. The second keeps the variance finite.
_RICE_BIAS, _SOFTENING = 0.68, 0.1
_MOST_NEIGHBOUR_SNR = 3.0  # S/N: a brighter neighbour counts no more than this in the ring's angle


def thin_amplitudes(spectra: Spectra, depth: torch.Tensor, offsets: np.ndarray) -> tuple[np.ndarray, ...]:
    """Fits a thin source to each spectrum at its `depth` (pixel), in resolutions, leaving out any spikes.

    Returns:
        (pixel): its complex P at lambda0^2 and the rms of that, in the flux unit; and the variance that the rest of the
        spectrum shows, over the stated one. Then (offset, pixel): the P of that rest, so many resolutions further on.
    """
    voxel_power = spectra.data.square().sum(0)
    chi2_threshold = outlier_chi2(len(voxel_power)) * typical_variance(voxel_power, spectra.weight != 0)
    spectra = spectra.without_channels(voxel_power > chi2_threshold).with_artefact()
    shape = without_common(spectra.response.template(depth, spectra.weight), spectra.common)
    norm_sq, product = power(shape), torch.complex(*inner(shape, spectra.data))
    inflation = spectra.response.depth_variance(depth)
    level = (power(spectra.data) - product.abs().square() / norm_sq) / (2 * (spectra.channels - inflation))
    template, scale = torch.complex(*shape), spectra.noise / norm_sq
    residual = (torch.complex(*spectra.data) - product / norm_sq * template) * template.conj()
    phase_factors = (-2j * torch.from_numpy(offsets)[:, None] * spectra.response.offset.T).exp()
    # Correlated channels have another variance at each depth.
    variances = spectra.response.depth_variance((depth + torch.from_numpy(offsets)[:, None]).ravel())
    controls = phase_factors @ residual * scale * (inflation / variances.view(len(offsets), -1)).sqrt()
    fit = product * scale, spectra.noise * (inflation / norm_sq).sqrt(), level, controls
    return tuple(part.numpy() for part in fit)


def ring_reach(correlation: PixelCorrelation) -> int:
    """Returns the pixels to either side on which `unbiased_intensity` depends."""
    return int(np.ceil(_RING[1] * max(2.0, correlation.fwhm_pixels)))


def unbiased_intensity(
    amplitude: np.ndarray, noise: np.ndarray, has_rm: np.ndarray, correlation: PixelCorrelation
) -> np.ndarray:
    """Estimates the polarised intensity (y, x) from maps of `thin_amplitudes`, in their unit.

    Where an RM was found there is a signal, and the modulus less its bias measures it whatever the angle does.
    Elsewhere it is the part of P along the angle of a ring of neighbours, whose noise is not the pixel's own. That is 0
    on empty sky, and low where the ring too is under the noise.
    """
    with np.errstate(all="ignore"):
        snr = np.nan_to_num(amplitude / noise, posinf=0, neginf=0)
    modulus, reach = np.abs(snr), ring_reach(correlation)
    radius = np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1]) / reach * _RING[1]
    ring = scipy.signal.fftconvolve(
        snr / np.maximum(1, modulus / _MOST_NEIGHBOUR_SNR), (radius >= _RING[0]) & (radius <= _RING[1]), "same"
    )
    projected = (snr * np.exp(-1j * np.angle(ring))).real
    return noise * np.where(has_rm, modulus - _RICE_BIAS / np.sqrt(modulus**2 + _SOFTENING), projected)
