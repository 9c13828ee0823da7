"""The `rmclean` stage: RM-Tools' RMCLEAN, peak fit and complexity measures at the detections."""

import numpy as np

from ...faraday.flags import Flag
from ..batch import Batch
from ..detection import Detections
from ..results import Results, on_host
from ..rm_tools.complexity import second_moment_radm2, sigma_add
from ..rm_tools.hogbom import Loop
from ..rm_tools.moments import faraday_moments
from ..rm_tools.rmclean import rmclean
from ..rm_tools.synthesis import Weighted
from .synthesis import Chunk, Products, RMToolsStage


class RMCleanStage(RMToolsStage):
    """Cleans the Faraday spectrum of each detection, and measures its peak and its moments."""

    def _sigma_add(self, batch: Batch, maps: dict[str, np.ndarray]) -> np.ndarray:
        """RM-Tools' `sigmaAddC` (spectrum), about the thin sources that the peak fits in `maps` describe."""
        # RM-Tools compares Q/I and U/I with a flat thin source. The smooth model stands in for I.
        spectra, total = batch.with_stokes_i(self.instrument.response)
        shape = np.ones_like(batch.q) if total is None else on_host(total.shape(spectra))
        weighted = Weighted.of(batch.q, batch.u, batch.sigma)
        amplitude = maps["ampPeakPIfitEff"] / (weighted.inverse_variance * shape).sum(0)
        peaks = zip(amplitude, maps["polAngle0Fit_deg"], maps["phiPeakPIfit_rm2"], strict=True)
        columns = zip(
            weighted.inverse_variance.T > 0, (weighted.values / shape).T, (batch.sigma / shape).T, strict=True
        )
        return np.array(
            [
                sigma_add(self.setup.band.freq_hz[used], values[used], sigma[used], *peak)
                for (used, values, sigma), peak in zip(columns, peaks, strict=True)
            ]
        )

    def products(self, chunk: Chunk) -> Products:
        setup, (part, noise) = self.setup, chunk
        loop = Loop(setup.clean_cutoff_sigma, setup.clean_gain, setup.clean_max_iter)
        cubes = setup.writes_any("FDF_clean_", "FDF_CC_")
        every_depth = cubes or "mom2CCFDF" in setup.extras
        cleaned = rmclean(self.synthesis, Weighted.of(part.q, part.u, part.sigma), noise, loop, every_depth)
        depths = self.synthesis.depths_radm2
        moments = faraday_moments(cleaned.spectrum, depths, cleaned.fwhm_radm2, setup.secure_threshold * noise)
        products = cleaned.maps | {f"rmclean_m{order}": values for order, values in enumerate(moments)}
        if cubes:
            products |= self.cubes("FDF_clean_{}", cleaned.spectrum, part)
            products |= self.cubes("FDF_CC_{}", cleaned.components, part)
        if "sigmaAddC" in setup.extras:
            products["sigmaAddC"] = self._sigma_add(part, products)
        if "mom2CCFDF" in setup.extras:
            products["mom2CCFDF"] = np.array([second_moment_radm2(depths, row) for row in cleaned.components])
        return products

    def run(self, batch: Batch, detections: list[Detections], results: Results) -> None:
        for part, products in self.in_chunks(batch, results, results.detected):
            results.store_detected(part, products)
            results.flag(part, {Flag.CLEAN_LIMIT: products["CLEAN_nIter"] >= self.setup.clean_max_iter})
