"""Which sources calibrate a field: those that are bright in Stokes I, compact, separate and spread over it."""

import numpy as np
from scipy import ndimage

from ...faraday.noise.median import median_variance
from ..positions import has_no_better_neighbour

LEAST_SNR = 50.0  # of Stokes I over the noise of Q and U: 2% of leakage is then 1 sigma
MOST_CALIBRATORS = 500  # enough for about 0.01%
_CELLS_A_SIDE = 8  # the brightest of each cell are taken first, so that the edges of the field have some
_LEAST_PEAK_SIGMA = 8.0  # in the image in which they are sought, which holds only a few channels
# The most of its peak that a compact source has at each radius, in beams. A point source has 6% at one beam and nothing
# beyond; the first limit passes sources 1.3 beams wide.
_MOST_AT_RADIUS = {1.0: 0.22, 1.5: 0.1, 2.0: 0.1}
_LEAST_AT_HALF_A_BEAM = 0.25  # a point source has 0.5, and a bad pixel nothing
_DIRECTIONS = np.exp(2j * np.pi * np.arange(12) / 12)


def compact_peaks(image: np.ndarray, beam_covariance_pixels2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds the point-like sources of a Stokes I image that have no bright neighbour within 2 beams.

    Args:
        image: (y, x), in any unit, with NaN for blanks.
        beam_covariance_pixels2: (2, 2), along x and y.

    Returns:
        Their positions (source, 2) as x and y in pixels, and their peak values.
    """
    thinned = image[:: 1 + len(image) // 200, :: 1 + image.shape[1] // 200].ravel()
    threshold = _LEAST_PEAK_SIGMA * median_variance(thinned**2, dof=1) ** 0.5
    y, x = (place + 1 for place in np.nonzero(image[1:-1, 1:-1] > threshold))
    for dy, dx in ((0, 1), (1, 0), (1, 1), (1, -1)):
        highest = (image[y, x] > image[y + dy, x + dx]) & (image[y, x] >= image[y - dy, x - dx])
        y, x = y[highest], x[highest]
    peak = image[y, x]
    # The top of a parabola along each axis.
    before, after = np.stack([image[y, x - 1], image[y - 1, x]]), np.stack([image[y, x + 1], image[y + 1, x]])
    centre = np.stack([x, y]) + (after - before) / (2 * (2 * peak - before - after))
    one_beam = np.linalg.cholesky(8 * np.log(2) * beam_covariance_pixels2) @ [_DIRECTIONS.real, _DIRECTIONS.imag]

    def share_at(radius_beams: float) -> np.ndarray:
        places = centre[..., None] + radius_beams * one_beam[:, None]
        return ndimage.map_coordinates(image, places[::-1], order=1, cval=np.nan) / peak[:, None]

    for radius_beams, most in _MOST_AT_RADIUS.items():
        compact = (share_at(radius_beams) < most).all(1)
        centre, peak = centre[:, compact], peak[compact]
    beam_shaped = (share_at(0.5) > _LEAST_AT_HALF_A_BEAM).all(1)
    return centre[:, beam_shaped].T, peak[beam_shaped]


def choose_calibrators(position: np.ndarray, brightness: np.ndarray, least_apart: float) -> np.ndarray:
    """Chooses up to `MOST_CALIBRATORS` bright sources that are spread over the field.

    Args:
        position: (source): x + iy in a flat projection.
        brightness: (source), in any unit.
        least_apart: A distance in the unit of `position`. Of sources this near each other only the brightest is taken.
            They may be one source, measured several times, whose polarisation is no more random than leakage.

    Returns:
        Their indices, ascending.
    """
    order = np.argsort(-brightness, kind="stable")
    order = order[np.sort(np.unique(position[order], return_index=True)[1])]
    points = np.c_[position.real, position.imag][order]
    if len(order) < 2:
        return order
    alone = has_no_better_neighbour(points, least_apart)
    order, points = order[alone], points[alone]
    column, row = (_CELLS_A_SIDE * (points - points.min(0)) / (1.001 * np.ptp(points) + 1e-30)).astype(int).T
    cells = row * _CELLS_A_SIDE + column
    # Each source's rank by brightness within its cell.
    by_cell, rank = np.argsort(cells, kind="stable"), np.empty(len(cells), int)
    rank[by_cell] = np.arange(len(cells)) - np.searchsorted(cells[by_cell], cells[by_cell])
    return np.sort(order[np.argsort(rank, kind="stable")[:MOST_CALIBRATORS]])
