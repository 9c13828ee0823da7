"""Following the noise across jumps of any shape, such as the seams of a mosaic, from one spectrum a beam."""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage

from ...faraday.band import Band
from ..coarse_grid import CoarseGrid
from .levels import SourceRemover
from .samples import blanks_allowed

MOST_CHANNELS = 48  # they give one spectrum's rms to 7%, and that of a window to 1%
_MEDIAN_SIDE, _MEAN_SIDE = 5, 7  # spectra. The median passes over a source of up to 3 beams, and keeps an edge sharp
_SAME_SIDE_SIGMA = 3.0  # a spectrum further than this from the median is across a seam, or holds a source
_SIGNIFICANT, _LEAST_CHANGE = 5.0, 0.08  # sigma of a window, and in ln rms: a lesser change is left to the blocks
_CHANGED_SIDE = 15  # spectra: about two blocks, which is how far a seam disturbs the smooth pattern
_MOST_RISE = 2.0  # over the blocks nearby. More is not a tile, which they would show, but complex emission


def spectrum_levels(strips: Iterable[tuple[np.ndarray, np.ndarray]], band: Band, phi_max_radm2: float) -> np.ndarray:
    """Measures each spectrum's rms against the expected one, once a Faraday component is taken out.

    Args:
        strips: Consecutive strips of Q + iU and of its expected rms, both (channel, y, x) in one unit.
        band: Their channels.
        phi_max_radm2: The largest depth at which a component is sought.

    Returns:
        (y, x): ln of the measured over the expected rms; NaN for blanks and complex sources.
    """
    remover, levels = SourceRemover(band, phi_max_radm2), []
    with blanks_allowed():
        for values, sigma in strips:
            level = np.nanmedian(sigma, (1, 2))
            power = remover.projected(values * (level[:, None, None] / sigma), level) / level[:, None, None] ** 2
            levels.append(0.5 * np.log(np.nanmean(power, 0) / 2))
    return np.concatenate(levels)


def _edge_preserving_mean(levels: np.ndarray) -> tuple[np.ndarray, float]:
    """Averages each value with its neighbours on its side of any edge. Also returns the scatter of one value."""
    valid = np.isfinite(levels)
    nearest = tuple(ndimage.distance_transform_edt(~valid, return_distances=False, return_indices=True))
    median = ndimage.median_filter(levels[nearest], _MEDIAN_SIDE, mode="mirror")
    scatter = 1.4826 * float(np.median(np.abs(levels - median)[valid]))
    padded, (rows, columns) = np.pad(levels, _MEAN_SIDE // 2, constant_values=np.nan), levels.shape
    total, count = np.exp(2 * median), np.ones_like(median)
    for y, x in np.ndindex(_MEAN_SIDE, _MEAN_SIDE):
        other = padded[y : y + rows, x : x + columns]
        same = np.abs(other - median) < _SAME_SIDE_SIGMA * scatter
        total += np.where(same, np.exp(2 * other), 0)
        count += same
    mean = 0.5 * np.log(total / count)
    # The median cuts off the corners of a noisy tile. A value there is far nearer to that tile's level than to its own.
    tile = ndimage.maximum_filter(mean, _MEAN_SIDE)
    corner = (levels - mean > _SAME_SIDE_SIGMA * scatter) & (levels > tile - _SAME_SIDE_SIGMA * scatter)
    return np.where(corner, tile, mean), scatter


def seam_correction(levels: np.ndarray, smooth: np.ndarray, step: int) -> CoarseGrid | None:
    """Computes what to add to ln of a smooth noise model where that misses the noise; None if it does nowhere.

    Args:
        levels: (y, x), from `spectrum_levels` against that model, at the nodes of a `CoarseGrid`.
        smooth: (y, x): ln of the model's rms there, in any unit.
        step: The pixels from one node to the next.
    """
    if not np.isfinite(levels).any():
        return None
    measured, scatter = _edge_preserving_mean(levels + smooth)
    # Taking a component out biases the rms of correlated channels, and the blocks know the level better.
    difference = measured - smooth
    agrees = np.isfinite(levels) & (np.abs(difference) < _LEAST_CHANGE + 2 * _SIGNIFICANT * scatter / _MEAN_SIDE)
    if agrees.mean() > 0.5 * np.isfinite(levels).mean():
        measured -= np.median(difference[agrees])
    changed = np.abs(measured - smooth) > max(_LEAST_CHANGE, _SIGNIFICANT * scatter / _MEAN_SIDE)
    if not (changed := ndimage.maximum_filter(changed & np.isfinite(levels), _CHANGED_SIDE)).any():
        return None
    # The seam lies somewhere between two nodes, so the quiet one takes the noisy one's level.
    highest = ndimage.maximum_filter(measured, 3)
    measured = np.where(highest - measured > _LEAST_CHANGE, highest, measured)
    measured = np.minimum(measured, ndimage.maximum_filter(smooth, _CHANGED_SIDE) + np.log(_MOST_RISE))
    return CoarseGrid(np.where(changed, measured - smooth, 0).astype(np.float32), step)
