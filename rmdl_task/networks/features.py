"""What both `fast` networks are shown of a spectrum's thin fit. Changing it needs new weights."""

import torch
from torch import Tensor

from ..faraday.batched import times
from ..faraday.fitting.instrument import Instrument
from ..faraday.fitting.thin_fit import ThinFit
from ..faraday.spectra import TYPICAL_INDEX_SPREAD


def windows(instrument: Instrument, thin: ThinFit, stride: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """The dirty spectrum, the residual and the RMSF, each (pixel, cell, 2), centred on a peak made real."""
    weight, amplitude = thin.spectra.weight, thin.fit.amplitude[0]
    weight = weight * weight.square().sum(0).rsqrt()
    phase = torch.addcmul(amplitude[1].atan2(amplitude[0]), instrument.response.offset, thin.depth, value=2)
    real, imag = weight * phase.cos(), -weight * phase.sin()
    parts = times(thin.spectra.data, real, imag), times(thin.fit.residual, real, imag), weight.square()[None]
    dirty, residual, rmsf = (instrument.window(part, stride) for part in parts)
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
