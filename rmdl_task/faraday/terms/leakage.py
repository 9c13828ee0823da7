"""Leakage of Stokes I into Q and U: Stokes I times a quadratic in frequency, with a share under `leakage_limit`.

It lies at the instrumental depth of `Response`, which is RM 0 unless the ionosphere has been removed.
"""

from torch import Tensor

from ..flags import Flag
from ..search import Peak
from ..spectra import Spectra
from .instrumental import APART, CurrentFit, InstrumentTerm, beyond_limit_chi2, peak_near, polynomials

LEAKAGE_LIMIT = 0.01  # what is left off axis after the usual calibration, in ASKAP's and MeerKAT's surveys
# The prior on the mean, the slope and the curvature, as shares of the limit. Leakage off axis grows about as the
# square of frequency, which over an octave has a slope of 0.4 of its mean; feeds add some curvature.
_RMS_BY_DEGREE = (1.0, 0.5, 0.25)
# Leakage changes across the band, and a delay between the feeds turns it, so it may seem this far from RM 0.
_AT_ZERO = 0.3  # resolutions
_SOURCE_SNR = 4.5  # no further sky component is accepted below this S/N
_AT_ZERO_SIGMA = 3.0  # holds 99.7% of true leakage


class Leakage(InstrumentTerm):
    name = "leakage"
    flag = Flag.LEAKAGE
    false_alarm_rate = 0.005  # as for a close component, whose place is known too
    imitated_by_sky = True  # real sources lie at RM 0 too

    def columns(self, current: CurrentFit) -> Tensor | None:
        spectra = current.spectra
        if spectra.leakage_ceiling is None:
            return None
        at_limit = spectra.weight * spectra.power_law(spectra.index_prior[0]) * spectra.leakage_ceiling / spectra.noise
        return polynomials(spectra, _RMS_BY_DEGREE) * spectra.response.instrumental(at_limit / 2**0.5)

    def share(self, spectra: Spectra, amplitude: Tensor) -> Tensor:
        """The mean share of Stokes I in Q + iU, from the complex `amplitude` of the first column."""
        return amplitude * (spectra.response.leakage_limit / 2**0.5)

    def could_make(self, spectra: Spectra, peak: Peak, source: Peak) -> Tensor | bool:
        if spectra.leakage_ceiling is None:
            return False
        zero, limit = spectra.response.instrumental_depth, spectra.leakage_ceiling / spectra.noise
        # Leakage may be the brighter of the two.
        return peak_near(peak, zero, limit) | (peak_near(source, zero, limit) & (peak.snr > _SOURCE_SNR))

    def prior_chi2(self, amplitude: Tensor, variance: Tensor) -> Tensor:
        return beyond_limit_chi2(amplitude)

    def confusable(self, depth: Tensor) -> Tensor:
        return depth.abs() < APART


def at_zero(depth: Tensor, depth_err: Tensor) -> Tensor:
    """Tests whether components lie near enough to the instrumental depth to be leakage.

    Args:
        depth: Their distance from it, in resolutions, in any shape.
        depth_err: Its 1-sigma error, in the same unit and shape.
    """
    return depth.abs() < (_AT_ZERO_SIGMA * depth_err).clamp(_AT_ZERO, APART)
