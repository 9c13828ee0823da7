"""How few bins can stand in for a spectrum's channels while it is sampled."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ..batched import where
from ..binning import Binning, too_coarse
from ..fitting.explanation import Explanation
from ..fitting.instrument import TRIAL_SHARE_APART, Instrument
from ..spectra import Spectra

# For each resolution that the sky spans from its peak. A component at the end of that span keeps 99% of its power.
_BINS_A_RESOLUTION = 12
# Up to this S/N those bins keep a model within about 0.1 sigma. Its error grows as the square of their width.
_SNR_FOR_THOSE_BINS = 150.0
_CHANNELS_A_BIN = 2  # with fewer, little is saved
_CLEAR_LEAD_CHI2 = 12.0  # the next peak then has a quarter of a per cent of the evidence
CLEAR_SNR = 12.0  # from here on a lone component cannot be anywhere but at a peak
# A group costs a GPU thousands of launches however small it is. Spectra that would be fewer voxels than this in the
# next finer bins join that group: at a thousand points each, they do not fill one of the likelihood's arrays.
_GPU_GROUP_VOXELS = 2**15


class Compressor:
    def __init__(self, instrument: Instrument) -> None:
        self.instrument, self._binnings = instrument, dict[int, Binning]()
        most = len(instrument.band) // _CHANNELS_A_BIN
        self.counts = [_BINS_A_RESOLUTION * 2**power for power in range((most // _BINS_A_RESOLUTION).bit_length())]

    def _binning(self, bins: int) -> Binning:
        if bins not in self._binnings:
            response = self.instrument.response
            typical = response.offset.new_tensor(self.instrument.band.inverse_variance[:, None])
            self._binnings[bins] = Binning(response, typical, bins)
        return self._binnings[bins]

    def __call__(self, spectra: Spectra, depth: Tensor, bins: int | None) -> Spectra:
        """In so many `bins` about `depth` (pixel); or as they are."""
        return spectra if bins is None else self._binning(bins)(spectra, depth)

    def groups(self, found: Explanation, whole_range: bool) -> Iterator[tuple[int | None, Tensor]]:
        """Each number of bins that is needed, or None for all channels, with its pixels.

        The bins hold the sky of `found`, and the highest peak beside it; or with `whole_range`, any depth.
        """
        instrument, thin, sky = self.instrument, found.thin, found.components
        resolution, peak = instrument.band.resolution_radm2, thin.depth
        span = (
            (((sky.rm / resolution - peak).abs() + sky.fwhm / resolution) * (sky.leakage == 0)).nan_to_num(0.0).amax(0)
        )
        beside = thin.leftover.snr.square() > TRIAL_SHARE_APART * instrument.far_threshold
        span = torch.maximum(span, (thin.leftover.depth - peak).abs() * beside)
        # A faint source leaves its width loose, and one that is hardly above the next peak may be anywhere.
        span = span.clamp_min(torch.where(thin.snr > CLEAR_SNR, 1, 2))
        found_peak = thin.snr.square() > thin.leftover.snr.square() + _CLEAR_LEAD_CHI2
        span = span.where(found_peak & ~thin.ambiguous & (not whole_range), instrument.max_depth + peak.abs())
        needed = _BINS_A_RESOLUTION * span * (thin.snr / _SNR_FOR_THOSE_BINS).clamp_min(1).sqrt()
        left, fewest_voxels = torch.ones_like(thin.ambiguous), _GPU_GROUP_VOXELS * needed.is_cuda
        for bins, next_bins in pairwise([*self.counts, len(instrument.band)]):
            if len(rows := where(left & (needed <= bins))) * next_bins > fewest_voxels:
                rows = rows[~too_coarse(self(thin.spectra.take(rows), peak[rows], bins))]
                left.index_fill_(0, rows, False)
                yield bins, rows
        yield None, where(left)
