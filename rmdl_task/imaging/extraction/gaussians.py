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


def _determinant(covariance: np.ndarray) -> np.ndarray:
    return covariance[..., 0] * covariance[..., 2] - covariance[..., 1] ** 2


def profile(offsets: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A Gaussian of peak 1 at offsets (..., 2); and the derivatives of its logarithm by its centre's x and y."""
    xx, xy, yy = np.moveaxis(covariance / _determinant(covariance)[..., None], -1, 0)
    x, y = offsets[..., 0], offsets[..., 1]
    by_x, by_y = yy * x - xy * y, xx * y - xy * x
    return np.exp(np.maximum(-0.5 * (x * by_x + y * by_y), -30)), by_x, by_y


def bounded(covariance: np.ndarray, least: float, most: float = np.inf) -> np.ndarray:
    """With the variances along its own two axes kept within these bounds."""
    xx, xy, yy = np.moveaxis(covariance, -1, 0)
    mean, half = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    major, minor = np.clip(mean + half, least, most), np.clip(mean - half, least, most)
    mean, scale = (major + minor) / 2, (major - minor) / np.maximum(2 * half, 1e-12)
    return np.stack([mean + scale * (xx - yy) / 2, scale * xy, mean - scale * (xx - yy) / 2], -1)


def distance(gaussians: np.ndarray) -> np.ndarray:
    """(source, slot): from the source's listed position; infinite for empty slots."""
    return np.where(gaussians["present"], np.linalg.norm(gaussians["centre"], axis=-1), np.inf)


def without_empty_slots(gaussians: np.ndarray) -> np.ndarray:
    """Each source's Gaussians keep their order, in as few slots as will hold them."""
    order = np.argsort(~gaussians["present"], axis=1, kind="stable")
    return np.take_along_axis(gaussians, order[:, : gaussians["present"].sum(1).max()], 1)


@dataclass(frozen=True)
class Layout:
    """Where each source's means lie, and how sharp they are."""

    places: np.ndarray  # (source, place, 2)
    psf: np.ndarray  # (source, 3): the covariance of a point source in them

    def __getitem__(self, sources: np.ndarray) -> "Layout":
        return Layout(self.places[sources], self.psf[sources])

    def covariance(self, gaussians: np.ndarray) -> np.ndarray:
        """(source, slot, 3): of each, as the means see it."""
        return self.psf[:, None] + gaussians["shape"]

    def profiles(self, gaussians: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(source, slot, place) each: `profile` at the places, which is 0 for empty slots."""
        offsets = self.places[:, None] - gaussians["centre"][:, :, None]
        values, by_x, by_y = profile(offsets, self.covariance(gaussians)[:, :, None])
        return values * gaussians["present"][..., None], by_x, by_y

    def area_ratio(self, gaussians: np.ndarray) -> np.ndarray:
        """(source, slot): the total flux of each over its peak in the means, which is at least 1."""
        return np.sqrt(_determinant(self.covariance(gaussians)) / _determinant(self.psf)[:, None]).clip(1)

    def at_centres(self, gaussians: np.ndarray) -> np.ndarray:
        """(source, slot, other slot): the value of each at the centre of each other one, for a peak of 1."""
        offsets = gaussians["centre"][:, None] - gaussians["centre"][:, :, None]
        return profile(offsets, self.covariance(gaussians)[:, :, None])[0] * _pairs(gaussians)

    def likeness(self, gaussians: np.ndarray) -> np.ndarray:
        """(source, slot, other slot): the correlation of their images, from 0 to 1 for two that are the same."""
        own = self.covariance(gaussians)
        both, area = own[:, None] + own[:, :, None], np.sqrt(_determinant(own))
        scale = 2 * np.sqrt(area[:, None] * area[:, :, None] / _determinant(both))
        offsets = gaussians["centre"][:, None] - gaussians["centre"][:, :, None]
        return scale * profile(offsets, both)[0] * _pairs(gaussians)


def _pairs(gaussians: np.ndarray) -> np.ndarray:
    present = gaussians["present"]
    return present[:, None] & present[:, :, None] & ~np.eye(present.shape[1], dtype=bool)
