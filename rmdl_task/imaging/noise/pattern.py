"""A smooth map of the noise over the field, from noisy estimates in blocks."""

import numpy as np
from scipy import ndimage

from ..coarse_grid import CoarseGrid
from .samples import Samples

_JUMP = 0.1  # in the log of the noise between two blocks: a tile that fills a quarter of one can give as much


def has_jumps(blocks: np.ndarray, scatter: float) -> bool:
    """Whether the log of the noise, which has this error in one block, changes too fast for blocks to follow."""
    steps = np.r_[np.diff(blocks, axis=0).ravel(), np.diff(blocks, axis=1).ravel()]
    return bool((np.abs(steps) > min(_JUMP + 4 * scatter, 2 * _JUMP)).any())


def fit_pattern(blocks: np.ndarray, samples: Samples, shape: tuple[int, int]) -> tuple[np.ndarray, float]:
    """Fits a quadratic, which is what a Gaussian primary beam gives, and adds the smoothed residuals.

    Args:
        blocks: (block row, block column): a logarithm of the noise, NaN where it was not measured.
        samples: Those from which it was measured.
        shape: The image's (y, x).

    Returns:
        The map at the nodes of a `CoarseGrid` whose step is half a block; and the rms error of one block's value.
    """
    valid, seen = np.isfinite(blocks), np.isfinite(samples.values).any(0)
    if not valid.any():
        blocks, valid = np.zeros_like(blocks), seen.any(-1)
    # A sliver of a block at the field's edge holds too few beams to be believed.
    valid &= seen.sum(-1) >= 0.3 * seen.sum(-1)[valid].max()

    def terms(y: np.ndarray, x: np.ndarray) -> np.ndarray:
        y, x = np.broadcast_arrays(y / shape[0] - 0.5, x / shape[1] - 0.5)
        rows, columns = valid.any(1).sum(), valid.any(0).sum()
        powers = [(j, i) for j in range(min(3, rows)) for i in range(min(3 - j, columns))]
        if valid.sum() < 1.5 * len(powers):  # too few blocks for more than a constant
            powers = powers[:1]
        return np.stack([y**j * x**i for j, i in powers], -1)

    design = terms(*((position * seen).sum(-1) / seen.sum(-1).clip(1) for position in (samples.y, samples.x)))
    fitted = valid
    for _ in range(3):
        trend = np.linalg.lstsq(design[fitted], blocks[fitted], rcond=None)[0]
        residual = blocks - design @ trend
        fitted = valid & (np.abs(residual) <= 5 * np.median(np.abs(residual[valid])) + 1e-6)
    nearest = tuple(ndimage.distance_transform_edt(~valid, return_distances=False, return_indices=True))
    blocks, residual = blocks[nearest], residual[nearest]
    # Crossed differences cancel gradients and seams, which leaves the scatter of the estimates.
    crossed = np.diff(np.diff(np.where(valid, residual, np.nan), axis=0), axis=1) / 2
    scatter = 1.5 * float(
        np.nanmedian(np.abs(crossed)) if np.isfinite(crossed).any() else np.median(np.abs(residual[valid]))
    )
    smooth = ndimage.gaussian_filter(ndimage.median_filter(residual, 3, mode="mirror"), 0.6, mode="nearest")
    local_median = ndimage.median_filter(blocks, 3, mode="nearest")
    # A pattern that the trend cannot follow, but that several blocks share, is taken as it is.
    shared = valid & (np.abs(residual - smooth) > 3 * scatter) & (np.abs(blocks - local_median) < 2 * scatter)
    smooth = np.where(shared, residual, smooth)

    y, x = (CoarseGrid.nodes(pixels, samples.block_pixels // 2) for pixels in shape)
    in_blocks = np.meshgrid(y / samples.block_pixels - 0.5, x / samples.block_pixels - 0.5, indexing="ij")
    pattern = terms(y[:, None], x) @ trend + ndimage.map_coordinates(smooth, in_blocks, order=1, mode="nearest")
    return pattern, scatter
