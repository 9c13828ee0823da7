"""Detections that their surroundings put in doubt: calibration residuals, and emission that may be uncleaned.

Maps are (y, x) with about two samples a beam, and NaN for blanks. `beam` is its FWHM in those samples.
"""

import numpy as np
from scipy import ndimage

# A channel is seldom cleaned below this many times its noise: WSClean's usual automatic mask.
CLEANED_CHANNEL_SNR = 5.0
# Of an uncleaned flux, 1 sigma. Without PSFs, WSClean's images gave 0.4 to 0.8 of a relic's.
UNCLEANED_FLUX_ERR = 0.7
UNCLEANED_INDEX_ERR = 1.0  # likewise: its index was up to 1.7 too steep
COUNTERPART_SNR = 3.0  # of Stokes I
LEAST_FRACTION = 1e-3  # a choice: few calibrations are good to under this share of a source's Stokes I
REACH_BEAMS = 12  # from a bright source. With gains 0.2% off, residuals of S/N 5 lay up to 6 beams from 1 Jy
_RESIDUAL_SHARE = 0.01  # of that source's Stokes I: sidelobes are seldom higher, times any polarised fraction
# Raised S/N in over this share of a box so many beams wide is 5 sigma more than noise gives.
_CROWD_BEAMS, _CROWDED = 10, 0.3
RAISED_RATE = 0.1  # at which noise passes `raised_snr`
_SOURCE_BEAMS, _FILLED = 3, 0.4  # a point source fills under half as much of such a box, unless it is bright


def _side(beams: float, beam: float) -> int:
    """The odd number of samples that is nearest to so many beams."""
    return 2 * round(beams * beam / 2) + 1


def _box_maximum(values: np.ndarray, side: int) -> np.ndarray:
    """As `ndimage.maximum_filter`, but several times faster: each pass doubles the length that is covered."""
    values = np.pad(values, side // 2, "edge")
    for _ in range(2):
        covered = 1
        while step := min(covered, side - covered):
            values, covered = np.maximum(values[:-step], values[step:]), covered + step
        values = values.T
    return values


def among_residuals(
    snr: np.ndarray, noise: np.ndarray, stokes_i: np.ndarray, phasor: np.ndarray, raised_snr: float, beam: float
) -> np.ndarray:
    """Finds where a detection would be a sidelobe or an error of the calibration, and no source.

    Such a detection has no counterpart in Stokes I, and its angle is not that of its neighbours, as Galactic emission's
    is. It also lies near a bright source, or among many more peaks than noise gives.

    Args:
        snr: (y, x): the S/N of each Faraday spectrum's peak.
        noise: (y, x): the rms of Q or U over the band, in the unit of `stokes_i`.
        stokes_i: (y, x): its mean over the band.
        phasor: (y, x): exp(2i angle) at lambda0^2 of each detection, and 0 elsewhere.
        raised_snr: The S/N that noise exceeds in `RAISED_RATE` of the spectra.
        beam: The beam's FWHM, in samples of the maps.

    Returns:
        A mask (y, x).
    """
    valid = np.isfinite(snr + stokes_i)
    pol_int, total = (np.where(valid, values, 0) for values in (snr * noise, stokes_i))
    side = _side(_SOURCE_BEAMS, beam)
    # Stokes I has residuals too, which are as often negative.
    power, count = (ndimage.uniform_filter((total < 0) * part, _side(_CROWD_BEAMS, beam)) for part in (total**2, 1.0))
    noise_i = np.maximum(noise, np.sqrt(power.clip(0) / count.clip(0.1)))
    counterpart = total > np.maximum(COUNTERPART_SNR * noise_i, pol_int - COUNTERPART_SNR * noise)
    polarised = _box_maximum(pol_int, side) > LEAST_FRACTION * _box_maximum(total, side)
    # Any box that holds the pixel will do, so that the rim of smooth emission counts with it.
    smooth = _box_maximum(np.abs(ndimage.uniform_filter(phasor, side)) > 2 * _FILLED, side)
    near_bright = pol_int < _RESIDUAL_SHARE * _box_maximum(total, _side(2 * REACH_BEAMS, beam))
    raised_share, empty_share = (
        ndimage.uniform_filter((mask & valid & ~counterpart).astype(np.float32), _side(_CROWD_BEAMS, beam))
        for mask in (snr > raised_snr, True)
    )
    return (
        valid & ~(counterpart & polarised) & ~smooth & (near_bright | (raised_share > _CROWDED * empty_share.clip(0.2)))
    )


def extended_and_faint(snr: np.ndarray, raised_snr: float, channels: int, beam: float) -> np.ndarray:
    """Finds emission that is wider than the beam, and too faint in each channel to have been cleaned.

    Args:
        snr: (y, x): the S/N of each Faraday spectrum's peak.
        raised_snr: The S/N that noise exceeds in `RAISED_RATE` of the spectra.
        channels: The number of channels in the band.
        beam: The beam's FWHM, in samples of the maps.

    Returns:
        A mask (y, x).
    """
    power, side = np.nan_to_num(snr**2 - raised_snr**2).clip(0), _side(_SOURCE_BEAMS, beam)
    wide = ndimage.uniform_filter(power, side) > _FILLED / 2 * _box_maximum(power, side)
    return _box_maximum(wide & (power > 0), _side(1, beam)) & (snr < CLEANED_CHANNEL_SNR * channels**0.5)
