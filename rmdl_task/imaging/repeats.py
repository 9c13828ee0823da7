"""Rows of a table that are one source, as where tiles overlap; and how well their RMs agree."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from ..faraday.noise.median import median_variance
from .positions import unit_vectors

# A source at S/N 5 is placed to a tenth of a beam in each tile, and no finder parts two within half a beam.
_SAME_SOURCE_BEAMS = 0.4
_WITHOUT_A_BEAM_DEG = 2 / 3600  # the rounding of a typed position
_NEIGHBOURS = 6
_MEDIAN_ERROR = 1.17  # the relative error of an rms from the median of n squares, times the root of n


def group_repeats(position_deg: np.ndarray, beam_deg: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds the rows that lie at one position.

    Args:
        position_deg: (2, row): right ascension and declination, or NaN.
        beam_deg: (row): the FWHM of each row's beam, or NaN. Of two, the smaller counts.
        order: All the rows, from the best measured to the worst.

    Returns:
        Each row's group, counted from 1 in the order of the table; and whether it is the best of its group.
    """
    count, rows = len(order), np.flatnonzero(np.isfinite(position_deg).all(0))
    # Rows at exactly one position would crowd out the other neighbours.
    _, first, same = np.unique(position_deg[0, rows] + 1j * position_deg[1, rows], True, True)
    vectors, distinct = unit_vectors(*position_deg[:, rows[first]]), rows[first]
    reach_rad = np.radians(np.where(beam_deg > 0, _SAME_SOURCE_BEAMS * beam_deg, _WITHOUT_A_BEAM_DEG))[distinct]
    apart_rad, near = KDTree(vectors).query(vectors, _NEIGHBOURS, distance_upper_bound=reach_rad.max(initial=0))
    row, rank = np.nonzero(apart_rad < np.minimum(reach_rad[:, None], np.r_[reach_rad, 0][near]))
    pairs = np.r_[rows, distinct[row]], np.r_[distinct[same], distinct[near[row, rank]]]
    links = sparse.coo_array((np.ones(len(pairs[0])), pairs), (count, count))
    group = sparse.csgraph.connected_components(links, directed=False)[1]
    primary = np.zeros(count, bool)
    primary[order[np.unique(group[order], return_index=True)[1]]] = True
    return 1 + group.astype(np.int32), primary


@dataclass(frozen=True)
class Agreement:
    """The RM of each repeated row against that of its source's best row. Arrays are (repeat), in rad/m2."""

    rm: np.ndarray  # of the best row
    difference: np.ndarray
    error: np.ndarray  # of the difference

    @classmethod
    def of(cls, group: np.ndarray, primary: np.ndarray, rm: np.ndarray, error: np.ndarray) -> "Agreement":
        """Compares each repeat that has an RM with the best row of its group.

        Args:
            group, primary: (row), from `group_repeats`.
            rm, error: (row), in rad/m2; NaN without an RM.
        """
        best = np.zeros(1 + group.max(), int)
        best[group[primary]] = np.flatnonzero(primary)
        difference = rm - rm[best[group]]
        # A row that is merely listed twice tests nothing.
        rows = np.flatnonzero(np.isfinite(difference) & (np.abs(difference) > 1e-3 * error))
        return cls(rm[best[group[rows]]], difference[rows], np.hypot(error[rows], error[best[group[rows]]]))

    def __len__(self) -> int:
        return len(self.rm)

    @property
    def scatter(self) -> tuple[float, float]:
        """The robust rms of the differences over their errors, and its 1-sigma error. It is 1 for correct errors."""
        variance = float(median_variance((self.difference / self.error) ** 2, dof=1))
        return variance**0.5, _MEDIAN_ERROR / len(self) ** 0.5

    @property
    def outlying_share(self) -> float:
        """The share of the repeats that differ by over 3 sigma."""
        return float(np.mean(np.abs(self.difference) > 3 * self.error))
