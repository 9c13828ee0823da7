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
from ..terms.cross_hand import MIRROR_LIMIT
from ..terms.sky import Limits
from .source_model import SourceModel

# The networks see 4 resolutions to either side of the peak. Changing these needs new weights.
WINDOW_CELLS = 40
CELLS_PER_RESOLUTION = 5
_MAX_OUTER_DEPTH = 3000.0  # in resolutions; a choice that bounds the time spent looking beyond the range
# Choices: the share of spectra in which noise may add a distant component, which would also shift the mean RM, and one
# within `NEAR` of the others.
SPURIOUS_FAR_RATE, SPURIOUS_NEAR_RATE = 0.001, 0.005
NEAR = 1.0  # resolutions
# A further component is tried if the residual's highest peak has a chosen share of the threshold in chi^2. Within
# `CLOSE` resolutions of a fitted component, the fit absorbs most of that chi^2, so the share is low. Beyond the first
# sidelobes it absorbs little.
TRIAL_SHARE_CLOSE, TRIAL_SHARE_APART, CLOSE = 0.42, 0.7, 1.6
WIDTH_CHI2 = 6.0  # what a width must gain, which noise gives a thin source in 0.7% of spectra
ENOUGH_CHANNELS = 6  # the fewest with which two components and their widths are fitted


class Instrument:
    """A band and a search range on one device: the channel response, the depth search, the thresholds and limits.

    Args:
        band: The channels.
        phi_max_radm2: The search covers Faraday depths from minus to plus this.
        device: Where the tensors are kept.
        instrumental_rm_radm2: Where leakage and artefacts lie. Removing the ionosphere moves them from 0.
        leakage_limit: The largest share of Stokes I that may be leakage. 0 rules out leakage and mirror images.
        band_edges_hz: The frequencies that part bands which were calibrated separately.
        mirror_limit: The largest share of a source that its mirror image may have.
    """

    def __init__(
        self,
        band: Band,
        phi_max_radm2: float,
        device: torch.device,
        instrumental_rm_radm2: float = 0.0,
        leakage_limit: float = 0.0,
        band_edges_hz: tuple[float, ...] = (),
        mirror_limit: float = MIRROR_LIMIT,
    ) -> None:
        self.band, self.phi_max_radm2, self.device = band, phi_max_radm2, device
        response = replace(
            Response.of(band, device),
            instrumental_depth=instrumental_rm_radm2 / band.resolution_radm2,
            leakage_limit=leakage_limit,
            mirror_limit=mirror_limit if leakage_limit else 0.0,
            calibrated_apart=tuple(
                torch.tensor(channels, device=device) for channels in band.calibrated_apart(band_edges_hz)
            ),
        )
        self.response = response
        self.max_depth = phi_max_radm2 / band.resolution_radm2
        self.search = depth_search(band, response, self.max_depth)
        typical_weight_sq = response.offset.new_tensor(band.inverse_variance[:, None])
        self.binning = Binning(response, typical_weight_sq) if len(band) > 2 * BINS else None
        # What a further component must gain in chi^2. Noise has fewer places to imitate a close neighbour.
        self.far_threshold = band.false_alarm_snr(phi_max_radm2, SPURIOUS_FAR_RATE) ** 2
        self.near_threshold = band.false_alarm_snr(NEAR * band.resolution_radm2, SPURIOUS_NEAR_RATE) ** 2
        short, long = (edge * band.resolution_radm2 for edge in band.lambda_sq_edges_m2)
        # The rms half-width of a channel in lambda^2, in inverse resolutions.
        self.smearing = float(band.inverse_variance @ ((long - short) / 2) ** 2) ** 0.5
        # A screen with e^-6 left in the top channel is invisible, and float32 cannot fit over e^20 in the band.
        variance = float(min(3 / short.min() ** 2, 10 / (response.reference**2 - short.min() ** 2)))
        # A peak on the edge may settle a little beyond it; it is then flagged.
        self.limits = Limits(self.max_depth + 1, variance)
        self.cells = (torch.arange(WINDOW_CELLS, device=device) - WINDOW_CELLS // 2) / CELLS_PER_RESOLUTION
        phase = 2 * response.offset * self.cells
        waves = torch.stack([phase.cos(), phase.sin()])
        self._window = torch.stack([waves, times_i(waves)], -1).flatten(0, 1)

    def model(self, *terms: SkyTerm, index: str = "common") -> SourceModel:
        """The model with one component of each of these terms, bounded by this band and range."""
        return SourceModel(terms, self.limits, index)

    def peak(self, spectra: Spectra, data: Tensor, outer: bool = False) -> Peak:
        """Finds the highest peak in Faraday depth of each spectrum. If binned, it looks only near the source.

        Args:
            spectra: They give the weights and the instrument terms.
            data: (2, channel, pixel): their whitened Q and U, or a residual of those.
            outer: Whether to search the wider range of `outer_search`.

        Returns:
            The depth in resolutions and the S/N, each (pixel).
        """
        if self.binning and isinstance(spectra.response, BinnedResponse):
            return self.binning.peak(spectra, data)
        peak = (self.outer_search if outer else self.search).peak(data, spectra.weight, spectra.common)
        return peak if spectra.inflation is None else Peak(peak.depth, peak.snr * spectra.inflation.sqrt())

    def snr_squared(self, spectra: Spectra, data: Tensor) -> Tensor:
        """Computes how far chi^2 falls if a thin component is fitted at each of `search.depths`.

        Args:
            spectra: They give the weights and the instrument terms, and must not be binned.
            data: (2, channel, pixel): their whitened Q and U, or a residual of those.

        Returns:
            The square of the S/N, (pixel, depth).
        """
        snr_sq = self.search.snr_squared(data, spectra.weight, spectra.common)
        return snr_sq if spectra.inflation is None else snr_sq * spectra.inflation[:, None]

    @cached_property
    def outer_search(self) -> DepthSearch:
        """A search as far out as the channels still pass a signal, to tell a source in the range from a sidelobe."""
        reach = max(2 * self.max_depth, 3 * self.band.half_sensitivity_radm2 / self.band.resolution_radm2)
        return depth_search(self.band, self.response, max(self.max_depth, min(reach, _MAX_OUTER_DEPTH)))

    def coarsening(self, spectra: Spectra) -> Tensor:
        """(pixel): each spectrum's resolution in depth over that of the band. Flagged channels make it larger."""
        return SPREADS_PER_RESOLUTION / spectra.lambda_sq_spread

    def window(self, spectrum: Tensor, stride: int = 1) -> Tensor:
        """Synthesises the Faraday spectrum at the depths `cells`, which lie within 4 resolutions of 0.

        Args:
            spectrum: Weighted Q and U, (2, channel, pixel); or a real spectrum, (1, channel, pixel).
            stride: Only one cell in so many is computed.

        Returns:
            The real and imaginary parts, (cell, 2, pixel), in the unit of `spectrum`.
        """
        flat = spectrum.flatten(0, 1)
        return (self._window[: len(flat), ::stride].flatten(1).T @ flat).unflatten(0, (-1, 2))
