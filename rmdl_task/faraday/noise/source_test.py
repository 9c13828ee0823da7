"""Telling a source from noise whose level is not known."""

import torch

from ..search import DepthSearch
from ..spectra import Spectra

_SOURCE_CHANCE = 0.01  # that pure noise is taken for a source; the test is free of scale, so this biases nothing


def holds_source(search: DepthSearch, spectra: Spectra, removed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """Tests whether one depth holds a larger share of a spectrum's power than noise of any level would give it.

    Args:
        search: The depths to search.
        spectra: The whitened data, whose noise may be wrong by a factor.
        removed: How many complex amplitudes have been fitted and subtracted.

    Returns:
        Whether each spectrum holds a source, and the depth of its peak in resolutions. Both are (pixel).
    """
    peak = search.peak(spectra.data, spectra.weight, spectra.common)
    share = peak.snr.square() / spectra.data.square().sum((0, 1))
    trials = 1 + 7 * search.max_depth  # Rice's level crossings at the S/N in question
    chance = trials * (1 - share).clamp_min(0) ** (spectra.channels - 1 - removed).clamp_min(1)
    return chance < _SOURCE_CHANCE, peak.depth
