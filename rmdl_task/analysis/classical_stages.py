"""The `synthesis` and `rmclean` stages, as named arrays."""

import numpy as np

from ..faraday.band import Band
from ..outputs.products import complex_parts
from ..parset.options import Settings
from .batch import Pixels
from .resolve import search_of


class ClassicalStages:
    def __init__(self, band: Band, settings: Settings) -> None:
        # RM-Tools takes a second to import, which runs without it need not pay.
        from .rm_tools import rmclean, synthesis

        self.settings, self._rmclean, self._weighted = settings, rmclean.rmclean, synthesis.Weighted.of
        self.synthesis = synthesis.Synthesis(band, *search_of(settings)[:2])
        self.chunk = self.synthesis.chunk

    def synthesise(self, pixels: Pixels) -> dict[str, np.ndarray]:
        spectra = self._weighted(pixels.q, pixels.u, pixels.sigma)
        dirty = self.synthesis.dirty(spectra)
        found = self.synthesis.peak(dirty)
        if self.settings.write_cubes:
            found |= complex_parts("FDF_{}_dirty", dirty) | complex_parts("RMSF_{}", self.synthesis.rmsf(spectra))
            found["RMSF_FWHM"] = self.synthesis.fwhm_radm2(spectra)
        return found

    def clean(self, pixels: Pixels, noise: np.ndarray) -> dict[str, np.ndarray]:
        settings, spectra = self.settings, self._weighted(pixels.q, pixels.u, pixels.sigma)
        cleaned = self._rmclean(
            self.synthesis, spectra, noise, settings.clean_cutoff, settings.clean_gain, settings.clean_max_iter
        )
        if not settings.write_cubes:
            return cleaned.maps
        return (
            cleaned.maps
            | complex_parts("FDF_clean_{}", cleaned.spectrum)
            | complex_parts("FDF_CC_{}", cleaned.components)
        )
