"""The model of a source and its neighbours: an elliptical Gaussian for each, as the means see it.

Lengths are in widths (FWHM) of the common beam along its own axes, so that the beam is a circle. Positions are from
the listed position of the source. A covariance is (..., 3): xx, xy and yy.
"""

from dataclasses import dataclass

import numpy as np

# An array (source, slot) of these is the model. Slot 0 is the source, and its neighbours follow.
GAUSSIAN = np.dtype(
    [
        ("present", "?"),
        ("centre", "f8", 2),
        ("shape", "f8", 3),  # its own covariance, without the beam; 0 for a point
        ("listed_centre", "f8", 2),
        ("unlisted", "?"),  # it was found in the cubes
        ("has_size", "?"),  # the list gives its size, which may be 0
        ("trusted", "?"),  # that size is used unless the cubes contradict it
        ("refitted", "?"),  # its shape is fitted to the cubes
    ]
)
_LEAST_EXPONENT = -30  # numbers much nearer to 0 are slow to multiply


def packed(matrices: np.ndarray) -> np.ndarray:
    """Packs covariance matrices (..., 2, 2) as (..., 3): xx, xy and yy."""
    return matrices[..., [0, 0, 1], [0, 1, 1]]


def _determinant(covariance: np.ndarray) -> np.ndarray:
    return covariance[..., 0] * covariance[..., 2] - covariance[..., 1] ** 2


def _exponent(offsets: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The exponent of a Gaussian at offsets (..., 2), and its derivatives by x and y of the centre."""
    xx, xy, yy = np.moveaxis(covariance / _determinant(covariance)[..., None], -1, 0)
    x, y = offsets[..., 0], offsets[..., 1]
    by_x, by_y = yy * x - xy * y, xx * y - xy * x
    return -0.5 * (x * by_x + y * by_y), by_x, by_y


def gaussian(offsets: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Evaluates a Gaussian with a peak of 1, at offsets (..., 2)."""
    return np.exp(np.maximum(_exponent(offsets, covariance)[0], _LEAST_EXPONENT))


def bounded(covariance: np.ndarray, least: float, most: float = np.inf) -> np.ndarray:
    """Clips the variances of covariances along their principal axes.

    Args:
        covariance: (..., 3): xx, xy and yy.
        least, most: The bounds on each variance, in the same unit.

    Returns:
        (..., 3), with the same axes.
    """
    xx, xy, yy = np.moveaxis(covariance, -1, 0)
    mean, half = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    major, minor = np.clip(mean + half, least, most), np.clip(mean - half, least, most)
    mean, scale = (major + minor) / 2, (major - minor) / np.maximum(2 * half, 1e-12)
    return np.stack([mean + scale * (xx - yy) / 2, scale * xy, mean - scale * (xx - yy) / 2], -1)


def distance(gaussians: np.ndarray) -> np.ndarray:
    """Returns each Gaussian's distance (source, slot) from the source's listed position; infinite for empty slots."""
    return np.where(gaussians["present"], np.linalg.norm(gaussians["centre"], axis=-1), np.inf)


def without_empty_slots(gaussians: np.ndarray) -> np.ndarray:
    """Moves each source's Gaussians (source, slot) to the front, in order, and drops the slots that none needs."""
    order = np.argsort(~gaussians["present"], axis=1, kind="stable")
    return np.take_along_axis(gaussians, order[:, : gaussians["present"].sum(1).max(initial=1)], 1)


@dataclass(frozen=True)
class Layout:
    """Where each source's means lie, and how they see the sky: as a weighted sum of beams round each place."""

    places: np.ndarray  # (source, place, 2)
    psf: np.ndarray  # (source, 3): the covariance of a point source in the means
    beam: np.ndarray  # (source, 3): the covariance of one of those beams
    offsets: np.ndarray  # (source, beam, 2): the offsets of those beams from the place
    shares: np.ndarray  # (source, beam), with a sum of 1

    def __getitem__(self, sources: np.ndarray) -> "Layout":
        return Layout(*(part[sources] for part in vars(self).values()))

    def covariance(self, gaussians: np.ndarray) -> np.ndarray:
        """Returns the covariance (source, slot, 3) of each Gaussian as the means see it, in beam widths squared."""
        return self.psf[:, None] + gaussians["shape"]

    def slopes(self, gaussians: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Approximates the derivatives of ln `profiles` by x and by y of the centre, each (source, slot, place)."""
        offsets = self.places[:, None] - gaussians["centre"][:, :, None]
        return _exponent(offsets, self.covariance(gaussians)[:, :, None])[1:]

    def profiles(self, gaussians: np.ndarray, wanted: np.ndarray | bool = True) -> np.ndarray:
        """Computes the means (source, slot, place) of the `wanted` Gaussians for a peak of about 1; else 0."""
        source, _ = present = np.nonzero(gaussians["present"] & wanted)
        selected, offsets = gaussians[present], self.offsets[source]
        convolved = (self.beam[source] + selected["shape"])[:, None]
        # The exponent at a place plus an offset is the sum of theirs and of a cross term, so one product gives all.
        at_places, at_offsets = (
            _exponent(self.places[source] - selected["centre"][:, None], convolved),
            _exponent(offsets, convolved),
        )
        place_factors = np.stack([*at_places, np.ones_like(at_places[0])], -1, dtype=np.float32)
        offset_factors = np.stack([np.ones_like(at_offsets[0]), -offsets[..., 0], -offsets[..., 1], at_offsets[0]], 1)
        terms = place_factors @ offset_factors.astype(np.float32)
        np.exp(np.maximum(terms, _LEAST_EXPONENT, out=terms), out=terms)
        scale = np.sqrt(_determinant(self.psf[source] + selected["shape"])[:, None] / _determinant(convolved))
        profiles = np.zeros((*gaussians.shape, self.places.shape[1]))
        profiles[present] = (terms @ (scale * self.shares[source]).astype(np.float32)[..., None])[..., 0]
        return profiles

    def area_ratio(self, gaussians: np.ndarray) -> np.ndarray:
        """Returns each Gaussian's total flux over its peak in the means, (source, slot). It is at least 1."""
        return np.sqrt(_determinant(self.covariance(gaussians)) / _determinant(self.psf)[:, None]).clip(1)

    def at_centres(self, gaussians: np.ndarray) -> np.ndarray:
        """Evaluates each Gaussian, with a peak of 1, at the centre of every other: (source, slot, other slot)."""
        offsets = gaussians["centre"][:, None] - gaussians["centre"][:, :, None]
        return gaussian(offsets, self.covariance(gaussians)[:, :, None]) * _pairs(gaussians)

    def correlation(self, gaussians: np.ndarray) -> np.ndarray:
        """Computes the correlation between the images of each two Gaussians, as (source, slot, other slot)."""
        covariance = self.covariance(gaussians)
        summed, area = covariance[:, None] + covariance[:, :, None], np.sqrt(_determinant(covariance))
        scale = 2 * np.sqrt(area[:, None] * area[:, :, None] / _determinant(summed))
        offsets = gaussians["centre"][:, None] - gaussians["centre"][:, :, None]
        return scale * gaussian(offsets, summed) * _pairs(gaussians)


def _pairs(gaussians: np.ndarray) -> np.ndarray:
    """A mask (source, slot, other slot) of the pairs of different Gaussians that are both present."""
    present = gaussians["present"]
    return present[:, None] & present[:, :, None] & ~np.eye(present.shape[1], dtype=bool)
