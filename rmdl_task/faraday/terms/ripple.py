"""Calibration ripple: the sky times smooth functions of frequency, where the data show errors of the gain.

A screen or a close pair is a smooth function too, so the smooth part of the residual is no evidence. What is evidence
is a misfit of Stokes I, or scatter from channel to channel: errors of those kinds come with smooth ones.
"""

import torch
from torch import Tensor

from ..batched import power
from ..flags import Flag
from ..spectra import Spectra
from .instrumental import CurrentFit, InstrumentTerm, across_band

# The rms of the smooth error of Q + iU over that of the errors which show. Fitted to one spectrum, MeerKAT's of 3C286,
# which has 1.5% and 0.15%; no figure in the manual is measured on it.
_SMOOTH_PER_SHOWN = 10.0
_LARGEST = 0.05  # a prior: worse calibration is redone. Larger errors are understated noise, or confusion
# Cosines in lambda^2, whose power falls as 1 / their number of half turns, as in that spectrum. They reach 8
# resolutions from the sky; finer errors count as scatter.
_MODES, _CHANNELS_A_MODE = 20, 3


class Ripple(InstrumentTerm):
    name = "ripple"
    flag = Flag.RIPPLE
    follows_sky = True

    def _rms(self, current: CurrentFit) -> Tensor:
        """(pixel): its prior, as a share of the sky."""
        spectra = current.spectra
        errors = [torch.zeros_like(spectra.noise) if spectra.gain_error is None else spectra.gain_error]
        if spectra.scatter is not None:
            errors.append((2 * spectra.channels * (1 - 1 / spectra.scatter) / power(current.sky)).sqrt())
        largest_seen = torch.stack([error.where(error < _LARGEST, 0) for error in errors]).amax(0)
        return (_SMOOTH_PER_SHOWN * largest_seen).clamp_max(_LARGEST)

    def columns(self, current: CurrentFit) -> Tensor | None:
        rms, count = self._rms(current), min(_MODES, current.sky.shape[1] // _CHANNELS_A_MODE)
        if not rms.any():
            return None
        half_turns = torch.arange(1.0, count + 1, device=rms.device)[:, None, None, None]
        modes = (torch.pi / 2 * half_turns * (1 + across_band(current.spectra.response.offset))).cos()
        return modes * (half_turns * (1 / half_turns).sum()).rsqrt() * (rms * current.sky)

    def suspected(self, spectra: Spectra, residual: Tensor) -> Tensor | bool:
        return spectra.gain_error is not None and spectra.gain_error > 0
