"""The `paper` deconvolver: a U-Net from the dirty Faraday spectrum to a dense one, read off at its peaks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...faraday.batched import power, where
from ...faraday.fitting.instrument import Instrument
from ...faraday.fitting.least_squares import Fit
from ...faraday.fitting.measure import MAX_COMPONENTS, Components, measure
from ...faraday.operator import FaradayOperator, unwhiten
from ...faraday.spectra import Spectra
from ...faraday.terms import SCREEN
from ..device import predict

KIND = "paper U-Net"
LEVELS = 5
MAX_DEPTHS = 4097
_FOOT = 0.1  # a peak ends where the spectrum falls below this share of it, or rises again
_WEAKEST_SNR, _WEAKEST_SHARE = 5.0, 0.1  # of a further peak that counts as a component


def architecture(width: int) -> dict:
    return {
        "inputs": 2,
        "outputs": 2,
        "widths": [width * 2**level for level in range(LEVELS)],
        "dropout": 0.2,
        "normalise": True,
    }


def padded(spectrum: Tensor) -> Tensor:
    """Complex (spectrum, depth) as real (spectrum, cell, 2), with as many cells as the pooling needs.

    One surplus depth is dropped, which turns 513 depths into the paper's [-256, 256).
    """
    pooling = 2 ** (LEVELS - 1)
    cells = -(-(spectrum.shape[1] - 1) // pooling) * pooling
    return functional.pad(torch.view_as_real(spectrum), (0, 0, 0, cells - spectrum.shape[1]))


def unpadded(cells: Tensor, depths: int) -> Tensor:
    return torch.view_as_complex(functional.pad(cells, (0, 0, 0, depths - cells.shape[1])).contiguous())


def dense_spectrum(network: nn.Module, operator: FaradayOperator, spectra: Spectra) -> Tensor:
    """Deconvolves spectra with the network.

    Args:
        network: The trained `paper` U-Net.
        operator: It gives the depths, and the lambda^2 to which phases refer.
        spectra: The whitened data.

    Returns:
        Complex (spectrum, depth): the flux in each cell of depth, in units of the band noise.
    """
    dirty, scale = operator.network_input(*unwhiten(spectra))
    return scale * unpadded(predict(network, padded(dirty)), dirty.shape[1])


def _peaks(dense: Tensor, depths: Tensor, reference: float) -> tuple[Tensor, Tensor, Tensor]:
    """Depth, variance and complex flux at the reference wavelength of the highest peaks, each (peak, spectrum)."""
    size, peaks = dense.abs(), []
    at_reference = dense * torch.polar(torch.ones_like(depths), 2 * depths * reference)
    cell = torch.arange(len(depths), device=dense.device)
    for _ in range(MAX_COMPONENTS):
        height, peak_cell = size.max(1, keepdim=True)
        inner = torch.where(cell < peak_cell, size.roll(-1, 1), size.roll(1, 1))
        ended = (size < _FOOT * height) | ((size > inner) & (inner < height / 2) & (cell != peak_cell))
        left = torch.where(ended & (cell < peak_cell), cell, -1).amax(1, keepdim=True)
        right = torch.where(ended & (cell > peak_cell), cell, len(cell)).amin(1, keepdim=True)
        inside = (cell >= left) & (cell <= right) & (size > 0)
        share = size * inside / (size * inside).sum(1, keepdim=True).clamp_min(1e-20)
        depth = share @ depths
        peaks.append((depth, (share * (depths - depth[:, None]).square()).sum(1), (at_reference * inside).sum(1)))
        size = size * ~inside
    depth, variance, flux = (torch.stack(part) for part in zip(*peaks, strict=True))
    order = flux.abs().argsort(0, descending=True)
    return depth.gather(0, order), variance.gather(0, order), flux.gather(0, order)


def read_components(
    dense: Tensor, operator: FaradayOperator, instrument: Instrument, spectra: Spectra, leakage_radm2: float = 0.0
) -> Components:
    """Reads components off the peaks of deconvolved spectra.

    Nothing is fitted. The errors are those that the noise and the misfit would give a fit with these values.

    Args:
        dense: (spectrum, depth), from `dense_spectrum`.
        operator: The one that it was given.
        instrument: The band and the search range.
        spectra: The whitened data.
        leakage_radm2: Components this near to the instrumental RM are taken as leakage.
    """
    response, resolution_radm2 = instrument.response, instrument.band.resolution_radm2
    depths = torch.tensor(operator.depths_radm2 / resolution_radm2, dtype=torch.float32, device=dense.device)
    depth, variance, flux = _peaks(dense, depths, response.reference)
    counts = (flux.abs() > (_WEAKEST_SHARE * flux[0].abs()).clamp_min(_WEAKEST_SNR)).sum(0).clamp_min(1)
    residual = spectra.data - torch.view_as_real(operator.forward(dense)).permute(2, 1, 0) * spectra.weight
    chi2 = power(residual)

    def measured(count: int, pixel: Tensor) -> Components:
        parameters = torch.cat(
            [depth[:count], variance[:count].clamp_max(instrument.limits.variance), spectra.index_prior[:1]]
        )
        fit = Fit(parameters, torch.view_as_real(flux[:count]).transpose(1, 2), residual, chi2, chi2)
        return measure(instrument.model(*[SCREEN] * count), spectra.take(pixel), fit.take(pixel), leakage_radm2)

    components = measured(1, where(counts > 0))
    for count in range(2, MAX_COMPONENTS + 1):
        if len(pixel := where(counts == count)):
            components.put(pixel, measured(count, pixel))
    return components
