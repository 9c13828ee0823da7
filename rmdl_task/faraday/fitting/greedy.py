"""The two steps by which a fit grows: a width for a thin component, and one more component."""

import torch
from torch import Tensor

from ..spectra import Spectra
from ..terms import SCREEN
from .instrument import Instrument
from .least_squares import Fit, minimise
from .source_model import SourceModel


def fit_screen(instrument: Instrument, spectra: Spectra, thin: Fit) -> Fit:
    """One component of free width, from the fit of a thin one."""
    depth, index = thin.parameters
    return minimise(instrument.model(SCREEN), spectra, torch.stack([depth, torch.zeros_like(depth), index]))


def with_screen_at(instrument: Instrument, screens: Fit, depth: Tensor) -> tuple[SourceModel, Tensor]:
    """The model and starting parameters for a fit of `screens` and one more, thin at first, at `depth` (pixel)."""
    count, parameters = len(screens.amplitude), screens.parameters
    depths, variances, index = parameters[:count], parameters[count:-1], parameters[-1:]
    start = torch.cat([depths, depth[None], variances, torch.zeros_like(depth)[None], index])
    return instrument.model(*[SCREEN] * (count + 1)), start
