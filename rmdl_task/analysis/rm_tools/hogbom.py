"""RM-Tools' RMCLEAN loop, on every depth or on a window of depths around a spectrum's highest peak.

Spectra are (pixel, depth) in units of their noise, RMSFs are on RM-Tools' doubled axis, and widths are in cells.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from RMutils.util_RM import do_rmclean_hogbom

# A choice, to each side of the peak. A longer window costs more, and a shorter one must more often be redone.
_WINDOW_RESOLUTIONS = 10
_CORE_FWHMS = 1  # to each side of the peak: where what was left uncleaned must not show
# The rms of distant sidelobes, as gaps and flags give, at which half the windows would be redone.
_MOST_SIDELOBE_RMS_SIGMA = 0.028
_SECOND_PEAK_SIGMA = 1.0  # a second peak within this of the highest could end up the higher one
# Limits on what uncleaned peaks add under the main one. With them the peak maps stay within a tenth of their errors of
# a full run's, as the tests check.
_MOST_SIDELOBE_SIGMA = 0.04
# For the highest sidelobe of the last component: any change can tip the loop into one more or less.
_LAST_STEP_SIGMA = 0.1


@dataclass(frozen=True)
class Loop:
    """The settings of the loop."""

    cutoff_sigma: float
    gain: float
    max_iterations: int


@dataclass(frozen=True)
class Deconvolved:
    """The result of RMCLEAN. Spectra are (pixel, depth), and `iterations` is (pixel)."""

    restored: np.ndarray  # with the residual
    components: np.ndarray
    iterations: np.ndarray


def clean_whole(dirty: np.ndarray, rmsf: np.ndarray, fwhm_cells: np.ndarray, loop: Loop) -> Deconvolved:
    """Runs RMCLEAN on all the depths of `dirty`."""
    # Counted in cells the axes are exact in float32, in which the restoring beam takes half the time.
    depths, doubled = (np.arange(values.shape[1], dtype=np.float32) for values in (dirty, rmsf))
    widths = fwhm_cells.astype(np.float32)
    # Any window but NaN cleans on to the last iteration.
    result = do_rmclean_hogbom(
        dirty.T, depths, rmsf.T, doubled, widths, loop.cutoff_sigma, loop.max_iterations, loop.gain, window=np.nan
    )
    restored, components = (
        np.ascontiguousarray(part.reshape(len(depths), -1).T) for part in (result.cleanFDF, result.ccArr)
    )
    return Deconvolved(restored, components, result.iterCountArr.reshape(-1))


def _response(rmsf: np.ndarray, cells: np.ndarray, fluxes: np.ndarray, seen: slice) -> np.ndarray:
    """The dirty spectrum over the cells `seen` of components at `cells`, for one pixel."""
    return fluxes @ sliding_window_view(rmsf, seen.stop - seen.start)[len(rmsf) // 2 - cells + seen.start]


def _rest_matters(restored: np.ndarray, rmsf: np.ndarray, window: slice, fwhm_cells: float, loop: Loop) -> bool:
    """Whether cleaning one pixel's spectrum outside the window could change its peak."""
    modulus = np.abs(restored)
    peak, reach = int(modulus.argmax()), int(_CORE_FWHMS * fwhm_cells) + 1
    core = slice(max(0, peak - reach), min(len(modulus), peak + reach + 1))
    if (
        max(modulus[: core.start].max(initial=0), modulus[core.stop :].max(initial=0))
        > modulus[peak] - _SECOND_PEAK_SIGMA
    ):
        return True
    modulus[window] = 0
    uncleaned = np.flatnonzero(modulus >= loop.cutoff_sigma)
    uncleaned = uncleaned[
        (modulus[uncleaned] >= modulus[np.maximum(uncleaned - 1, 0)])
        & (modulus[uncleaned] >= modulus.take(uncleaned + 1, mode="clip"))
    ]
    if (modulus[uncleaned] > 2 * loop.cutoff_sigma).any():  # a further source, whose own sidelobes would be cleaned too
        return True
    # The loop leaves each peak half a step under the cutoff, on average.
    fluxes = restored[uncleaned] * (1 - (1 - loop.gain / 2) * loop.cutoff_sigma / modulus[uncleaned])
    return bool(np.abs(_response(rmsf, uncleaned, fluxes, core)).max() > _MOST_SIDELOBE_SIGMA)


def _too_high_sidelobes(rmsf: np.ndarray, half: int, fwhm_cells: np.ndarray, loop: Loop) -> np.ndarray:
    """Whether each pixel's RMSF has sidelobes too high for a window of `half` cells to each side."""
    centre, step_sigma = rmsf.shape[1] // 2, loop.gain * loop.cutoff_sigma
    modulus = np.abs(rmsf[:, centre : centre + centre // 2])
    sidelobe = modulus.max(1, where=np.arange(modulus.shape[1]) > fwhm_cells[:, None], initial=0)
    far_power = 2 * np.square(modulus[:, half:]).sum(1) / fwhm_cells
    # The number and the flux of the noise peaks above the cutoff. Rice's formula gives the number, for a FWHM of 1.1 /
    # spread of lambda^2. The excess of a Rayleigh variable has a mean and a scatter of about 1 / cutoff.
    cutoff = max(loop.cutoff_sigma, 1)
    peaks_per_fwhm, flux_sq = 0.88 * cutoff * np.exp(-(cutoff**2) / 2), cutoff**-2 + (1 / cutoff + step_sigma / 2) ** 2
    return (step_sigma * sidelobe > _LAST_STEP_SIGMA) | (
        far_power * peaks_per_fwhm * flux_sq > _MOST_SIDELOBE_RMS_SIGMA**2
    )


def clean_signal(
    dirty: np.ndarray, rmsf: np.ndarray, fwhm_cells: np.ndarray, loop: Loop, resolution_cells: float
) -> Deconvolved:
    """Cleans a window around each highest peak, and every depth of those pixels where the rest could change it.

    Elsewhere, peaks of noise above the cutoff stay as they are, and are not among the components or iterations. The
    window follows the band's resolution, so that no pixel's result depends on the others.
    """
    cells, half = dirty.shape[1], int(_WINDOW_RESOLUTIONS * resolution_cells)
    length, centre = 2 * half + 1, rmsf.shape[1] // 2
    if 3 * length > cells:
        return clean_whole(dirty, rmsf, fwhm_cells, loop)

    cleaned = Deconvolved(np.empty_like(dirty), np.zeros_like(dirty), np.zeros(len(dirty), int))
    needs_all_depths = _too_high_sidelobes(rmsf, half, fwhm_cells, loop)
    if len(tried := np.flatnonzero(~needs_all_depths)):
        starts = (np.abs(dirty).argmax(1)[tried] - half).clip(0, cells - length)
        windows = sliding_window_view(dirty, length, 1)[tried, starts]
        in_window = clean_whole(windows, rmsf[tried, centre - length : centre + length + 1], fwhm_cells[tried], loop)
        cleaned.iterations[tried] = in_window.iterations
        for pixel, start, restored, components in zip(
            tried, starts, in_window.restored, in_window.components, strict=True
        ):
            window, used = slice(start, start + length), np.flatnonzero(components)
            model = _response(rmsf[pixel], start + used, components[used], slice(0, cells))
            cleaned.restored[pixel] = dirty[pixel] - model
            cleaned.restored[pixel, window], cleaned.components[pixel, window] = restored, components
            needs_all_depths[pixel] = _rest_matters(
                cleaned.restored[pixel], rmsf[pixel], window, fwhm_cells[pixel], loop
            )
    if needs_all_depths.any():
        for name, values in vars(
            clean_whole(dirty[needs_all_depths], rmsf[needs_all_depths], fwhm_cells[needs_all_depths], loop)
        ).items():
            getattr(cleaned, name)[needs_all_depths] = values
    return cleaned
