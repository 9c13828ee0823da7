"""The noise of every voxel.

The model is sigma = sigma_channel * exp(level(x, y) + tilt(x, y) * freq_term_channel). The tilt lets the noise rise
faster at high frequencies, as it does under a primary-beam correction.
"""

from dataclasses import dataclass, replace

import numpy as np

from ...faraday.noise.covariance import INDEPENDENT, ChannelCovariance
from ..coarse_grid import CoarseGrid


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """The rms of Q or U by channel and pixel, in the unit of the samples that it was measured on."""

    channel: np.ndarray  # the rms where level and tilt are 0; NaN for a channel that is not used
    freq_term: np.ndarray  # (channel): the square of the frequency over the mean one, less its median
    shape: CoarseGrid | None = None  # level and tilt, with two nodes a block
    patches: np.ndarray | None = None  # (channel, block row, block column): a further factor for local interference
    covariance: ChannelCovariance = INDEPENDENT
    has_jumps: bool = False  # whether the blocks differ so much that `seams` should be measured
    is_filled: bool = False  # whether emission had to be taken out of much of the field
    seams: CoarseGrid | None = None  # with a node a beam: what is added to the level where it is not smooth

    def select(self, channels: np.ndarray) -> "NoiseModel":
        """Keeps these channels, which are given as indices or a mask."""
        patches = None if self.patches is None else self.patches[channels]
        return replace(self, channel=self.channel[channels], freq_term=self.freq_term[channels], patches=patches)

    def relative(self, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        """Computes the rms divided by `channel`, at all crossings of some rows and columns.

        Args:
            ys, xs: (row) and (column): pixels of the whole image.

        Returns:
            (channel or 1, row, column).
        """
        if self.shape is None:
            return np.ones((1, len(ys), len(xs)), np.float32)
        level, tilt = self.shape.at(ys, xs)
        if self.seams is not None:
            level = level + self.seams.at(ys, xs)
        relative = np.exp(level + tilt * self.freq_term[:, None, None] if self.shape.values[1].any() else level[None])
        if self.patches is None:
            return relative
        block = 2 * self.shape.step
        return relative * self.patches.take(ys // block, 1).take(xs // block, 2)

    def sigma_at(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Computes the rms at single pixels. It is meant for pixels that lie on few rows and columns.

        Args:
            y, x: (pixel), in the whole image.

        Returns:
            (channel, pixel).
        """
        (ys, row), (xs, column) = (np.unique(pixels, return_inverse=True) for pixels in (y, x))
        return self.channel[:, None] * self.relative(ys, xs)[:, row, column]
