"""A band and a search range on one device, with the matrices that every batch needs."""

from functools import cached_property

import torch
from torch import Tensor

from ..band import Band
from ..batched import times_i
from ..models import Term
from ..models.source_model import SourceModel
from ..models.term import Limits
from ..response import Response
from ..search import DepthSearch
from ..spectra import Spectra

# The networks see 4 resolutions to either side of the peak. Changing these needs new weights.
WINDOW_CELLS = 40
CELLS_PER_RESOLUTION = 5
_MAX_OUTER_DEPTH = 3000.0  # resolutions; bounds the cost of looking beyond the range


class Instrument:
    def __init__(self, band: Band, phi_max_radm2: float, device: torch.device) -> None:
        self.band, self.phi_max_radm2, self.device = band, phi_max_radm2, device
        self.response = response = Response.of(band, device)
        self.max_depth = phi_max_radm2 / band.resolution_radm2
        self.search = DepthSearch(response, self.max_depth)
        short, long = (edge * band.resolution_radm2 for edge in band.lambda_sq_edges_m2)
        self.smearing = (
            float(band.inverse_variance @ ((long - short) / 2) ** 2) ** 0.5
        )  # the rms half-width of a channel
        # A screen with e^-6 left in the top channel is invisible, and float32 cannot fit over e^20 in the band.
        variance = float(min(3 / short.min() ** 2, 10 / (response.reference**2 - short.min() ** 2)))
        # A peak on the edge may settle a little beyond it; it is then flagged.
        self.limits = Limits(self.max_depth + 1, variance)
        self.cells = (torch.arange(WINDOW_CELLS, device=device) - WINDOW_CELLS // 2) / CELLS_PER_RESOLUTION
        phase = 2 * response.offset * self.cells
        waves = torch.stack([phase.cos(), phase.sin()])
        self._window = torch.stack([waves, times_i(waves)], -1).flatten(0, 1).flatten(1)

    def model(self, *terms: Term) -> SourceModel:
        """The sum of these terms, bounded by this band and range."""
        return SourceModel(terms, self.limits)

    @cached_property
    def outer_search(self) -> DepthSearch:
        """As far out as the channels still pass a signal, to tell a source in the range from a sidelobe."""
        reach = max(2 * self.max_depth, 3 * self.band.half_sensitivity_radm2 / self.band.resolution_radm2)
        return DepthSearch(self.response, max(self.max_depth, min(reach, _MAX_OUTER_DEPTH)))

    def coarsening(self, spectra: Spectra) -> Tensor:
        """Each pixel's own resolution, over that of the band."""
        share, offset = spectra.weight.square() / spectra.weight.square().sum(0), self.response.offset
        spread = (share * (offset - (share * offset).sum(0)).square()).sum(0).sqrt()
        return self.band.lambda_sq_spread_m2 * self.band.resolution_radm2 / spread

    def window(self, spectrum: Tensor) -> Tensor:
        """The Faraday spectrum near depth 0 of a (2, channel, pixel) spectrum, as (pixel, cell, 2)."""
        return (spectrum.flatten(0, 1).T @ self._window).unflatten(1, (WINDOW_CELLS, 2))
