"""The `synthesis` stage: RM-Tools' dirty Faraday spectrum of every pixel."""

import numpy as np

from ...faraday.fitting.instrument import Instrument
from ..batch import Batch
from ..detection import Detections
from ..results import Results, complex_parts
from ..rm_tools.synthesis import Synthesis, Weighted
from ..setup import Setup
from .stage import Stage


class RMToolsStage(Stage):
    def __init__(self, setup: Setup, instrument: Instrument) -> None:
        super().__init__(setup, instrument)
        self.synthesis = Synthesis.shared(setup.band, setup.phi_max_radm2, setup.phi_step_radm2, setup.write_cubes)

    def chunks(self, places: np.ndarray, peaks_only: bool = False) -> list[slice]:
        size = self.synthesis.chunk(self.setup.batch_bytes, peaks_only)
        return [slice(start, start + size) for start in range(0, len(places), size)]

    def cubes(self, pattern: str, values: np.ndarray, batch: Batch) -> dict[str, np.ndarray]:
        """The products of (spectrum, depth) values, with the phases of each spectrum's own reference wavelength."""
        if batch.own_lambda0_sq_m2 is not None:
            depths = self.setup.phi_step_radm2 * (np.arange(values.shape[1]) - values.shape[1] // 2)
            values = values * np.exp(2j * np.outer(batch.own_lambda0_sq_m2 - self.setup.band.lambda0_sq_m2, depths))
        return complex_parts(pattern, values)


class SynthesisStage(RMToolsStage):
    needs_detections = False

    def run(self, batch: Batch, detections: list[Detections], results: Results) -> None:
        valid = np.flatnonzero(np.isfinite(results.everywhere["snr"]))
        for chunk in self.chunks(valid, peaks_only=not self.setup.write_cubes):
            part = batch.take(valid[chunk])
            spectra = Weighted.of(part.q, part.u, part.sigma)
            if self.setup.write_cubes:
                dirty = self.synthesis.dirty(spectra)
                found = self.synthesis.peak(dirty) | self.cubes("FDF_{}_dirty", dirty, part)
                found |= self.cubes("RMSF_{}", self.synthesis.rmsf(spectra), part)
                found["RMSF_FWHM"] = self.synthesis.fwhm_radm2(spectra)
            else:
                found = self.synthesis.dirty_peak(spectra)
            results.store(valid[chunk], found)
