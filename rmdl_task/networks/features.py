"""What both `fast` networks are shown of a spectrum's thin fit. Changing it needs new weights."""

import torch
from torch import Tensor

from ..faraday.batched import in_blocks, times
from ..faraday.fitting.instrument import Instrument
from ..faraday.fitting.thin_fit import ThinFit
from ..faraday.spectra import TYPICAL_INDEX_SPREAD
from ..faraday.vectorised import cos_sin


def windows(instrument: Instrument, thin: ThinFit, stride: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """The dirty spectrum, the residual and the RMSF, each (cell, 2, pixel), centred on a peak made real."""

    def block(weight: Tensor, data: Tensor, residual: Tensor, depth: Tensor, angle_rad: Tensor) -> tuple[Tensor, ...]:
        weight = weight * weight.square().sum(0).rsqrt()
        cos, sin = cos_sin(torch.addcmul(-angle_rad, instrument.response.offset, depth, value=-2))
        real, imag = weight * cos, weight * sin
        parts = times(data, real, imag), times(residual, real, imag), weight.square()[None]
        return tuple(instrument.window(part, stride) for part in parts)

    spectra, (real, imag) = thin.spectra, thin.fit.amplitude[0]
    arguments = spectra.weight, spectra.data, thin.fit.residual, thin.depth, imag.atan2(real)
    dirty, residual, rmsf = in_blocks(block, spectra.weight, *arguments)
    return dirty, residual, rmsf


def regime(instrument: Instrument, thin: ThinFit) -> list[Tensor]:
    """Numbers (pixel) that tell a network which regime it is in. The constants only bring them to order 1."""
    depth, index = thin.fit.parameters
    mean, spread = thin.spectra.index_prior
    return [
        ((index - mean) / 2).asinh(),
        (spread / TYPICAL_INDEX_SPREAD).sqrt(),
        (thin.spectra.channels.clamp(1, 256) / 40).log(),
        torch.full_like(depth, instrument.response.reference / 4).log(),
        torch.full_like(depth, 5 * instrument.smearing),
        (2 * instrument.smearing * depth).asinh(),
        ((thin.leftover.depth - depth) / 4).clamp(-2, 2),
    ]
