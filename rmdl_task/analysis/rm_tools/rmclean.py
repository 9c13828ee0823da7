"""RMCLEAN and the peak fit by RM-Tools, with each pixel's own noise and channels."""

from dataclasses import dataclass

import numpy as np
from RMutils.util_RM import do_rmclean_hogbom, measure_FDF_parms

from .synthesis import Synthesis, Weighted

MEASURES = (
    "phiPeakPIfit_rm2",
    "dPhiPeakPIfit_rm2",
    "ampPeakPIfitEff",
    "polAngle0Fit_deg",
    "dPolAngle0Fit_deg",
    "snrPIfit",
)


@dataclass(frozen=True)
class Cleaned:
    spectrum: np.ndarray  # (pixel, depth), restored, with the residual
    components: np.ndarray
    maps: dict[str, np.ndarray]


def _measure_peak(
    spectrum: np.ndarray, depths_radm2: np.ndarray, fwhm_radm2: float, lambda_sq_m2: np.ndarray, lambda0_sq_m2: float
) -> list[float]:
    # RM-Tools spends most of its time on a noise estimate that it ignores, so it gets only the cells at the peak.
    # Its guard against a peak beyond the edge needs the largest depth, so the two ends stay.
    peak, last = 1 + int(np.abs(spectrum[1:-1]).argmax()), len(spectrum) - 1
    cells = sorted({0, peak - 1, peak, peak + 1, last})
    found = measure_FDF_parms(spectrum[cells], depths_radm2[cells], fwhm_radm2, 1.0, lambda_sq_m2, lambda0_sq_m2)
    return [found[name] for name in MEASURES]


def rmclean(
    synthesis: Synthesis, spectra: Weighted, noise: np.ndarray, cutoff_sigma: float, gain: float, max_iterations: int
) -> Cleaned:
    band, depths, doubled = synthesis.band, synthesis.depths_radm2, synthesis.doubled_depths_radm2
    fwhm = synthesis.fwhm_radm2(spectra)
    dirty, rmsf = synthesis.dirty(spectra) / noise[:, None], synthesis.rmsf(spectra)
    # The restoring beam and the angle's error both assume the pixel's own mean lambda^2, which flags can move.
    own_lambda0_sq = band.lambda_sq_m2 @ spectra.inverse_variance
    shift = 2 * (own_lambda0_sq - band.lambda0_sq_m2)
    moved = np.flatnonzero(np.abs(shift) > 1e-5 * band.lambda_sq_spread_m2)
    turn = np.exp(1j * np.outer(shift[moved], depths))
    dirty[moved] *= turn
    rmsf[moved] *= np.exp(1j * np.outer(shift[moved], doubled))

    # The cutoff is one number, hence the division by the noise. Any window but NaN cleans on to the last iteration.
    result = do_rmclean_hogbom(
        dirty.T, depths, rmsf.T, doubled, fwhm, cutoff_sigma, max_iterations, gain, window=np.nan
    )
    spectrum, components = (
        np.ascontiguousarray(part.reshape(len(depths), -1).T) for part in (result.cleanFDF, result.ccArr)
    )
    counted = synthesis.counted_channels(spectra)
    with np.errstate(divide="ignore", invalid="ignore"):
        rows = [
            _measure_peak(
                spectrum[pixel], depths, fwhm[pixel], band.lambda_sq_m2[counted[:, pixel]], own_lambda0_sq[pixel]
            )
            for pixel in range(len(spectrum))
        ]
    maps = dict(zip(MEASURES, np.array(rows, float).T, strict=True))
    maps["ampPeakPIfitEff"] *= noise
    maps["CLEAN_nIter"] = result.iterCountArr.reshape(-1)
    spectrum[moved] /= turn
    components[moved] /= turn
    return Cleaned(spectrum * noise[:, None], components * noise[:, None], maps)
