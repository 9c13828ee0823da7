"""A phase between the hands of linear feeds. It turns some of U into V, which leaves P plus a share of its conjugate.

That is a mirror image of the sky at minus its RM, tan^2(phase / 2) times as bright. A delay changes it across the band.
"""

import math

import torch
from torch import Tensor

from ..batched import times
from ..flags import Flag
from ..search import Peak
from ..spectra import Spectra
from .instrumental import APART, CurrentFit, InstrumentTerm, beyond_limit_chi2, peak_near, polynomials

MIRROR_LIMIT = 0.2  # a choice for an unknown field, as a share of the source: that of a phase of 48 degrees
# The prior on the mean and the slope, as shares of the limit. The slope is that of a phase from 10 to 50 degrees.
_RMS_BY_DEGREE = (1.0, 0.3)
# The mirror's share is real for feeds that keep their angle on the sky, and for tracks that are symmetric about
# transit. Other observations turn it by four times their parallactic angle. Only its depth tells such an image from the
# sky, so a chosen prior gives it odds of 1 to 100. It is then accepted within about 1.4 sigma of the mirror's depth.
_ROTATED_CHI2 = 2 * math.log(100)
_OPPOSITE_SIGMA = 4.0  # a mirror image is taken for sky from about 3 sigma off its place


class CrossHand(InstrumentTerm):
    name = "cross_hand"
    flag = Flag.LEAKAGE
    false_alarm_rate = 0.005  # as for a close component, whose place is known too
    imitated_by_sky = follows_sky = True

    def columns(self, current: CurrentFit) -> Tensor | None:
        response = current.spectra.response
        if not response.mirror_limit:
            return None
        # The mirror stands at the instrumental depth.
        phase = 4 * response.instrumental_depth * (response.offset + response.reference)
        mirror = times(torch.stack([current.sky[0], -current.sky[1]]), phase.cos(), phase.sin())
        return polynomials(current.spectra, _RMS_BY_DEGREE) * mirror * (response.mirror_limit / 2**0.5)

    def share(self, spectra: Spectra, amplitude: Tensor) -> Tensor:
        """The mean factor on the conjugate of the sky, from the complex `amplitude` of the first column."""
        return amplitude * (spectra.response.mirror_limit / 2**0.5)

    def could_make(self, spectra: Spectra, peak: Peak, source: Peak) -> Tensor | bool:
        response = spectra.response
        return peak_near(peak, 2 * response.instrumental_depth - source.depth, response.mirror_limit * source.snr)

    def prior_chi2(self, amplitude: Tensor, variance: Tensor) -> Tensor:
        # The image may brighten across the band, but does not turn: what turns lies at another RM, and is sky.
        turn = (amplitude[:, 1] * amplitude[:, 0].sgn().conj()).imag
        rotated = (amplitude[:, 0].imag.square() / variance[:, 0]).clamp_max(_ROTATED_CHI2)
        return beyond_limit_chi2(amplitude) + turn.square() / variance[:, 1] + rotated

    def confusable(self, depth: Tensor) -> Tensor:
        return 2 * depth.abs() < APART


def could_be_mirror(depth: Tensor, depth_err: Tensor, flux: Tensor) -> Tensor:
    """(component, pixel): whether each could be the mirror image of the first, which is the brightest.

    Depths and their errors are in resolutions from the instrumental depth. The limit is that of an unknown field,
    since a small part of a field may have a phase that the rest lacks.
    """
    opposite = (depth + depth[0]).abs() < (_OPPOSITE_SIGMA * depth_err).clamp_max(APART / 2)
    return opposite & (2 * depth[0].abs() > APART) & (flux < MIRROR_LIMIT * flux[0])
