"""What the noise of one channel shares with that of others."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ChannelCovariance:
    """The covariance of the noise between channels, beyond each channel's own variance. It has no units."""

    # The correlation of a channel with the next, the next but one, ...: from Hanning smoothing, or a filter bank.
    correlation: tuple[float, ...] = ()
    # An imaging artefact that all channels share, and that so lies at RM 0: its rms over the noise of the whole band.
    artefact: float = 0.0
    artefact_index: float = 0.0  # its spectral index

    @property
    def redundancy(self) -> float:
        """How many channels count as one in a sum of squares (Satterthwaite 1946)."""
        return 1 + 2 * sum(rho**2 for rho in self.correlation)

    @property
    def step_variance(self) -> float:
        """The variance of the difference between neighbouring channels, over that for independent ones."""
        return 1 - self.correlation[0] if self.correlation else 1.0


INDEPENDENT = ChannelCovariance()
