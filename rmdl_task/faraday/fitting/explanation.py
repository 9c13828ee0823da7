"""The one result for each detected spectrum: its sky components and its instrument terms, which every stage reads."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..batched import PerPixel, take
from ..search import Peak
from ..stokes_i import TotalIntensity
from ..terms import INSTRUMENT_TERMS
from ..terms.cross_hand import could_be_mirror
from ..terms.instrumental import InstrumentTerm
from ..terms.leakage import at_zero
from .competition import TermChoice
from .instrument import NEAR, Instrument
from .measure import Components
from .sky_fit import SkyFit
from .thin_fit import ThinFit

# A chosen prior, as twice the log odds: 10 to 1 that a faint peak is the instrument's, if it lies where the instrument
# can put one.
_COINCIDENCE_CHI2 = 2 * math.log(10)


@dataclass(frozen=True)
class Hypothesis(PerPixel):
    """A sky model and a set of instrument terms for each of a group of spectra."""

    pixel: Tensor  # the place of each among the spectra that were given
    choice: TermChoice | None  # None if there is no term but the band's artefact
    thin: ThinFit  # its spectra have the instrument terms integrated out
    sky: SkyFit

    def __len__(self) -> int:
        return len(self.pixel)

    def has(self, name: str) -> Tensor:
        """(pixel): whether the instrument term of that name is accepted."""
        if self.choice is None:
            return torch.zeros_like(self.thin.ambiguous)
        return self.choice.accepted[list(INSTRUMENT_TERMS).index(name)]

    def instrument_signal(self, instrument: Instrument) -> tuple[dict[str, Tensor], Tensor]:
        """Fits the amplitudes of the accepted terms beside the sky. There must be a `choice`.

        Returns:
            By name, the complex amplitude (pixel) of each term's first column, in units of its prior; and the sum of
            all terms, (2, channel, pixel), over the stated noise of each channel.
        """
        assert self.choice is not None
        amplitude, signal = self.choice.fitted(self.sky.signals(instrument, self.choice.plain).sum(0))
        return {name: torch.complex(*amplitude[self.choice.names.index(name)]) for name in self.choice.names}, signal

    @property
    def _resolved(self) -> Tensor:
        """(component, pixel): those as wide as a slab with resolved faces, which two instrument terms could imitate."""
        return 12 * self.sky.variance > NEAR**2

    def could_be_made_by(self, terms: list[InstrumentTerm]) -> Tensor:
        """(component, pixel): the components of a blend that lie where one of these terms could put a peak."""
        sky, spectra, source = self.sky, self.thin.spectra, Peak(self.thin.depth, self.thin.snr)
        peaks = Peak(sky.parameters[: len(sky.amplitude)], sky.amplitude.square().sum(1).sqrt() / spectra.noise)
        coincident = torch.zeros_like(peaks.depth, dtype=torch.bool)
        for term in terms:
            coincident |= term.could_make(spectra, peaks, source)
        return (coincident | self._resolved) & (sky.count > 1)

    def component_thresholds(self, instrument: Instrument) -> Tensor:
        """(component, pixel): what each must gain in chi^2 against the instrument terms; 0 if it is absent."""
        sky, depth = self.sky, self.sky.parameters[: len(self.sky.amplitude)]
        present = torch.arange(len(depth), device=depth.device)[:, None] < sky.count
        close = depth.where(present, -torch.inf).amax(0) - depth.where(present, torch.inf).amin(0) < NEAR
        further_threshold = torch.where(close, instrument.near_threshold, instrument.far_threshold)
        threshold = (instrument.far_threshold + (sky.count - 1) * further_threshold + sky.form_chi2) / sky.count
        threshold = threshold + _COINCIDENCE_CHI2 * self.could_be_made_by(list(INSTRUMENT_TERMS.values()))
        threshold = threshold + instrument.near_threshold * self._resolved * (sky.count > 1)
        return threshold * instrument.response.depth_variance(depth) * present

    def score(self, instrument: Instrument) -> Tensor:
        """(3, pixel), for `gain`: chi^2 plus priors for the stated noise, the summed thresholds, and the excess."""
        thresholds = self.component_thresholds(instrument).sum(0)
        thresholds = thresholds if self.choice is None else thresholds + self.choice.delta_chi2_threshold
        return torch.stack([self.sky.cost * self.thin.spectra.noise_factor.square(), thresholds, self.sky.excess])


def scores(parts: Iterable[Hypothesis], instrument: Instrument) -> Tensor:
    """`Hypothesis.score` of several groups, with the spectra back in their first order."""
    pixel, score = zip(*((part.pixel, part.score(instrument)) for part in parts), strict=True)
    return take(torch.cat(score, 1), torch.cat(pixel).argsort())


def gain(score: Tensor, other: Tensor) -> Tensor:
    """(pixel): by how much in chi^2, after the thresholds, a hypothesis with this `score` beats the `other`.

    The difference in chi^2 is divided by the first one's reduced chi^2 where that shows a misfit, as in an F test.
    """
    return (other[0] - score[0]) / score[2] + other[1] - score[1]


@dataclass(frozen=True)
class Explanation(Hypothesis):
    """The best sky model and instrument terms for each of a group of spectra, with the sky as physical values.

    Spectra that have instrument terms are kept in other groups than the clean ones, which then need no columns.
    """

    components: Components  # the sky as physical values
    total: TotalIntensity | None = None

    @property
    def could_be_leakage(self) -> Tensor:
        """(component, pixel): the sky's components that lie at RM 0, and are less polarised than the limit."""
        response, ceiling, components = self.thin.spectra.response, self.thin.spectra.leakage_ceiling, self.components
        if ceiling is None:
            return torch.zeros_like(components.rm, dtype=torch.bool)
        depth, depth_err = components.rm / response.resolution_radm2, components.rm_err / response.resolution_radm2
        return at_zero(depth - response.instrumental_depth, depth_err) & (components.pol_int < ceiling)

    @property
    def could_be_mirror(self) -> Tensor:
        """(component, pixel): the sky's components that are faint, and lie at minus the RM of the brightest."""
        response, components = self.thin.spectra.response, self.components
        depth, depth_err = components.rm / response.resolution_radm2, components.rm_err / response.resolution_radm2
        opposite = could_be_mirror(depth - response.instrumental_depth, depth_err, components.pol_int)
        return opposite & bool(response.mirror_limit)


def all_components(parts: Iterable[Explanation]) -> Components:
    """The components of several groups, with the spectra back in their first order."""
    pixel, *columns = zip(*((part.pixel, *vars(part.components).values()) for part in parts), strict=True)
    order = torch.cat(pixel).argsort()
    return Components(*(take(torch.cat(column, -1), order) for column in columns))
