"""A step between bands that were calibrated apart: the sky in each band but the lowest, times a complex gain error."""

import torch
from torch import Tensor

from ..spectra import Spectra
from .instrumental import CurrentFit, InstrumentTerm

# The prior on each part of the error: 3 degrees in angle, as absolute calibration usually reaches, and 10% in flux.
STEP_RMS = 0.1


class BandStep(InstrumentTerm):
    name = "band_step"
    follows_sky = True

    def columns(self, current: CurrentFit) -> Tensor | None:
        if not (upper_bands := current.spectra.response.calibrated_apart[1:]):
            return None
        columns = torch.zeros_like(current.sky).repeat(len(upper_bands), 1, 1, 1)
        for column, channels in zip(columns, upper_bands, strict=True):
            column[:, channels] = STEP_RMS * current.sky[:, channels]
        return columns

    def suspected(self, spectra: Spectra, residual: Tensor) -> Tensor | bool:
        return len(spectra.response.calibrated_apart) > 1
