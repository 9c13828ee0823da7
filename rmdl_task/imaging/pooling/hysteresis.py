"""Hysteresis: a cell that is only just significant keeps its RM if a secure one nearby has the same.

Noise has the whole range of depths and every scale in which to imitate a lone patch, but only one resolution in which
to continue a known one.
"""

import numpy as np

from .lattice import Lattice
from .scales import WIDE

# A secure cell's S/N^2 is this far over the threshold's, which leaves a 200th of its false alarms. There are six
# scales, and each false cell would support a whole patch.
_SECURE_CHI2 = 10.6
_SAME_DEPTH = 0.75  # resolutions, over the widest kernel


def margin(lattice: Lattice) -> np.ndarray:
    """The cells along y and x, to either side, on which `unsupported` depends."""
    return np.round(WIDE * lattice.beam_cells).astype(int)


def unsupported(lattice: Lattice, depth: np.ndarray, snr: np.ndarray, threshold: float) -> np.ndarray:
    """Finds the cells (y, x) whose detection is marginal, and whose depth no secure cell nearby shares.

    `depth` (in resolutions, NaN for none) and `snr` are maps of the cells; `threshold` is the S/N of a detection.
    """
    reach, secure = margin(lattice), snr**2 >= threshold**2 + _SECURE_CHI2
    secure_depths = np.pad(np.where(secure, depth, np.nan), np.c_[reach, reach], constant_values=np.nan)
    lacks_support = np.isfinite(depth) & ~secure
    y, x = np.nonzero(lacks_support)
    for row, column in np.ndindex(*2 * reach + 1):
        if np.hypot(row / reach[0] - 1, column / reach[1] - 1) <= 1:
            supported = np.abs(secure_depths[y + row, x + column] - depth[y, x]) < _SAME_DEPTH
            lacks_support[y[supported], x[supported]] = False
            y, x = y[~supported], x[~supported]
    return lacks_support
