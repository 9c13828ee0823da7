"""A bad channel. Its prior is so wide that integrating it out is the same as flagging the channel."""

import torch
from torch import Tensor

from ..batched import channel_power, in_blocks, take, where
from ..flags import Flag
from ..noise.outliers import FALSE_OUTLIER_RATE, isolated_outliers, outlier_chi2
from ..spectra import Spectra
from .instrumental import Clues, InstrumentTerm, Offer

_WIDE = 100.0  # the prior, over the spike that is seen
_LEAST_CHANNELS = 6  # that must be left, to show two components and their widths
_MAX_LEVERAGE = 0.6  # of one channel on a thin fit; an edge channel of twelve has 0.35
_TOWERING = 4.0  # in power, over the next channel: such a spike may have drawn the whole fit to itself
_MOST_TOWERING = 3  # more are found in later rounds


def _deletion_chi2(spectra: Spectra, residual: Tensor) -> Tensor:
    """(channel, pixel): by how much a thin fit's chi^2 would fall without each channel, to first order."""
    share, offset = spectra.weight.square(), spectra.response.offset
    share = share / share.sum(0)
    lever = (offset - (share * offset).sum(0)) / spectra.lambda_sq_spread
    return channel_power(residual) / (1 - (share * (1 + lever.square())).clamp_max(_MAX_LEVERAGE))


def _towering(brightness: Tensor, threshold: float) -> Tensor:
    """(channel, pixel): the few channels whose power is far above that of all others."""
    top = brightness.topk(min(_MOST_TOWERING + 1, len(brightness)), 0).values
    lowest = top[:-1].where(top[:-1] > (_TOWERING * top[1:]).clamp_min(threshold), torch.inf).amin(0)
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
        brightest, mean, worst = in_blocks(extremes, spectra.weight, spectra.data, residual, copies=1 / 2)
        found = brightest > (_TOWERING * mean).clamp_min(2 * threshold)
        # A cheap bound first: a channel's leverage is under 8 times the mean share.
        rows = where(worst > threshold * (1 - min(_MAX_LEVERAGE, 8 / channels)))
        found[rows] |= _deletion_chi2(spectra.take(rows), take(residual, rows)).amax(0) > threshold
        return found

    def columns(self, clues: Clues) -> Tensor:
        """One for the channels that stand out from their neighbours, and three for those that a fit may hide."""
        spectra, power = clues.spectra, channel_power(clues.residual)
        threshold, number = outlier_chi2(len(power)), torch.arange(len(power), device=power.device)[:, None]
        clear = isolated_outliers(power, spectra.weight != 0, spectra.response.half_width)
        masks = [taken := clear | (clues.rejected & (power > threshold))]
        masks.append(_towering(channel_power(spectra.data) * ~taken, threshold))
        taken = taken | masks[-1]
        for residual in (clues.residual, clues.thin_residual):
            highest, channel = (_deletion_chi2(spectra, residual) * ~masks[0]).max(0)
            masks.append((number == channel) & (highest > threshold) & ~taken)
            taken = taken | masks[-1]
        size = (power + channel_power(spectra.data)).sqrt()
        direction = clues.residual / power.sqrt().clamp_min(1e-12)
        return torch.stack(masks)[:, None] * direction * (_WIDE * size)

    def offers(self, clues: Clues) -> list[Offer]:
        """Each column by itself, at the threshold of all its channels."""
        columns = self.columns(clues)
        counts, each = columns.any(1).sum(1), outlier_chi2(columns.shape[2])
        possible = (counts > 0) & (clues.spectra.channels - counts.cumsum(0) >= _LEAST_CHANNELS)
        return [Offer(self, columns[k, None], counts[k] * each, possible[k]) for k in range(len(columns))]
