"""Spectra of many channels, de-rotated by their peak's depth and binned, so that a fit near that depth is cheap."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .band import TYPICAL_INDEX
from .batched import PerPixel, SparseRows, in_blocks
from .noise.covariance import INDEPENDENT
from .response import Response
from .search import MatrixSearch, Peak
from .spectra import Spectra

BINS = 24  # a choice: with so many, an RM's error grows by 0.1%
REACH = 3.5  # resolutions from the peak, where a bin keeps about 90% of a component's power
_MAX_SMEARING_SLOPE = 0.3  # per resolution; it is steeper only in channels that have lost nearly all the signal
# The share of the variance of lambda^2 that may lie within bins. An RM's error grows by half of it.
_MAX_VARIANCE_LOST = 0.015


@dataclass(frozen=True, kw_only=True)
class BinnedResponse(Response):
    """Each pixel has its own bins, so tensors are (bin, pixel)."""

    origin: Tensor  # (pixel): the depth by which it was de-rotated
    smearing_slope: Tensor  # of the log of what the channels pass, by depth

    def mapped(self, change: Callable[..., Tensor], *others: Self) -> Self:
        return PerPixel.mapped(self, change, *others)

    def _from_origin(self, depth: Tensor, log_size: Tensor) -> tuple[Tensor, Tensor]:
        depth = depth - self.origin
        return depth, torch.addcmul(log_size, self.smearing_slope, depth)


class Binning:
    """Bins of equal width in wavelength: one width in lambda^2 would leave single channels in the lowest."""

    def __init__(self, response: Response, weight_sq: Tensor, bins: int = BINS) -> None:
        """`weight_sq` (channel, 1) is that of a typical pixel."""
        wavelength = (response.offset[:, 0] + response.reference).sqrt()
        place = (wavelength.max() - wavelength) / (wavelength.max() - wavelength.min())
        number = (place * bins).long().clamp_max(bins - 1)
        member = (number.unique()[:, None] == number).float()
        self._centre = member @ response.offset / member.sum(1, keepdim=True)
        within = response.offset - member.T @ self._centre
        spread = 3 * within.square() + response.half_width.square()
        columns = [within**0, within, spread, response.log_freq, response.log_depolarisation, response.half_width]
        self._moments = SparseRows(torch.cat([member * column.T for column in columns]))
        self._sums = SparseRows(member)
        self._response = response
        self._search = MatrixSearch(self._binned_response(weight_sq, weight_sq.new_zeros(1))[0], REACH)

    def _binned_response(self, power: Tensor, depth: Tensor) -> tuple[BinnedResponse, Tensor]:
        """The response of the bins to templates at `depth` with this power in each channel; and each bin's power."""
        sums = self._moments(power).unflatten(0, (6, -1))
        within, spread, log_freq, log_depolarisation, channel_half = sums[1:] / sums[0].clamp_min(1e-20)
        offset, half = self._centre + within, (spread - 3 * within.square()).clamp_min(1e-12).sqrt()
        middle = offset + self._response.reference
        turn = (2 * channel_half * depth.abs()).clamp_min(0.02)
        slope = 2 * channel_half * depth.sign() * (1 / turn.tan() - 1 / turn)
        per_index = -0.5 * half / middle
        binned = BinnedResponse(
            resolution_radm2=self._response.resolution_radm2,
            reference=self._response.reference,
            offset=offset,
            half_width=half,
            log_freq=log_freq,
            log_depolarisation=log_depolarisation,
            tilt=-TYPICAL_INDEX * per_index,  # the template has taken out a typical source's
            tilt_per_index=per_index,
            tilt_per_variance=-4 * half * middle,
            bend=None,
            covariance=INDEPENDENT,
            instrumental_depth=self._response.instrumental_depth,
            origin=depth.clone(),
            smearing_slope=slope.clamp(-_MAX_SMEARING_SLOPE, _MAX_SMEARING_SLOPE),
        )
        return binned, sums[0]

    def __call__(self, spectra: Spectra, depth: Tensor) -> Spectra:
        """Each bin is the projection onto a thin template at `depth` (pixel), so its noise is again 1."""
        binned, columns = in_blocks(self._binned, spectra.weight, spectra, depth)
        # Instrument terms are integrated out afresh: what they share with the sky within a bin is lost with it.
        return binned if columns is None else binned.with_columns(columns)

    def _binned(self, spectra: Spectra, depth: Tensor) -> tuple[Spectra, Tensor | None]:
        """The binned spectra before any instrument terms are integrated out, and the binned columns of those."""
        spectra, columns = (spectra, None) if spectra.common is None else spectra.before_columns()
        real, imag = self._response.template(depth, spectra.weight)
        response, power = self._binned_response((real * real).addcmul_(imag, imag), depth)
        scale = power.rsqrt().nan_to_num_(0.0, 0.0)

        def project(values: Tensor) -> Tensor:
            along, across = (real * values[0]).addcmul_(imag, values[1]), real * values[1]
            return torch.stack([self._sums(along), self._sums(across.addcmul_(imag, values[0], value=-1))]) * scale

        weight = power * scale * (-TYPICAL_INDEX * response.log_freq).exp()
        binned = replace(spectra, response=response, data=project(spectra.data), weight=weight, inflation=None)
        return binned, None if columns is None else torch.stack([project(one) for one in columns])

    def peak(self, binned: Spectra, data: Tensor) -> Peak:
        """The highest peak of binned `data` within reach. A typical pixel's bins serve for all."""
        assert isinstance(binned.response, BinnedResponse)
        peak = self._search.peak(data, binned.weight, binned.common)
        return Peak(peak.depth + binned.response.origin, peak.snr)


def too_coarse(binned: Spectra) -> Tensor:
    """(pixel): whether the signal lies in so few bins that they lose what its channels say of the depth."""
    share = binned.weight.square() / binned.weight.square().sum(0)
    within = (share * binned.response.half_width.square()).sum(0) / 3
    return ~(within < _MAX_VARIANCE_LOST * binned.lambda_sq_spread.square())
