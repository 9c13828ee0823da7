"""The peaks of connected groups of detected pixels."""

from collections.abc import Iterable

import numpy as np
from scipy import ndimage, sparse

from ..faraday.band import Band

FALSE_ROWS = 0.2  # so that four catalogues in five have none


def catalogue_threshold(band: Band, phi_max_radm2: float, pixels: int, beam_area_pixels: float | None) -> float:
    """Computes the S/N that noise exceeds in `FALSE_ROWS` islands of a field.

    A field has the crossings of one spectrum times (S/N^2 - 3) 4 ln 2 / pi for each beam area: its Euler characteristic
    (Worsley 1994).

    Args:
        band: The channels and their noise.
        phi_max_radm2: The largest depth that is searched.
        pixels: The number of pixels in the field.
        beam_area_pixels: The product of the beam's two FWHMs. With None, each pixel is independent.
    """
    snr = 6.0
    for _ in range(3):
        trials_per_pixel = (
            min(1.0, (snr**2 - 3) * 4 * np.log(2) / np.pi / beam_area_pixels) if beam_area_pixels else 1.0
        )
        snr = band.false_alarm_snr(phi_max_radm2, FALSE_ROWS / max(1.0, trials_per_pixel * pixels))
    return round(snr, 2)


def island_peaks(strips: Iterable[np.ndarray], threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Finds the peak of each island of pixels at or above a threshold.

    Args:
        strips: The consecutive (y, x) strips of a map of S/N. They are labelled one at a time, so any map fits in
            memory.
        threshold: In S/N.

    Returns:
        The pixels y and x, each (island), brightest first.
    """
    pieces, links = [], [np.zeros((2, 0), int)]
    count, first_row, last_row_before = 0, 0, np.zeros(0, int)
    for snr in strips:
        labels, islands = ndimage.label(snr >= threshold, np.ones((3, 3)))
        y, x = np.nonzero(labels)
        label = labels[y, x]
        order = np.lexsort((-snr[y, x], label))
        best = order[np.searchsorted(label[order], np.arange(1, islands + 1))]
        pieces.append(np.stack([y[best] + first_row, x[best], snr[y[best], x[best]]]))
        first, last = (np.where(row > 0, row + count, 0) for row in (labels[0], labels[-1]))
        for shift in range(3) if first_row else ():
            pairs = np.stack([first, last_row_before[shift : shift + len(first)]])
            links.append(pairs[:, (pairs > 0).all(0)] - 1)
        count, first_row, last_row_before = count + islands, first_row + len(snr), np.pad(last, 1)
    y, x, snr = np.concatenate(pieces, 1)
    joined = np.concatenate(links, 1)
    island = sparse.csgraph.connected_components(
        sparse.coo_array((np.ones(joined.shape[1]), joined), (count, count)), False
    )[1]
    order = np.argsort(-snr, kind="stable")
    peaks = order[np.sort(np.unique(island[order], return_index=True)[1])]
    return y[peaks].astype(int), x[peaks].astype(int)
