"""Whether all sources of a field share one spectral index, as they do in a cube of fractional polarisation.

Two close components imitate one with a slightly different index. So where the index is known, far closer pairs can
be told from thin sources.
"""

from dataclasses import replace

import numpy as np
import torch

from ..batched import diagonal
from ..models.source_model import Model
from ..spectra import Spectra
from .least_squares import covariance
from .thin_fit import Brightest, Instrument, misfit_sigma

KNOWN_SPREAD = 0.005  # given to an index that the user states
MAX_SPREAD = 0.05
_MIN_SOURCES = 50
_MAX_INDEX_ERR = 0.1
_MAX_OUTLIERS = 0.12


def _gaussian(x: np.ndarray, centre: np.ndarray | float, sigma: np.ndarray | float) -> np.ndarray:
    return np.exp(-0.5 * ((x - centre) / sigma) ** 2) / (sigma * (2 * np.pi) ** 0.5)


def with_index(spectra: Spectra, index: float, spread: float) -> Spectra:
    return replace(spectra, index_prior=spectra.noise.new_tensor([[index], [spread]]).repeat(1, len(spectra)))


def common_index(instrument: Instrument, independent: Brightest) -> tuple[float, float] | None:
    """The shared index and an upper limit on its spread, from spectra that lie many beams apart; else None."""
    spectra, thin = independent.spectra, independent.thin
    model = Model(instrument.response, instrument.depth_limit)
    errors = diagonal(covariance(model, spectra, thin.parameters, thin.amplitude))[-1].sqrt()
    fits = (misfit_sigma(thin.chi2, 2 * spectra.channels - 4) < 3) & (independent.leftover.snr < 4)
    usable = fits & (errors < _MAX_INDEX_ERR)
    if usable.sum() < _MIN_SOURCES:
        return None
    index, error = torch.stack([thin.parameters[-1], errors.float()])[:, usable].cpu().numpy()

    centres = np.median(index) + np.linspace(-0.03, 0.03, 61)
    spreads = np.geomspace(KNOWN_SPREAD, 1, 40)
    core = _gaussian(index, centres[:, None, None], np.hypot(error, spreads[:, None]))
    # The broad part takes the close pairs, whose apparent index strays.
    likelihood = np.log(0.9 * core + 0.1 * _gaussian(index, np.median(index), 0.5) + 1e-12).sum(2)
    centre = centres[likelihood.max(1).argmax()]
    spread = spreads[likelihood.max(0) > likelihood.max() - 2].max()
    outliers = np.mean(np.abs(index - centre) > 3 * np.hypot(error, spread))
    return (float(centre), float(spread)) if spread <= MAX_SPREAD and outliers <= _MAX_OUTLIERS else None
