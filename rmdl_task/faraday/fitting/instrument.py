"""A band and a search range on one device, with the matrices that every batch needs."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..band import SPREADS_PER_RESOLUTION, Band
from ..batched import times_i
from ..binning import BINS, BinnedResponse, Binning
from ..fft_search import depth_search
from ..response import Response
from ..search import DepthSearch, Peak
from ..spectra import Spectra
from ..terms import SkyTerm
from ..terms.sky import Limits
from .source_model import SourceModel

# The networks see 4 resolutions to either side of the peak. Changing these needs new weights.
WINDOW_CELLS = 40
CELLS_PER_RESOLUTION = 5
_MAX_OUTER_DEPTH = 3000.0  # resolutions; bounds the cost of looking beyond the range
# How often noise may add a far component, which would also drag the mean RM, and a near one.
SPURIOUS_FAR_RATE, SPURIOUS_NEAR_RATE = 0.001, 0.005
NEAR = 1.0  # resolutions
# A close component hides most of its chi^2 from the residual's peak, so a peak with the first share of the threshold
# is worth a try. Beyond the first sidelobes it hides little, and needs the second.
TRIAL_SHARE_CLOSE, TRIAL_SHARE_APART, CLOSE = 0.42, 0.7, 1.6
WIDTH_CHI2 = 6.0  # what a width must gain, which noise gives a thin source in 0.7% of spectra
ENOUGH_CHANNELS = 6  # for two components and their widths


class Instrument:
    def __init__(
        self,
        band: Band,
        phi_max_radm2: float,
        device: torch.device,
        instrumental_rm_radm2: float = 0.0,
        leakage_limit: float = 0.0,
        band_edges_hz: tuple[float, ...] = (),
    ) -> None:
        """The last three say which instrument terms there may be: see `Response`."""
        self.band, self.phi_max_radm2, self.device = band, phi_max_radm2, device
        response = replace(
            Response.of(band, device),
            instrumental_depth=instrumental_rm_radm2 / band.resolution_radm2,
            leakage_limit=leakage_limit,
            calibrated_apart=tuple(torch.tensor(own, device=device) for own in band.calibrated_apart(band_edges_hz)),
        )
        self.response = response
        self.max_depth = phi_max_radm2 / band.resolution_radm2
        self.search = depth_search(band, response, self.max_depth)
        typical = response.offset.new_tensor(band.inverse_variance[:, None])
        self.binning = Binning(response, typical) if len(band) > 2 * BINS else None
        # What a further component must gain in chi^2. Noise has fewer places to imitate a close neighbour.
        self.far_threshold = band.false_alarm_snr(phi_max_radm2, SPURIOUS_FAR_RATE) ** 2
        self.near_threshold = band.false_alarm_snr(NEAR * band.resolution_radm2, SPURIOUS_NEAR_RATE) ** 2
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
        self._window = torch.stack([waves, times_i(waves)], -1).flatten(0, 1)

    def model(self, *terms: SkyTerm, index: str = "common") -> SourceModel:
        """The sum of these terms, bounded by this band and range."""
        return SourceModel(terms, self.limits, index)

    def peak(self, spectra: Spectra, data: Tensor, outer: bool = False) -> Peak:
        """The highest peak of `data`, a residual of `spectra`: anywhere in the range, or within reach if binned.

        With `outer`, the range is that of `outer_search`.
        """
        if self.binning and isinstance(spectra.response, BinnedResponse):
            return self.binning.peak(spectra, data)
        found = (self.outer_search if outer else self.search).peak(data, spectra.weight, spectra.common)
        return found if spectra.inflation is None else Peak(found.depth, found.snr * spectra.inflation.sqrt())

    def snr_squared(self, spectra: Spectra, data: Tensor) -> Tensor:
        """(pixel, depth): the same for each of `search.depths`, of spectra that are not binned."""
        found = self.search.snr_squared(data, spectra.weight, spectra.common)
        return found if spectra.inflation is None else found * spectra.inflation[:, None]

    @cached_property
    def outer_search(self) -> DepthSearch:
        """As far out as the channels still pass a signal, to tell a source in the range from a sidelobe."""
        reach = max(2 * self.max_depth, 3 * self.band.half_sensitivity_radm2 / self.band.resolution_radm2)
        return depth_search(self.band, self.response, max(self.max_depth, min(reach, _MAX_OUTER_DEPTH)))

    def coarsening(self, spectra: Spectra) -> Tensor:
        """Each pixel's own resolution, over that of the band."""
        return SPREADS_PER_RESOLUTION / spectra.lambda_sq_spread

    def window(self, spectrum: Tensor, stride: int = 1) -> Tensor:
        """The Faraday spectrum near depth 0 of a (2 or 1, channel, pixel) spectrum, as (cell, 2, pixel)."""
        flat = spectrum.flatten(0, 1)
        return (self._window[: len(flat), ::stride].flatten(1).T @ flat).unflatten(0, (-1, 2))
