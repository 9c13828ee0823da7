"""RM-Tools' RMCLEAN loop, on every depth or on the stretch that holds a spectrum's signal.

Spectra are (pixel, depth) in units of their noise, RMSFs are on RM-Tools' doubled axis, and widths are in cells.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from RMutils.util_RM import do_rmclean_hogbom

_STRETCH_RESOLUTIONS = (
    10  # to each side of the peak; a longer one costs more, and a shorter one must more often be redone
)
_CORE_FWHMS = 1  # to each side of the peak: where what was left uncleaned must not show
_HOPELESS_LEAK_SIGMA = 0.028  # as an rms; gaps and flags give such sidelobes, and half the stretches would be redone
_RIVAL_SIGMA = 1.0  # a peak this near in height could end up the highest
# With these two limits the peak maps stay within a tenth of their errors of a full run's, as the tests hold.
_LEAK_SIGMA = 0.04
_LAST_STEP_SIGMA = 0.1  # the highest sidelobe of a last component: any leak can tip the loop into one more or less


@dataclass(frozen=True)
class Loop:
    """The settings of the loop."""

    cutoff_sigma: float
    gain: float
    max_iterations: int


@dataclass(frozen=True)
class Deconvolved:
    restored: np.ndarray  # with the residual
    components: np.ndarray
    iterations: np.ndarray


def clean_whole(dirty: np.ndarray, rmsf: np.ndarray, fwhm_cells: np.ndarray, loop: Loop) -> Deconvolved:
    """Cleans every depth that it is given."""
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


def _rest_matters(restored: np.ndarray, rmsf: np.ndarray, stretch: slice, fwhm_cells: float, loop: Loop) -> bool:
    """Whether cleaning the rest of one pixel's spectrum could change its peak."""
    size = np.abs(restored)
    peak, reach = int(size.argmax()), int(_CORE_FWHMS * fwhm_cells) + 1
    core = slice(max(0, peak - reach), min(len(size), peak + reach + 1))
    if max(size[: core.start].max(initial=0), size[core.stop :].max(initial=0)) > size[peak] - _RIVAL_SIGMA:
        return True
    size[stretch] = 0
    left = np.flatnonzero(size >= loop.cutoff_sigma)
    left = left[(size[left] >= size[np.maximum(left - 1, 0)]) & (size[left] >= size.take(left + 1, mode="clip"))]
    if (size[left] > 2 * loop.cutoff_sigma).any():  # a further source, whose own sidelobes would be cleaned too
        return True
    # The loop leaves each peak half a step under the cutoff, on average.
    fluxes = restored[left] * (1 - (1 - loop.gain / 2) * loop.cutoff_sigma / size[left])
    return bool(np.abs(_response(rmsf, left, fluxes, core)).max() > _LEAK_SIGMA)


def _too_high_sidelobes(rmsf: np.ndarray, half: int, fwhm_cells: np.ndarray, loop: Loop) -> np.ndarray:
    """Whether each pixel's RMSF rules out a stretch of `half` cells to each side."""
    centre, step_sigma = rmsf.shape[1] // 2, loop.gain * loop.cutoff_sigma
    size = np.abs(rmsf[:, centre : centre + centre // 2])
    sidelobe = size.max(1, where=np.arange(size.shape[1]) > fwhm_cells[:, None], initial=0)
    far_fwhms = 2 * np.square(size[:, half:]).sum(1) / fwhm_cells
    # Of noise over the cutoff. Rice's formula gives the peaks, for a FWHM of 1.1 / spread of lambda^2; and the
    # excess of a Rayleigh variable has a mean and a scatter of about 1 / cutoff.
    cutoff = max(loop.cutoff_sigma, 1)
    peaks_a_fwhm, flux_sq = 0.88 * cutoff * np.exp(-(cutoff**2) / 2), cutoff**-2 + (1 / cutoff + step_sigma / 2) ** 2
    return (step_sigma * sidelobe > _LAST_STEP_SIGMA) | (far_fwhms * peaks_a_fwhm * flux_sq > _HOPELESS_LEAK_SIGMA**2)


def clean_signal(
    dirty: np.ndarray, rmsf: np.ndarray, fwhm_cells: np.ndarray, loop: Loop, resolution_cells: float
) -> Deconvolved:
    """Cleans a stretch around each highest peak, and every depth of those pixels where the rest could change it.

    Elsewhere, peaks of noise above the cutoff stay as they are, and are not among the components or iterations.
    The stretch follows the band's resolution, so that no pixel's result depends on the others.
    """
    cells, half = dirty.shape[1], int(_STRETCH_RESOLUTIONS * resolution_cells)
    length, centre = 2 * half + 1, rmsf.shape[1] // 2
    if 3 * length > cells:
        return clean_whole(dirty, rmsf, fwhm_cells, loop)

    found = Deconvolved(np.empty_like(dirty), np.zeros_like(dirty), np.zeros(len(dirty), int))
    whole = _too_high_sidelobes(rmsf, half, fwhm_cells, loop)
    if len(tried := np.flatnonzero(~whole)):
        starts = (np.abs(dirty).argmax(1)[tried] - half).clip(0, cells - length)
        stretches = sliding_window_view(dirty, length, 1)[tried, starts]
        near = clean_whole(stretches, rmsf[tried, centre - length : centre + length + 1], fwhm_cells[tried], loop)
        found.iterations[tried] = near.iterations
        for pixel, start, restored, components in zip(tried, starts, near.restored, near.components, strict=True):
            stretch, used = slice(start, start + length), np.flatnonzero(components)
            model = _response(rmsf[pixel], start + used, components[used], slice(0, cells))
            found.restored[pixel] = dirty[pixel] - model
            found.restored[pixel, stretch], found.components[pixel, stretch] = restored, components
            whole[pixel] = _rest_matters(found.restored[pixel], rmsf[pixel], stretch, fwhm_cells[pixel], loop)
    if whole.any():
        for name, values in vars(clean_whole(dirty[whole], rmsf[whole], fwhm_cells[whole], loop)).items():
            getattr(found, name)[whole] = values
    return found
