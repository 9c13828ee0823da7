"""Choosing the Gaussians that describe each source and its neighbours, from the list and the sums over the band.

The list is the first model. Where it leaves a significant residual, two others compete: one moves and reshapes the
Gaussians, and one adds a point source. So a resolved source is split only if that fits much better.
"""

import numpy as np

from .aperture import CORE_BEAMS, OUTER_BEAMS, WEIGHT_SHARE
from .gaussians import GAUSSIAN, Layout, distance, without_empty_slots
from .image_fit import NEAR_BEAMS, Images, LinearFit, refined, shift
from .ring import QUADRATIC, Ring

# In beams. Closer than the first, an error of 0.01 beams in a position gives a source 2.5% of its neighbour.
_CLOSEST_LISTED, _CLOSEST_UNLISTED = 0.4, 0.5
_MOST_CORRELATION, _MOST_UNLISTED_CORRELATION = (
    16 ** -(beams**2 / (2 + 2 * WEIGHT_SHARE)) for beams in (0.95 * _CLOSEST_LISTED, _CLOSEST_UNLISTED)
)
_MOST_LISTED, _MOST_UNLISTED = 20, 3
_LEAST_SEEN = 0.1  # a neighbour is fitted only if it reaches this share of its peak at some place
# The square beam widths that hold one independent measure of a point source, in noise shaped like the beam.
_NOISE_AREA = 1.1331 / (1 / (1 + 2 * WEIGHT_SHARE) + 1 / (2 + 2 * WEIGHT_SHARE))
# Gains in chi^2 that noise gives under 1% of sources: for a new source, sought at many places and depths; for a shape;
# and for positions.
_SOURCE_CHI2, _SHAPE_CHI2, _SHIFT_CHI2 = 30.0, 12.0, 10.0
# How far a source may differ from a Gaussian, as a share of the peak. The first is a choice, with which a neighbour is
# found if it has 3% of the brightest flux. The second is used to refine positions.
_SEARCH_ERROR, _POSITION_FIT_ERROR = 0.005, 0.001
_INSIDE = 0.25  # of the peak of a listed, resolved source: anything within this contour is part of it
# The rest are choices. A source may be mixed if it is this many times larger than a point, and the list gives no size;
# if it is as wide as the ring; or if the fit misses by this share of its peak.
_EXTENDED_AREA, _LARGEST_AREA, _MISFIT_SHARE = 1.2, OUTER_BEAMS**2, 0.07
# What lies this far from a listed position may be another source. That counts for the source and for close neighbours.
_MISPLACED_BEAMS, _MISPLACED_REACH_BEAMS = 0.2, 1.2
# Unlisted neighbours with this share of its flux may be parts of it: one within the first contour, or two within the
# second. For a point, those lie at 0.9 and 1.2 beams.
_PART_SHARE, _PART_CONTOURS = 0.1, (0.17, 0.04)


def separable(layout: Layout, listed: np.ndarray, usable: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Chooses which listed Gaussians (source, slot), nearest first, can be fitted at the `usable` (source, place).

    Returns:
        The Gaussians to fit; a mask (source) of those with a neighbour too close to separate, whose flux stays in the
        source's; and the Gaussians that are hardly seen or too many.
    """
    slots, fitted, others = np.arange(listed.shape[1]), listed.copy(), listed.copy()
    highest = (layout.profiles(listed) * usable[:, None]).max(-1)
    seen = ((highest > _LEAST_SEEN) & (slots < _MOST_LISTED)) | (slots == 0)
    merged = (distance(listed) < _CLOSEST_LISTED) & (slots > 0)
    fitted["present"] &= seen & ~merged
    others["present"] &= ~seen
    return without_empty_slots(fitted), np.any(merged, axis=1), without_empty_slots(others)


def _without_needless_shapes(images: Images, gaussians: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """Makes each of the `tested` Gaussians (source, slot) a point, unless its shape fits better."""
    gaussians, tested = gaussians.copy(), tested & (distance(gaussians) < NEAR_BEAMS)
    for slot in np.flatnonzero(tested.any(0))[::-1]:
        sources = np.flatnonzero(tested[:, slot])
        extended, point = gaussians[sources], gaussians[sources]
        point["shape"][:, slot], point["refitted"][:, slot] = 0, False
        shaped = LinearFit(their_images := images[sources], extended)
        profiles = shaped.profiles.copy()
        profiles[:, slot] = their_images.layout.profiles(point[:, slot, None])[:, 0]
        delta_chi2 = LinearFit(their_images, point, profiles).chi2 - shaped.chi2
        trusted = extended["trusted"][:, slot] & ~extended["refitted"][:, slot]
        needless = delta_chi2 < np.where(trusted, -_SHAPE_CHI2, _SHAPE_CHI2)
        gaussians[sources[needless]] = point[needless]
    return gaussians


def _emission_power(values: np.ndarray) -> np.ndarray:
    """The sum of squares over the real images of (source, image, ...). Negative Stokes I is no emission."""
    return values[:, 0].clip(0) ** 2 + (values[:, 1:] ** 2).sum(1)


def _refined_and_pruned(images: Images, trial: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Refines a trial model and drops its insignificant parts. Returns it, and its chi^2 plus `_thresholds`."""
    trial, chi2 = refined(images, trial)
    pruned = _without_needless_shapes(images, trial, trial["refitted"])
    if trial["unlisted"].any():
        fit, layout = LinearFit(images, pruned), images.layout
        delta_chi2 = (_emission_power(fit.amplitude) / np.einsum("sii->si", fit.covariance))[:, : fit.slots]
        resolved = pruned["has_size"] & pruned["shape"].any(-1)
        inside = ((layout.at_centres(pruned) > _INSIDE) & resolved[..., None]).any(1)
        apart = (layout.correlation(pruned).max(1) < _MOST_UNLISTED_CORRELATION) & (distance(pruned) < OUTER_BEAMS)
        pruned["present"] &= ~pruned["unlisted"] | ((delta_chi2 > _SOURCE_CHI2) & apart & ~inside)
    if len(changed := np.flatnonzero((pruned != trial).any(1))):
        pruned[changed], chi2[changed] = refined(images[changed], pruned[changed])
    return pruned, chi2 + _thresholds(pruned)


def _thresholds(gaussians: np.ndarray) -> np.ndarray:
    """The penalty in chi^2 (source) for each model's unlisted sources and fitted shapes."""
    return ((_SOURCE_CHI2 * gaussians["unlisted"] + _SHAPE_CHI2 * gaussians["refitted"]) * gaussians["present"]).sum(1)


class _Residual:
    """The residual of a model, and how far one more point source or a wider Gaussian would lower chi^2."""

    def __init__(self, ring: Ring, images: Images, gaussians: np.ndarray) -> None:
        fit, root_weight = LinearFit(images, gaussians), images.root_weight
        self.score = fit.chi2 + _thresholds(gaussians)
        places = ring.places[ring.radius < NEAR_BEAMS]
        points = 16 ** -(((places[:, None] - ring.places) ** 2).sum(-1) / (1 + WEIGHT_SHARE)).clip(max=10)
        # The S/N of a point source at each of those places, beyond what the model can already fit.
        overlap = (fit.design * root_weight[:, None]) @ points.T
        norm_sq = (root_weight[:, None] ** 2 @ points.T**2)[:, 0] - (fit.covariance @ overlap * overlap).sum(1)
        snr = (fit.residual * root_weight[:, None]) @ points.T / np.sqrt(norm_sq.clip(0.01))[:, None]
        apart = np.linalg.norm(places[:, None] - gaussians["centre"][:, None], axis=-1) > 0.8 * _CLOSEST_UNLISTED
        delta_chi2 = _emission_power(snr) * (apart | ~gaussians["present"][:, None]).all(-1)
        self.best_place, self.wants_point = places[delta_chi2.argmax(1)], delta_chi2.max(1) > _SHAPE_CHI2

        wider = fit.unexplained(fit.design[:, : fit.slots] * np.square(images.layout.slopes(gaussians)).sum(0))
        amplitude = fit.amplitude[..., : fit.slots]
        near = distance(gaussians) < NEAR_BEAMS
        slope = (fit.residual @ wider.mT * amplitude).sum(1) * near
        delta_chi2 = slope**2 / ((wider**2).sum(-1) * (amplitude**2).sum(1)).clip(1e-9)
        # The shapes of a few are freed: the one that gains most by its size, and others that gain a tenth as much.
        self.reshaped = near & (
            delta_chi2 >= np.minimum(delta_chi2.max(1), np.maximum(_SHAPE_CHI2, delta_chi2.max(1) / 10))[:, None]
        )
        self.significant = ((snr**2).sum(1).max(1) > 0.8 * _SOURCE_CHI2) | (delta_chi2.max(1) > _SHAPE_CHI2)


def _improved(ring: Ring, images: Images, gaussians: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tries new shapes and one more source, in models whose last slot is empty. Also returns which changed."""
    residual = _Residual(ring, images, gaussians)
    best, score = gaussians.copy(), residual.score - _SHIFT_CHI2
    if len(sources := np.flatnonzero(residual.significant)):
        reshaped = gaussians[sources]
        reshaped["refitted"] |= residual.reshaped[sources]
        reshaped, trial_score = _refined_and_pruned(images[sources], reshaped)
        better = trial_score < score[sources]
        best[sources[better]], score[sources[better]] = reshaped[better], trial_score[better]
        unexplained = _Residual(ring, images[sources], reshaped).significant
        has_room = (gaussians["unlisted"] & gaussians["present"])[sources].sum(1) < _MOST_UNLISTED
        sources = sources[(unexplained | ~better) & has_room & residual.wants_point[sources]]
    if len(sources):
        added = gaussians[sources]
        added["present"][:, -1], added["unlisted"][:, -1] = True, True
        added["centre"][:, -1] = residual.best_place[sources]
        added, trial_score = _refined_and_pruned(images[sources], added)
        better = trial_score < score[sources]
        best[sources[better]] = added[better]
    return best, (best != gaussians).any(1)


def _may_be_mixed(images: Images, gaussians: np.ndarray) -> np.ndarray:
    """A mask (source) of those for which it is not known which emission is the source's own."""
    fit, layout = LinearFit(images, gaussians), images.layout
    area = layout.area_ratio(gaussians)
    mixed = area[:, 0] > np.where(gaussians["has_size"][:, 0], _LARGEST_AREA, _EXTENDED_AREA)
    mixed |= layout.correlation(gaussians)[:, 0].max(1) > _MOST_CORRELATION
    close = distance(gaussians) < _MISPLACED_REACH_BEAMS
    mixed |= (close & (shift(layout, gaussians) > _MISPLACED_BEAMS)).any(1)
    contour, source_profile = gaussians["unlisted"] * layout.at_centres(gaussians)[:, 0], fit.profiles[:, :1]
    source_weight = (source_profile[:, 0] * images.root_weight**2).sum(1)
    for part in (slice(1), slice(1, None)):  # Stokes I, and polarisation
        flux = np.linalg.norm(fit.amplitude[:, part, : fit.slots], axis=1) * area
        bright = flux > np.maximum(_PART_SHARE * flux[:, :1], _SHAPE_CHI2**0.5)
        for others, level in enumerate(_PART_CONTOURS):
            mixed |= (bright & (contour > level)).sum(1) > others
        misfit = (source_profile * fit.residual[:, part] ** 2).sum((1, 2)) - 2 * source_weight * fit.residual[
            :, part
        ].shape[1]
        mixed |= misfit > np.maximum(_SHAPE_CHI2, source_weight * (_MISFIT_SHARE * flux[:, 0] / area[:, 0]) ** 2)
    return mixed


def choose_gaussians(
    ring: Ring, layout: Layout, listed: np.ndarray, sums: np.ndarray, used: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Checks the listed shapes and positions against the cubes, and finds the neighbours that are not listed.

    Args:
        ring, layout: Where the means lie, and how they see the sky.
        listed: (source, slot) of `GAUSSIAN`, from `separable`.
        sums: (source, sum, place): complex, in units of the noise. Sum 0 is Stokes I.
        used: (source, place): a mask of the places to fit.

    Returns:
        The Gaussians (source, slot); and whether each source's flux may still be mixed with other emission.
    """
    exact = Images(layout, ring.surface[:QUADRATIC], np.sqrt(used * ring.area / _NOISE_AREA), sums)
    images = exact.with_model_error(_SEARCH_ERROR)
    gaussians, todo = _without_needless_shapes(images, listed, np.any(listed["shape"], axis=-1)), np.arange(len(listed))
    for _ in range(_MOST_UNLISTED + 2):
        gaussians = np.hstack([gaussians, np.zeros((len(gaussians), 1), GAUSSIAN)])
        gaussians[todo], changed = _improved(ring, images[todo], gaussians[todo])
        gaussians = without_empty_slots(gaussians)
        if not len(todo := todo[changed]):
            break
    # What a source takes from a bright neighbour depends on smaller shifts than the search can tell.
    if len(crowded := np.flatnonzero((distance(gaussians)[:, 1:] < CORE_BEAMS).any(1))):
        precise = exact[crowded].with_model_error(_POSITION_FIT_ERROR)
        moved, chi2 = refined(precise, gaussians[crowded])
        better = chi2 < LinearFit(precise, gaussians[crowded]).chi2 - 2 * _SHIFT_CHI2
        gaussians[crowded[better]] = moved[better]
    return gaussians, _may_be_mixed(images, gaussians) | (layout.area_ratio(listed)[:, 0] > _LARGEST_AREA)
