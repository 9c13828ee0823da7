"""The smooth Galactic RM between the sources of an RM catalogue, with its uncertainty, by local kriging.

A catalogued RM is the foreground, plus an extragalactic part that is independent for each source, plus its error.
The foreground's structure function is a power law of the separation. Its slope, and the scatter of the extragalactic
part, are fitted to the whole catalogue. Its amplitude changes by orders of magnitude over the sky, so at each position
it is averaged over what the nearest sources allow, with the amplitudes of the whole catalogue as the prior.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import optimize, special
from scipy.spatial import KDTree

from ..faraday.noise.median import median_variance
from .positions import has_no_better_neighbour

_MIN_SOURCES = 8
_NEIGHBOURS = 40  # a flat foreground is then known to a sixth of the extragalactic scatter
# A source's own entry may come from a survey with a beam of 45 arcsec, and its other lobe shares its surroundings.
SAME_SOURCE_RAD = np.radians(1 / 60)
_REPEAT_RAD = np.radians(20 / 3600)  # entries this near each other are one source, from several surveys or tiles
_REACH_RAD = np.radians(10.0)  # no value is given farther than this from every source
_SLOPES = (0.4, 0.7, 1.0, 1.3, 1.6)  # observed ones run from about 0.3 to Kolmogorov's 5/3
_USUAL_SLOPE, _SLOPE_SPREAD = 1.0, 0.25  # a prior, for a foreground that is too weak to show its slope
# The range searched for the extragalactic scatter. It is about 1.5 at 150 MHz, 7 at 1.4 GHz, and more in clusters.
_EXTRAGALACTIC_RADM2 = (0.5, 100.0)
# The foreground's variance across a neighbourhood, over that of one source, as powers of 2; and their possible priors.
_OCTAVES = np.arange(-5.0, 15)
_AMPLITUDE_PRIORS = np.concatenate(
    [special.softmax(-0.5 * ((_OCTAVES - _OCTAVES[:, None]) / width) ** 2, 1) for width in (0.7, 1.5, 3, 6)]
)
_UNUSUAL_SHARE = 0.01  # of the prior, spread over all amplitudes: for an H II region or a cluster
_OUTLIER_NEIGHBOURS, _OUTLIER_SIGMA = 16, 3.5
_FITTED_NEIGHBOURHOODS, _POSITIONS_AT_ONCE = 80, 2000


@dataclass(frozen=True, eq=False)
class KrigedSky:
    """A catalogue of RMs with the fitted statistics of its foreground. `rm_radm2` and `variance` are (source)."""

    tree: KDTree
    rm_radm2: np.ndarray
    variance: np.ndarray  # of the measurement; for an outlier, its squared distance from its neighbours' median
    slope: float = 1.0
    extragalactic_radm2: float = 7.0
    amplitude_prior: np.ndarray = field(default_factory=lambda: np.ones(len(_OCTAVES)))

    @classmethod
    def fit(cls, vectors: np.ndarray, rm_radm2: np.ndarray, error_radm2: np.ndarray) -> "KrigedSky":
        """Fits the foreground's statistics to a catalogue.

        Args:
            vectors: (source, 3), from `unit_vectors`.
            rm_radm2, error_radm2: (source): the RMs and their 1-sigma errors.

        Raises:
            ValueError: If there are too few sources.
        """
        # The entries of one source share its extragalactic RM, so only the best is kept.
        order = np.argsort(error_radm2, kind="stable")
        kept = np.sort(order[has_no_better_neighbour(vectors[order], _REPEAT_RAD)])
        if len(kept) < _MIN_SOURCES:
            raise ValueError(f"it has RMs with errors for {len(kept)} sources, and at least {_MIN_SOURCES} are needed")
        vectors, rm_radm2, error_radm2 = vectors[kept], rm_radm2[kept], error_radm2[kept]
        tree = KDTree(vectors)
        neighbour_rms = rm_radm2[tree.query(vectors, min(len(vectors), _OUTLIER_NEIGHBOURS + 1))[1][:, 1:]]
        median = np.median(neighbour_rms, 1)
        offset_sq, neighbour_variance = (
            (rm_radm2 - median) ** 2,
            median_variance((neighbour_rms - median[:, None]) ** 2, dof=1),
        )
        # Catalogues hold false detections, n pi ambiguities, and sources with large RMs of their own.
        outlier = offset_sq > _OUTLIER_SIGMA**2 * (neighbour_variance + error_radm2**2)
        sky = cls(tree, rm_radm2, np.where(outlier, offset_sq, error_radm2**2))
        # The tree's order spreads them over the sky. Each source is in a few neighbourhoods at most.
        centres = vectors[tree.indices[:: max(_NEIGHBOURS // 4, len(vectors) // _FITTED_NEIGHBOURHOODS)]]
        return max((sky._with_slope(slope, centres) for slope in _SLOPES), key=lambda fitted: fitted[0])[1]

    def _with_slope(self, slope: float, centres: np.ndarray) -> tuple[float, "KrigedSky"]:
        """Returns the log posterior of this slope in the neighbourhoods of `centres`, and its likeliest sky."""

        def trial(ln_scatter: float) -> tuple[float, KrigedSky]:
            sky = replace(self, slope=slope, extragalactic_radm2=float(np.exp(ln_scatter)))
            ln_likelihood, priors = sky._krige(centres, 0.0)[2], _AMPLITUDE_PRIORS + _UNUSUAL_SHARE / len(_OCTAVES)
            by_prior = special.logsumexp(ln_likelihood[:, None] + np.log(priors), 2).sum(0)
            # Neighbourhoods overlap, so they count for less. A small catalogue then keeps a wide prior.
            by_prior *= min(1, self.tree.n / (_NEIGHBOURS * len(centres)))
            ln_posterior = by_prior.max() - 0.5 * ((slope - _USUAL_SLOPE) / _SLOPE_SPREAD) ** 2
            return ln_posterior, replace(sky, amplitude_prior=special.softmax(by_prior) @ priors)

        bounds, options = np.log(_EXTRAGALACTIC_RADM2), {"xatol": 0.05}
        return trial(optimize.minimize_scalar(lambda x: -trial(x)[0], bounds=bounds, options=options).x)

    def _krige(self, targets: np.ndarray, left_out_rad: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the foreground, its variance and the neighbours' log likelihood, each (target, amplitude)."""
        distance, near = self.tree.query(targets, min(_NEIGHBOURS, self.tree.n))
        rm, offsets = self.rm_radm2[near], self.tree.data[near] - targets[:, None]
        source_variance = self.variance[near] + self.extragalactic_radm2**2
        weight = (distance >= left_out_rad) * source_variance**-0.5
        # The covariance of the foreground's differences from its value at the target, per unit amplitude.
        radius = np.maximum(distance[:, -1:], SAME_SOURCE_RAD)
        apart_sq = distance[:, :, None] ** 2 + distance[:, None] ** 2 - 2 * offsets @ offsets.mT
        to_target = (distance / radius) ** self.slope
        between = (apart_sq.clip(0) / radius[..., None] ** 2) ** (self.slope / 2)
        covariance = (to_target[:, :, None] + to_target[:, None] - between) / 2
        eigenvalues, modes = np.linalg.eigh(covariance * weight[:, :, None] * weight[:, None])
        ones, data = ((values[:, None] @ modes) for values in (weight, weight * (rm - np.median(rm, 1)[:, None])))
        # The value at the target is then the generalised least-squares mean: (target, amplitude).
        amplitude = np.median(source_variance, 1)[:, None, None] * 2 ** _OCTAVES[:, None]
        inverse = 1 / (1 + amplitude * eigenvalues.clip(0)[:, None])
        information = (inverse * ones**2).sum(2) + 1e-30
        mean = (inverse * ones * data).sum(2) / information
        chi2 = (inverse * data**2).sum(2) - information * mean**2
        ln_likelihood = 0.5 * (np.log(inverse / source_variance[:, None]).sum(2) - np.log(information) - chi2)
        known = (distance[:, 0] < _REACH_RAD) & ((weight > 0).sum(1) >= _MIN_SOURCES // 2)
        return mean + np.where(known, np.median(rm, 1), np.nan)[:, None], 1 / information, ln_likelihood

    def spacing_rad(self, target: np.ndarray) -> float:
        """The side of the square that each source has to itself, around one target (3)."""
        count = min(_NEIGHBOURS, self.tree.n)
        return float(self.tree.query(target, [count])[0][0] * (np.pi / count) ** 0.5)

    def at(self, targets: np.ndarray, left_out_rad: float = SAME_SOURCE_RAD) -> np.ndarray:
        """Interpolates the foreground.

        Args:
            targets: (target, 3), as `unit_vectors` gives them. They may be NaN.
            left_out_rad: Sources this near a target are left out, so that none is its own foreground.

        Returns:
            (2, target): the RM and its 1-sigma error in rad/m2; NaN far from every source.
        """
        foreground, valid = np.full((2, len(targets)), np.nan), np.flatnonzero(np.isfinite(targets).all(1))
        for chunk in (valid[start : start + _POSITIONS_AT_ONCE] for start in range(0, len(valid), _POSITIONS_AT_ONCE)):
            rm, variance, ln_likelihood = self._krige(targets[chunk], left_out_rad)
            posterior = special.softmax(ln_likelihood + np.log(self.amplitude_prior), 1)
            mean = (posterior * rm).sum(1)
            foreground[:, chunk] = mean, (posterior * (variance + (rm - mean[:, None]) ** 2)).sum(1) ** 0.5
        return foreground
