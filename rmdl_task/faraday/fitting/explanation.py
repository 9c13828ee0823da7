"""The one result for each detected spectrum: its sky components and its instrument terms, which every stage reads."""

import math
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
from .competition import Choice
from .instrument import NEAR, Instrument
from .measure import Components
from .sky_fit import SkyFit
from .thin_fit import ThinFit

# A prior: odds of 10 to 1 that a faint peak where the instrument can put one is the instrument's.
_COINCIDENCE_CHI2 = 2 * math.log(10)


@dataclass(frozen=True)
class Hypothesis(PerPixel):
    """A sky and some instrument terms for each of some spectra."""

    pixel: Tensor  # the place of each among the spectra that were given
    choice: Choice | None  # None if there is no term but the band's artefact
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
        """The accepted terms as fitted, if there is a `choice`.

        Returns:
            By name, the complex amplitude (pixel) of each term's first column; and the sum of all terms,
            (2, channel, pixel), over the stated noise of each channel.
        """
        assert self.choice is not None
        amplitude, signal = self.choice.fitted(self.sky.signals(instrument, self.choice.plain).sum(0))
        return {name: torch.complex(*amplitude[self.choice.names.index(name)]) for name in self.choice.names}, signal

    @property
    def _resolved(self) -> Tensor:
        """(component, pixel): those as wide as a slab whose faces are resolved. Two terms can imitate the faces."""
        return 12 * self.sky.variance > NEAR**2

    def could_be_made_by(self, terms: list[InstrumentTerm]) -> Tensor:
        """(component, pixel): the components of a blend that lie where one of these terms could put a peak."""
        sky, spectra, source = self.sky, self.thin.spectra, Peak(self.thin.depth, self.thin.snr)
        peaks = Peak(sky.parameters[: len(sky.amplitude)], sky.amplitude.square().sum(1).sqrt() / spectra.noise)
        found = torch.zeros_like(peaks.depth, dtype=torch.bool)
        for term in terms:
            found |= term.could_make(spectra, peaks, source)
        return (found | self._resolved) & (sky.count > 1)

    def component_thresholds(self, instrument: Instrument) -> Tensor:
        """(component, pixel): what each must gain in chi^2 against the instrument terms; 0 if it is absent."""
        sky, depth = self.sky, self.sky.parameters[: len(self.sky.amplitude)]
        present = torch.arange(len(depth), device=depth.device)[:, None] < sky.count
        close = depth.where(present, -torch.inf).amax(0) - depth.where(present, torch.inf).amin(0) < NEAR
        further = torch.where(close, instrument.near_threshold, instrument.far_threshold)
        each = (instrument.far_threshold + (sky.count - 1) * further + sky.form_chi2) / sky.count
        each = each + _COINCIDENCE_CHI2 * self.could_be_made_by(list(INSTRUMENT_TERMS.values()))
        each = each + instrument.near_threshold * self._resolved * (sky.count > 1)
        return each * instrument.response.depth_variance(depth) * present

    def score(self, instrument: Instrument) -> Tensor:
        """(3, pixel), for `gain`: chi^2 plus priors for the stated noise; all its thresholds; and `SkyFit.excess`."""
        thresholds = self.component_thresholds(instrument).sum(0)
        thresholds = thresholds if self.choice is None else thresholds + self.choice.delta_chi2_threshold
        return torch.stack([self.sky.cost * self.thin.spectra.noise_factor.square(), thresholds, self.sky.excess])


def scores(parts: list[Hypothesis], instrument: Instrument) -> Tensor:
    """`Hypothesis.score` of parts that cover some spectra, in the order of those."""
    order = torch.cat([part.pixel for part in parts]).argsort()
    return take(torch.cat([part.score(instrument) for part in parts], 1), order)


def gain(score: Tensor, other: Tensor) -> Tensor:
    """(pixel): by how much a hypothesis with this `score` beats the `other`, in chi^2 beyond their thresholds.

    Its own misfit sets the scale, as in an F test.
    """
    return (other[0] - score[0]) / score[2] + other[1] - score[1]


@dataclass(frozen=True)
class Explanation(Hypothesis):
    """The best hypothesis. Spectra with instrument terms come apart from the others, which so do not pay for them."""

    components: Components  # the sky as physical values
    total: TotalIntensity | None = None

    @property
    def could_be_leakage(self) -> Tensor:
        """(component, pixel): the sky's components that lie at RM 0, and are less polarised than the limit."""
        response, ceiling, found = self.thin.spectra.response, self.thin.spectra.leakage_ceiling, self.components
        if ceiling is None:
            return torch.zeros_like(found.rm, dtype=torch.bool)
        depth, depth_err = found.rm / response.resolution_radm2, found.rm_err / response.resolution_radm2
        return at_zero(depth - response.instrumental_depth, depth_err) & (found.pol_int < ceiling)

    @property
    def could_be_mirror(self) -> Tensor:
        """(component, pixel): the sky's components that are faint, and lie at minus the RM of the brightest."""
        response, found = self.thin.spectra.response, self.components
        depth, depth_err = found.rm / response.resolution_radm2, found.rm_err / response.resolution_radm2
        return could_be_mirror(depth - response.instrumental_depth, depth_err, found.pol_int) & bool(
            response.leakage_limit
        )


def all_components(parts: list[Explanation]) -> Components:
    """Of parts that cover some spectra, in the order of those."""
    order = torch.cat([part.pixel for part in parts]).argsort()
    columns = zip(*(vars(part.components).values() for part in parts), strict=True)
    return Components(*(take(torch.cat(column, -1), order) for column in columns))
