"""What every term of the instrument provides.

Such a term is linear: it is a few columns, which are spectra, times unknown complex amplitudes. The columns are
whitened as the data are, and scaled by the prior, so that the real and the imaginary part of each amplitude have a
Gaussian prior of rms 1. The amplitudes of an accepted term are integrated out: see `Spectra.with_columns`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from ..batched import PerPixel, power
from ..flags import Flag
from ..noise.outliers import chi2_threshold
from ..search import Peak
from ..spectra import Spectra

APART = 0.5  # resolutions: a fit cannot tell a term from a sky component that is nearer to it than this
_WALL_CHI2 = 50.0  # 10% over a limit then costs as much as a sky component
_LEEWAY = 2.0  # of a peak over a term's limit: noise and the sidelobes of others add to it
_SUSPICIOUS_SNR = 3.3  # no term reaches its threshold with a lower peak


@dataclass(frozen=True)
class Clues(PerPixel):
    """What the latest fit of the sky says, from which terms make their columns. Spectra are (2, channel, pixel)."""

    spectra: Spectra  # with no term allowed for, and with the noise that the channels' scatter shows
    sky: Tensor  # the sum of the fitted components
    residual: Tensor  # what they and the terms accepted so far leave; rejected channels keep their spikes
    thin_residual: Tensor  # what the best thin component leaves
    rejected: Tensor  # (channel, pixel): taken for spikes so far


@dataclass(frozen=True)
class Offer(PerPixel):
    """Columns of one term, which are accepted or refused together."""

    term: "InstrumentTerm"
    columns: Tensor  # (column, 2, channel, pixel)
    delta_chi2_threshold: Tensor  # (pixel): what they must gain
    possible: Tensor  # (pixel)


class InstrumentTerm(ABC):
    name: str
    flag = Flag(0)  # set where it is accepted
    # The share of clean spectra in which noise may pass for it. None for a term that is known to be there.
    false_alarm_rate: float | None = None
    imitated_by_sky = False  # whether a real source can look just like it
    follows_sky = False  # whether its columns are made from the sky's model
    rejects_channels = False  # whether it is integrated out by flagging the channels in which its columns are not 0

    @property
    def is_known(self) -> bool:
        """Whether something other than its own gain shows it, so that it is always allowed for."""
        return self.false_alarm_rate is None

    @abstractmethod
    def columns(self, clues: Clues) -> Tensor | None:
        """(column, 2, channel, pixel), with 0 where it cannot be there; or None if it can be nowhere."""

    def suspected(self, spectra: Spectra, residual: Tensor) -> Tensor | bool:
        """(pixel): whether it is worth a try, from what a thin source leaves, over the noise of the channels.

        This and `could_make` are asked of every detection, and spare the others the competition.
        """
        return False

    def could_make(self, spectra: Spectra, peak: Peak, source: Peak) -> Tensor | bool:
        """Whether it could be the cause of a `peak` in Faraday depth beside that of the `source`. Both broadcast."""
        return False

    def prior_chi2(self, amplitude: Tensor, variance: Tensor) -> Tensor | float:
        """(trial): what its true prior adds to chi^2 beyond the Gaussian one, when terms compete.

        `amplitude` (trial, column) is complex, and `variance` is that of its real or imaginary part.
        """
        return 0.0

    def confusable(self, depth: Tensor) -> Tensor:
        """Whether a sky component at each `depth` from the instrumental one rules it out, by being too like it."""
        return torch.zeros_like(depth, dtype=torch.bool)

    def offers(self, clues: Clues) -> list[Offer]:
        """Its columns with their threshold. A term that cannot reach 1 sigma, or its threshold, is not possible."""
        if (columns := self.columns(clues)) is None:
            return []
        variance = clues.spectra.response.variance_along(columns)
        snr_sq = power(columns) / variance
        if self.false_alarm_rate is None:
            return [Offer(self, columns, torch.zeros_like(snr_sq[0]), 2 * snr_sq.sum(0) > 1)]
        # A column that its prior holds under the noise gives noise no freedom to imitate the term.
        unknowns = 2 * (snr_sq / (1 + snr_sq)).sum(0).clamp_min(1)
        threshold = chi2_threshold(unknowns, self.false_alarm_rate)
        return [Offer(self, columns, threshold * variance[0], 2 * snr_sq[0] > threshold)]


def beyond_limit_chi2(amplitude: Tensor) -> Tensor:
    """(trial): a steep wall where the squared amplitudes (trial, column) sum to 2, which is their mean for one."""
    return _WALL_CHI2 * (amplitude.abs().square().sum(1) - 2).clamp_min(0)


def peak_near(peak: Peak, depth: Tensor | float, limit_snr: Tensor) -> Tensor:
    """Whether a peak could be that of a term at `depth` which has that S/N at its limit."""
    return ((peak.depth - depth).abs() < 2 * APART) & (peak.snr > _SUSPICIOUS_SNR) & (peak.snr < _LEEWAY * limit_snr)


def across_band(values: Tensor) -> Tensor:
    """(channel, 1): each channel's place in these monotonic `values`, from -1 at the first to 1 at the last."""
    return (2 * values - values[0] - values[-1]) / (values[-1] - values[0])


def polynomials(spectra: Spectra, rms: tuple[float, ...]) -> Tensor:
    """(degree, 1, channel, 1): Legendre polynomials in frequency, each with this rms across the band."""
    place = across_band(spectra.response.log_freq.exp())
    each = [size * (2 * n + 1) ** 0.5 * torch.special.legendre_polynomial_p(place, n) for n, size in enumerate(rms)]
    return torch.stack(each)[:, None]
