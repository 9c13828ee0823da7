"""RMCLEAN and the peak fit by RM-Tools, with each pixel's own noise and channels."""

from dataclasses import dataclass, replace

import numpy as np

from .hogbom import Loop, clean_signal, clean_whole
from .peak import measure_peaks
from .synthesis import Synthesis, Weighted


@dataclass(frozen=True)
class Cleaned:
    """Cleaned Faraday spectra in the flux unit, and the measures (pixel) of their peaks by RM-Tools' names."""

    spectrum: np.ndarray  # (pixel, depth), restored, with the residual
    components: np.ndarray
    maps: dict[str, np.ndarray]
    fwhm_radm2: np.ndarray  # (pixel): of the Gaussian with which it was restored


def _phase_factors(shift_m2: np.ndarray, depths_radm2: np.ndarray) -> np.ndarray:
    """Returns exp(i shift depth), (pixel, depth). On an even axis, products of a few exponentials are much faster."""
    run = int(len(depths_radm2) ** 0.5) + 1
    coarse, fine = (
        np.exp(1j * np.outer(shift_m2, part)).astype(np.complex64)
        for part in (depths_radm2[::run], depths_radm2[:run] - depths_radm2[0])
    )
    return (coarse[:, :, None] * fine[:, None]).reshape(len(coarse), coarse.shape[1] * run)[:, : len(depths_radm2)]


def rmclean(synthesis: Synthesis, spectra: Weighted, noise: np.ndarray, loop: Loop, every_depth: bool) -> Cleaned:
    """Cleans each spectrum down to the cutoff, and fits its highest peak.

    Args:
        synthesis: The transform for the band.
        spectra: Q + iU and their weights, (channel, pixel).
        noise: (pixel): the rms of each Faraday spectrum, in the unit of `spectra`.
        loop: The cutoff, the gain and the most iterations.
        every_depth: Whether the whole of each cleaned spectrum is wanted, or only its peak.
    """
    band, depths, doubled = synthesis.band, synthesis.depths_radm2, synthesis.doubled_depths_radm2
    fwhm = synthesis.fwhm_radm2(spectra)
    # RM-Tools' cutoff is one number, hence the division by the noise.
    dirty, rmsf = synthesis.dirty(replace(spectra, values=spectra.values / noise)), synthesis.rmsf(spectra)
    # The restoring beam and the angle's error both assume the pixel's own mean lambda^2, which flags can move.
    pixel_lambda0_sq = band.lambda_sq_m2 @ spectra.inverse_variance
    shift = 2 * (pixel_lambda0_sq - band.lambda0_sq_m2)
    moved = np.flatnonzero(np.abs(shift) > 1e-5 * band.lambda_sq_spread_m2)
    phase = _phase_factors(shift[moved], doubled)
    rmsf[moved] *= phase
    phase = phase[:, (len(doubled) - len(depths)) // 2 :][:, : len(depths)]
    dirty[moved] *= phase

    step = depths[1] - depths[0]
    if every_depth:
        cleaned = clean_whole(dirty, rmsf, fwhm / step, loop)
    else:
        cleaned = clean_signal(dirty, rmsf, fwhm / step, loop, band.resolution_radm2 / step)
    spectrum, components = cleaned.restored, cleaned.components
    maps = measure_peaks(
        spectrum, depths, fwhm, band.lambda_sq_m2, synthesis.counted_channels(spectra), pixel_lambda0_sq
    )
    maps["ampPeakPIfitEff"] *= noise
    maps["CLEAN_nIter"] = cleaned.iterations
    spectrum[moved] *= phase.conj()
    components[moved] *= phase.conj()
    return Cleaned(spectrum * noise[:, None], components * noise[:, None], maps, fwhm)
