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

# A choice: the bins for each resolution that the sky spans from its peak. A component at the end of that span keeps 99%
# of its power.
_BINS_A_RESOLUTION = 12
# Up to this S/N those bins keep a model within about 0.1 sigma. Its error grows as the square of their width.
_SNR_FOR_THOSE_BINS = 150.0
_CHANNELS_A_BIN = 2  # with fewer, little is saved
_CLEAR_LEAD_CHI2 = 12.0  # the next peak then has a quarter of a per cent of the evidence
CLEAR_SNR = 12.0  # from here on a lone component cannot be anywhere but at a peak
# A GPU launches thousands of kernels for a group, however small it is. So spectra that would have fewer voxels than
# this in the next finer bins join that group.
_GPU_GROUP_VOXELS = 2**15


class Compressor:
    """Bins spectra for the sampler, as coarsely as each one's sky allows."""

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
        """Removes the rotation of each spectrum's peak, and bins its channels.

        Args:
            spectra: The whitened data.
            depth: (pixel): the peak's depth, in resolutions.
            bins: The number of bins; or None to leave the spectra as they are.
        """
        return spectra if bins is None else self._binning(bins)(spectra, depth)

    def groups(self, explanation: Explanation, whole_range: bool) -> Iterator[tuple[int | None, Tensor]]:
        """Groups spectra by the number of bins that they need.

        Args:
            explanation: Their fit. The bins must keep its components, and the highest peak of its thin fit's residual.
            whole_range: Whether they must keep a component at any depth in the search range.

        Returns:
            Each number of bins, or None for all channels, with the indices of its pixels.
        """
        instrument, thin, sky = self.instrument, explanation.thin, explanation.components
        resolution, peak = instrument.band.resolution_radm2, thin.depth
        reach = (sky.rm / resolution - peak).abs() + sky.fwhm / resolution
        span = (reach * (sky.leakage == 0)).nan_to_num(0.0).amax(0)
        second_peak = thin.leftover.snr.square() > TRIAL_SHARE_APART * instrument.far_threshold
        span = torch.maximum(span, (thin.leftover.depth - peak).abs() * second_peak)
        # A faint source leaves its width loose, and one that is hardly above the next peak may be anywhere.
        span = span.clamp_min(torch.where(thin.snr > CLEAR_SNR, 1, 2))
        clear_peak = thin.snr.square() > thin.leftover.snr.square() + _CLEAR_LEAD_CHI2
        span = span.where(clear_peak & ~thin.ambiguous & (not whole_range), instrument.max_depth + peak.abs())
        needed = _BINS_A_RESOLUTION * span * (thin.snr / _SNR_FOR_THOSE_BINS).clamp_min(1).sqrt()
        ungrouped, fewest_voxels = torch.ones_like(thin.ambiguous), _GPU_GROUP_VOXELS * needed.is_cuda
        for bins, next_bins in pairwise([*self.counts, len(instrument.band)]):
            if len(rows := where(ungrouped & (needed <= bins))) * next_bins > fewest_voxels:
                rows = rows[~too_coarse(self(thin.spectra.take(rows), peak[rows], bins))]
                ungrouped.index_fill_(0, rows, False)
                yield bins, rows
        yield None, where(ungrouped)
