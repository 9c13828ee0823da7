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
_OVER_LIMIT_CHI2 = 50.0  # a choice: a term 10% over its limit is then penalised as much as a further sky component
_PEAK_OVER_LIMIT = 2.0  # a choice: noise and sidelobes may raise a term's peak to this many times its limit
_SUSPICIOUS_SNR = 3.3  # no term reaches its threshold with a lower peak


@dataclass(frozen=True)
class CurrentFit(PerPixel):
    """The latest fit of the sky, from which terms make their columns. Spectra are whitened, (2, channel, pixel)."""

    spectra: Spectra  # with no term allowed for, and with the noise that the channels' scatter shows
    sky: Tensor  # the sum of the fitted components
    residual: Tensor  # what they and the terms accepted so far leave; rejected channels keep their spikes
    thin_residual: Tensor  # what the best thin component leaves
    rejected: Tensor  # (channel, pixel): taken for spikes so far


@dataclass(frozen=True)
class CandidateTerm(PerPixel):
    """Columns of one term, which are accepted or refused together."""

    term: "InstrumentTerm"
    columns: Tensor  # (column, 2, channel, pixel)
    delta_chi2_threshold: Tensor  # (pixel): by how much they must lower chi^2
    possible: Tensor  # (pixel): whether the prior lets the term be large enough to matter


class InstrumentTerm(ABC):
    """A linear effect of the instrument. CONTRIBUTING.md has a worked example of a subclass."""

    name: str
    flag = Flag(0)  # set where it is accepted
    # The share of clean spectra in which noise may pass for it. None for a term that is known to be there.
    false_alarm_rate: float | None = None
    imitated_by_sky = False  # whether a real source can look just like it
    follows_sky = False  # whether its columns are made from the sky's model
    rejects_channels = False  # whether it is integrated out by flagging the channels in which its columns are not 0

    @property
    def is_known(self) -> bool:
        """Whether other evidence shows that the term is there, so that it need pass no threshold."""
        return self.false_alarm_rate is None

    @abstractmethod
    def columns(self, current: CurrentFit) -> Tensor | None:
        """The term's whitened spectra, each scaled to the rms of its prior.

        Returns:
            (column, 2, channel, pixel), with 0 in the pixels that cannot have the term; or None if none can.
        """

    def suspected(self, spectra: Spectra, residual: Tensor) -> Tensor | bool:
        """Screens the detections for the term. Those that fit well and raise no suspicion skip model selection.

        Args:
            spectra: The whitened data.
            residual: (2, channel, pixel): what a thin source leaves of them, over the noise of each channel.

        Returns:
            Whether the term is worth a try: a mask (pixel), or one answer for all.
        """
        return False

    def could_make(self, spectra: Spectra, peak: Peak, source: Peak) -> Tensor | bool:
        """Whether the term could cause a `peak` in Faraday depth, beside that of the `source`. Both broadcast."""
        return False

    def prior_chi2(self, amplitude: Tensor, variance: Tensor) -> Tensor | float:
        """Computes what the term's true prior adds to chi^2 in model selection, beyond the Gaussian prior.

        Args:
            amplitude: (trial, column): complex, in units of the prior's rms.
            variance: (trial, column): that of its real or its imaginary part.
        """
        return 0.0

    def confusable(self, depth: Tensor) -> Tensor:
        """Whether a sky component at `depth`, in resolutions from the instrumental one, is too like it to tell."""
        return torch.zeros_like(depth, dtype=torch.bool)

    def candidates(self, current: CurrentFit) -> list[CandidateTerm]:
        """The columns with their threshold. They are not possible where the prior keeps them insignificant."""
        if (columns := self.columns(current)) is None:
            return []
        variance = current.spectra.response.variance_along(columns)
        snr_sq = power(columns) / variance
        if self.false_alarm_rate is None:
            return [CandidateTerm(self, columns, torch.zeros_like(snr_sq[0]), 2 * snr_sq.sum(0) > 1)]
        # A column that its prior holds under the noise gives noise no freedom to imitate the term.
        unknowns = 2 * (snr_sq / (1 + snr_sq)).sum(0).clamp_min(1)
        threshold = chi2_threshold(unknowns, self.false_alarm_rate)
        return [CandidateTerm(self, columns, threshold * variance[0], 2 * snr_sq[0] > threshold)]


def beyond_limit_chi2(amplitude: Tensor) -> Tensor:
    """(trial): a steep penalty once the squared amplitudes (trial, column) sum to over 2, the mean for one column."""
    return _OVER_LIMIT_CHI2 * (amplitude.abs().square().sum(1) - 2).clamp_min(0)


def peak_near(peak: Peak, depth: Tensor | float, limit_snr: Tensor) -> Tensor:
    """Whether a peak could be that of a term at `depth` (in resolutions), whose S/N is at most about `limit_snr`."""
    return (
        ((peak.depth - depth).abs() < 2 * APART)
        & (peak.snr > _SUSPICIOUS_SNR)
        & (peak.snr < _PEAK_OVER_LIMIT * limit_snr)
    )


def across_band(values: Tensor) -> Tensor:
    """(channel, 1): each channel's place in these monotonic `values`, from -1 at the first to 1 at the last."""
    return (2 * values - values[0] - values[-1]) / (values[-1] - values[0])


def polynomials(spectra: Spectra, rms: tuple[float, ...]) -> Tensor:
    """(degree, 1, channel, 1): Legendre polynomials in frequency, each with this rms across the band."""
    place = across_band(spectra.response.log_freq.exp())
    by_degree = [
        size * (2 * n + 1) ** 0.5 * torch.special.legendre_polynomial_p(place, n) for n, size in enumerate(rms)
    ]
    return torch.stack(by_degree)[:, None]
