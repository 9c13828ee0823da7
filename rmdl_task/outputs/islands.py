"""The peaks of connected groups of detected pixels."""

import numpy as np
from scipy import ndimage, sparse

from ..faraday.band import Band
from .maps import Maps

FALSE_ROWS = 0.2  # so that four catalogues in five have none


def catalogue_threshold(band: Band, phi_max_radm2: float, pixels: int, beam_area_pixels: float | None) -> float:
    """The S/N that noise exceeds in `FALSE_ROWS` islands of a field. Without a beam, each pixel is independent.

    `beam_area_pixels` is the product of the beam's two FWHMs. A field has the crossings of one spectrum times
    (S/N^2 - 3) 4 ln 2 / pi for each such area: its Euler characteristic (Worsley 1994).
    """
    snr = 6.0
    for _ in range(3):
        each = min(1.0, (snr**2 - 3) * 4 * np.log(2) / np.pi / beam_area_pixels) if beam_area_pixels else 1.0
        snr = band.false_alarm_snr(phi_max_radm2, FALSE_ROWS / max(1.0, each * pixels))
    return round(snr, 2)


def island_peaks(maps: Maps, threshold: float, min_pixels: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """y and x, brightest first. Strips are labelled one at a time and then joined, so any map fits in memory."""
    pieces, links = [], [np.zeros((2, 0), int)]
    count, above = 0, np.zeros(maps.shape[1] + 2, int)
    for ys in maps.strips():
        snr = maps.read("snr", ys)
        labels, found = ndimage.label(snr >= threshold, np.ones((3, 3)))
        y, x = np.nonzero(labels)
        label = labels[y, x]
        order = np.lexsort((-snr[y, x], label))
        best = order[np.searchsorted(label[order], np.arange(1, found + 1))]
        pieces.append(np.stack([y[best] + ys.start, x[best], snr[y[best], x[best]], np.bincount(label)[1:]]))
        first, last = (np.where(row > 0, row + count, 0) for row in (labels[0], labels[-1]))
        for shift in range(3):
            pairs = np.stack([first, above[shift : shift + len(first)]])
            links.append(pairs[:, (pairs > 0).all(0)] - 1)
        count, above = count + found, np.pad(last, 1)
    y, x, snr, size = np.concatenate(pieces, 1)
    joined = np.concatenate(links, 1)
    island = sparse.csgraph.connected_components(
        sparse.coo_array((np.ones(joined.shape[1]), joined), (count, count)), False
    )[1]
    order = np.argsort(-snr, kind="stable")
    peaks = order[np.sort(np.unique(island[order], return_index=True)[1])]
    peaks = peaks[np.bincount(island, size)[island[peaks]] >= min_pixels]
    return y[peaks].astype(int), x[peaks].astype(int)
