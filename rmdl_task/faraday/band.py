"""The channels of an observation, and what follows from them alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from .noise.covariance import INDEPENDENT, ChannelCovariance

SPEED_OF_LIGHT_M_S = 299_792_458.0
FWHM_PER_SIGMA = 2.354820045
FALSE_ALARM_RATE = 1e-4  # a choice: the share of empty spectra that are detected
SPREADS_PER_RESOLUTION = 1.1  # the RMSF's FWHM of 3.8 over the range of lambda^2, which is sqrt(12) of its spread
TYPICAL_INDEX = -0.7  # of optically thin synchrotron emission
MIN_CHANNELS = 4  # twice the 4 unknowns of a thin source, in Q and U
MAX_CHANNELS = 16_384


@dataclass(frozen=True, eq=False)
class Band:
    """Channels in ascending frequency, with the inverse variance typical of each, scaled to sum to 1."""

    freq_hz: np.ndarray
    width_hz: np.ndarray
    inverse_variance: np.ndarray
    covariance: ChannelCovariance = INDEPENDENT
    # Where several bands are joined: which of them each channel is from, counted from the lowest. They may overlap.
    receiver: np.ndarray | None = None

    @classmethod
    def of(cls, freq_hz: ArrayLike, width_hz: ArrayLike | None = None, noise: ArrayLike = 1.0) -> "Band":
        """Makes a band from its channels.

        Args:
            freq_hz: (channel): their centres, in ascending order.
            width_hz: Their widths, one for all or (channel). They are inferred from the centres if not given.
            noise: Their rms in any unit, one for all or (channel).
        """
        freq = np.asarray(freq_hz, float)
        width = infer_widths_hz(freq) if width_hz is None else np.broadcast_to(np.asarray(width_hz, float), freq.shape)
        weight = np.broadcast_to(np.asarray(noise, float), freq.shape) ** -2.0
        return cls(freq, np.array(width), weight / weight.sum())

    @classmethod
    def joined(cls, bands: Sequence["Band"]) -> "Band":
        """Joins bands that were calibrated separately into one, in which all channels have equal weights."""
        bands = sorted(bands, key=lambda band: band.freq_hz.mean())
        freq, width = np.concatenate([(band.freq_hz, band.width_hz) for band in bands], 1)
        receiver = np.repeat(np.arange(len(bands), dtype=np.int8), list(map(len, bands)))
        order = np.argsort(freq, kind="stable")
        return replace(cls.of(freq[order], width[order]), receiver=receiver[order])

    def __len__(self) -> int:
        return len(self.freq_hz)

    @cached_property
    def lambda_sq_m2(self) -> np.ndarray:
        return (SPEED_OF_LIGHT_M_S / self.freq_hz) ** 2

    @cached_property
    def lambda_sq_edges_m2(self) -> tuple[np.ndarray, np.ndarray]:
        """The lambda^2 at the short and at the long edge of each channel."""
        short, long = ((SPEED_OF_LIGHT_M_S / (self.freq_hz + side * self.width_hz / 2)) ** 2 for side in (1, -1))
        return short, long

    def neighbours(self, lag: int) -> np.ndarray:
        """For each channel but the last `lag`, whether no gap parts it from the one `lag` places up."""
        gaps = np.r_[0, np.cumsum(np.diff(self.freq_hz) > 0.75 * (self.width_hz[1:] + self.width_hz[:-1]))]
        together = gaps[lag:] == gaps[:-lag]
        return together if self.receiver is None else together & (self.receiver[lag:] == self.receiver[:-lag])

    def calibrated_apart(self, edges_hz: Sequence[float]) -> list[np.ndarray]:
        """The channels of each part that has its own calibration: of each receiver, cut at these frequencies."""
        part = np.searchsorted(edges_hz, self.freq_hz, "right")
        part = part if self.receiver is None else part + (len(edges_hz) + 1) * self.receiver.astype(int)
        return [np.flatnonzero(part == number) for number in np.unique(part)]

    @cached_property
    def lambda0_sq_m2(self) -> float:
        """The weighted mean of lambda^2, at which fluxes are quoted."""
        return float(self.inverse_variance @ self.lambda_sq_m2)

    @property
    def reference_hz(self) -> float:
        return SPEED_OF_LIGHT_M_S / self.lambda0_sq_m2**0.5

    @cached_property
    def lambda_sq_spread_m2(self) -> float:
        """The weighted standard deviation of lambda^2."""
        return float(self.inverse_variance @ (self.lambda_sq_m2 - self.lambda0_sq_m2) ** 2) ** 0.5

    @property
    def resolution_radm2(self) -> float:
        """The unit of depth in all fits. It is near the RMSF's FWHM for a filled band, and follows gaps and weights."""
        return SPREADS_PER_RESOLUTION / self.lambda_sq_spread_m2

    @property
    def half_sensitivity_radm2(self) -> float:
        """The depth at which a typical channel loses half the signal, or neighbouring channels start to alias."""
        short, long = self.lambda_sq_edges_m2
        return 3**0.5 / max(float(np.median(long - short)), float(np.median(-np.diff(self.lambda_sq_m2))))

    @property
    def default_phi_max_radm2(self) -> float:
        return float(np.clip(self.half_sensitivity_radm2, 5 * self.resolution_radm2, 500 * self.resolution_radm2))

    def false_alarm_snr(self, phi_max_radm2: float, rate: float = FALSE_ALARM_RATE) -> float:
        """Computes the S/N that noise exceeds somewhere in a range of depths, from Rice's level crossings.

        Args:
            phi_max_radm2: The range runs from minus to plus this.
            rate: The share of empty spectra in which noise may exceed the result.
        """
        crossings = 2 * phi_max_radm2 * self.lambda_sq_spread_m2 * (2 / np.pi) ** 0.5
        snr = 5.0
        for _ in range(8):
            snr = (2 * np.log((1 + crossings * snr) / rate)) ** 0.5
        return float(snr)

    def quadrature(self, phi_max_radm2: float) -> tuple[np.ndarray, np.ndarray]:
        """Frequencies in Hz (node, channel) and weights (node) that average a signal over a channel, to about 1e-5."""
        short, long = self.lambda_sq_edges_m2
        half_turn_rad = phi_max_radm2 * float((long - short).max())
        count = 2 + int(0.6 * half_turn_rad + 2 * half_turn_rad ** (1 / 3) + 10 * (self.width_hz / self.freq_hz).max())
        nodes, weights = np.polynomial.legendre.leggauss(count)
        return self.freq_hz + nodes[:, None] * self.width_hz / 2, weights / 2


def infer_widths_hz(freq_hz: np.ndarray) -> np.ndarray:
    """Infers the widths (channel) from the centres (channel) alone, taking long steps to be gaps in the band."""
    order = np.argsort(freq_hz)
    steps = np.diff(freq_hz[order])
    multiples = steps / steps.min()
    if np.abs(multiples / multiples.round() - 1).max() < 0.02:
        return np.full(len(freq_hz), np.median(steps / multiples.round()))
    nearest = np.minimum(np.r_[steps[0], steps], np.r_[steps, steps[-1]])
    around = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(nearest, 4, "reflect"), 9), axis=1)
    widths = np.empty(len(freq_hz))
    widths[order] = np.where(nearest > 1.5 * around, around, nearest)
    return widths


def depth_axis_radm2(phi_max_radm2: float, phi_step_radm2: float) -> np.ndarray:
    """Makes an axis of Faraday depths (depth) that is symmetric about zero, as RM-Tools needs.

    Args:
        phi_max_radm2: The last depth is the multiple of the step that is nearest to this.
        phi_step_radm2: The spacing.
    """
    half = round(phi_max_radm2 / phi_step_radm2)
    return phi_step_radm2 * np.arange(-half, half + 1.0)
