"""The `cnn` stage of either preset: each detection's Faraday complexity."""

from functools import cached_property

from torch import Tensor

from ...faraday.fitting.instrument import Instrument
from ...faraday.fitting.thin_fit import fit_thin
from ...faraday.flags import Flag
from ...faraday.operator import FaradayOperator
from ...networks.cnn import fast, paper
from ...networks.store import load_stage_model
from ..batch import Batch
from ..detection import Detections
from ..results import Results, all_on_host
from ..setup import Setup
from .stage import Stage, on_each


class ClassifierStage(Stage):
    def __init__(self, setup: Setup, instrument: Instrument) -> None:
        super().__init__(setup, instrument)
        self.network = load_stage_model(setup.models["cnn"], "cnn", setup.presets["cnn"], instrument.device).network

    @cached_property
    def _operator(self) -> FaradayOperator:
        return paper.make_operator(self.setup.band, self.instrument.device)

    def _classify(self, part: Detections, batch: Batch, results: Results) -> tuple[Tensor, Tensor, Tensor]:
        """The probability of being complex, the class, and whether the spectrum is outside the trained range."""
        thin = part.found.thin
        if self.setup.presets["cnn"] == "paper":
            classified = paper.classify(self.network, self._operator, part.as_observed(batch, results))
            return *classified, paper.outside_training(self.setup.band, thin)
        if not isinstance(index := self.setup.cnn_spectral_index, str):
            thin = fit_thin(self.instrument, thin.spectra.with_index(index))
        return *fast.classify(self.network, self.instrument, thin), fast.outside_training(self.instrument, thin)

    def run(self, batch: Batch, detections: list[Detections], results: Results) -> None:
        for place, p_complex, kind, untrained in on_each(
            lambda part: (part.place, *self._classify(part, batch, results)), detections
        ):
            products = {"place": place, "untrained": untrained, "cnn_p_complex": p_complex, "cnn_class": kind}
            arrays = all_on_host(products)
            results.flag(places := arrays.pop("place"), {Flag.CNN_UNTRAINED: arrays.pop("untrained")})
            results.store_detected(places, arrays)
