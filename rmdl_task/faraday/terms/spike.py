"""A bad channel. Its prior is so wide that integrating it out is the same as flagging the channel."""

import torch
from torch import Tensor

from ..batched import channel_power, in_blocks, take, where
from ..flags import Flag
from ..noise.outliers import FALSE_OUTLIER_RATE, isolated_outliers, outlier_chi2
from ..spectra import Spectra
from .instrumental import CandidateTerm, CurrentFit, InstrumentTerm

_PRIOR_OVER_SPIKE = 100.0  # a choice: the prior's rms over the spike that is seen, which makes it as good as flat
_LEAST_CHANNELS = 6  # that must be left, to show two components and their widths
_MAX_LEVERAGE = 0.6  # of one channel on a thin fit; an edge channel of twelve has 0.35
_DOMINANT_POWER_RATIO = 4.0  # a choice, over the next brightest channel: such a spike may have biased the whole fit
_MOST_DOMINANT = 3  # more are found in later rounds


def _deletion_chi2(spectra: Spectra, residual: Tensor) -> Tensor:
    """(channel, pixel): by how much a thin fit's chi^2 would fall without each channel, to first order."""
    share, offset = spectra.weight.square(), spectra.response.offset
    share = share / share.sum(0)
    lever = (offset - (share * offset).sum(0)) / spectra.lambda_sq_spread
    return channel_power(residual) / (1 - (share * (1 + lever.square())).clamp_max(_MAX_LEVERAGE))


def _dominant_channels(brightness: Tensor, threshold: float) -> Tensor:
    """(channel, pixel): the few channels whose power is far above that of all others."""
    top = brightness.topk(min(_MOST_DOMINANT + 1, len(brightness)), 0).values
    lowest = top[:-1].where(top[:-1] > (_DOMINANT_POWER_RATIO * top[1:]).clamp_min(threshold), torch.inf).amin(0)
    return brightness >= lowest


class Spike(InstrumentTerm):
    name = "spike"
    flag = Flag.OUTLIER
    false_alarm_rate = FALSE_OUTLIER_RATE
    rejects_channels = True

    def suspected(self, spectra: Spectra, residual: Tensor) -> Tensor | bool:
        def extremes(data: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            brightness = channel_power(data)
            return brightness.amax(0), brightness.mean(0), channel_power(residual).amax(0)

        threshold = outlier_chi2(channels := residual.shape[1])
        brightest, mean, highest_residual = in_blocks(extremes, spectra.weight, spectra.data, residual, copies=1 / 2)
        suspect = brightest > (_DOMINANT_POWER_RATIO * mean).clamp_min(2 * threshold)
        # A cheap bound first: a channel's leverage is under 8 times the mean share.
        rows = where(highest_residual > threshold * (1 - min(_MAX_LEVERAGE, 8 / channels)))
        suspect[rows] |= _deletion_chi2(spectra.take(rows), take(residual, rows)).amax(0) > threshold
        return suspect

    def columns(self, current: CurrentFit) -> Tensor:
        """One for the channels that stand out from their neighbours, and three for those that a fit may hide."""
        spectra, power = current.spectra, channel_power(current.residual)
        threshold, number = outlier_chi2(len(power)), torch.arange(len(power), device=power.device)[:, None]
        isolated = isolated_outliers(power, spectra.weight != 0, spectra.response.half_width)
        masks = [taken := isolated | (current.rejected & (power > threshold))]
        masks.append(_dominant_channels(channel_power(spectra.data) * ~taken, threshold))
        taken = taken | masks[-1]
        for residual in (current.residual, current.thin_residual):
            highest, channel = (_deletion_chi2(spectra, residual) * ~masks[0]).max(0)
            masks.append((number == channel) & (highest > threshold) & ~taken)
            taken = taken | masks[-1]
        size = (power + channel_power(spectra.data)).sqrt()
        direction = current.residual / power.sqrt().clamp_min(1e-12)
        return torch.stack(masks)[:, None] * direction * (_PRIOR_OVER_SPIKE * size)

    def candidates(self, current: CurrentFit) -> list[CandidateTerm]:
        """Each column as a candidate of its own, whose threshold is the sum of those of its channels."""
        columns = self.columns(current)
        counts, channel_threshold = columns.any(1).sum(1), outlier_chi2(columns.shape[2])
        possible = (counts > 0) & (current.spectra.channels - counts.cumsum(0) >= _LEAST_CHANNELS)
        return [
            CandidateTerm(self, columns[k, None], counts[k] * channel_threshold, possible[k])
            for k in range(len(columns))
        ]
