"""The `synthesis` stage: RM-Tools' dirty Faraday spectrum of every pixel."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ...faraday.fitting.instrument import Instrument
from ..batch import Batch
from ..detection import Detections
from ..results import Results, complex_parts
from ..rm_tools.synthesis import Synthesis, Weighted
from ..setup import Setup
from .stage import Stage

Chunk = tuple[Batch, np.ndarray]  # some spectra, and the noise of each over the band
Products = dict[str, np.ndarray]


class RMToolsStage(Stage):
    """A stage that runs RM-Tools on the CPU, one chunk of spectra at a time.

    A run on a GPU sets `map_chunks`, to send the chunks to other processes.
    """

    def __init__(self, setup: Setup, instrument: Instrument) -> None:
        super().__init__(setup, instrument)
        every_depth = setup.writes_any("FDF_", "RMSF_")
        self.synthesis = Synthesis.shared(setup.band, setup.phi_max_radm2, setup.phi_step_radm2, every_depth)
        self.map_chunks: Callable[[Iterable[Chunk]], Iterable[Products]] | None = None

    @abstractmethod
    def products(self, chunk: Chunk) -> Products:
        """Computes the products of one chunk, by name, with the spectrum as their first axis."""

    def in_chunks(
        self, batch: Batch, results: Results, places: np.ndarray, peaks_only: bool = False
    ) -> Iterator[tuple[slice, Products]]:
        """Yields each chunk's slice of `places`, and the products of the batch's spectra at those places."""
        size, noise = self.synthesis.chunk(self.setup.batch_bytes, peaks_only), results.everywhere["noise"]
        parts = [slice(start, start + size) for start in range(0, len(places), size)]
        chunks = ((batch.take(places[part]), noise[places[part]]) for part in parts)
        return zip(parts, self.map_chunks(chunks) if self.map_chunks else map(self.products, chunks), strict=True)

    def cubes(self, pattern: str, values: np.ndarray, batch: Batch) -> dict[str, np.ndarray]:
        """Splits complex Faraday spectra into the cubes that are to be written.

        Args:
            pattern: The cubes' name, with {} in the place of real, im or tot.
            values: (spectrum, depth), in the flux unit.
            batch: Their spectra. The phases are turned to each one's own reference wavelength, if it has one.
        """
        if not self.setup.writes_any(*(pattern.format(part) for part in ("real", "im", "tot"))):
            return {}
        if batch.own_lambda0_sq_m2 is not None:
            depths = self.setup.phi_step_radm2 * (np.arange(values.shape[1]) - values.shape[1] // 2)
            values = values * np.exp(2j * np.outer(batch.own_lambda0_sq_m2 - self.setup.band.lambda0_sq_m2, depths))
        return self.setup.wanted_cubes(complex_parts(pattern, values))


class SynthesisStage(RMToolsStage):
    """Computes the dirty Faraday spectrum of every valid pixel, and its peak."""

    @property
    def _peaks_only(self) -> bool:
        return not self.setup.writes_any("_dirty", "RMSF_")

    def products(self, chunk: Chunk) -> Products:
        part, synthesis = chunk[0], self.synthesis
        spectra = Weighted.of(part.q, part.u, part.sigma)
        if self._peaks_only:
            return synthesis.dirty_peak(spectra)
        dirty = synthesis.dirty(spectra)
        products = synthesis.peak(dirty) | self.cubes("FDF_{}_dirty", dirty, part)
        if self.setup.writes_any("RMSF_"):
            products |= self.cubes("RMSF_{}", synthesis.rmsf(spectra), part) | {
                "RMSF_FWHM": synthesis.fwhm_radm2(spectra)
            }
        return products

    def run(self, batch: Batch, detections: list[Detections], results: Results) -> None:
        valid = np.flatnonzero(np.isfinite(results.everywhere["snr"]))
        for part, products in self.in_chunks(batch, results, valid, self._peaks_only):
            results.store(valid[part], products)
