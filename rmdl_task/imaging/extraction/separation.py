"""The flux of each source in each channel, solved together with its neighbours' and with the background.

There is one equation for each unknown, in which a weighted sum of the means equals that of the model. The source's
sum takes the means on the source itself, which is best in noise shaped like the beam. A neighbour's is weighted by
its image. Those of the background's surface take only the clear probes.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

from .gaussians import Layout, bounded, gaussian
from .ring import MIN_PROBES, QUADRATIC, Ring, mean_power, mix, shrunk_variance
from .sums import Channels

# Between places, the source's sum takes the nearest, through a Gaussian that is this wide (sigma, in beams) and is cut
# at this share of its peak. At a place it then takes no other.
_BETWEEN_PLACES, _LEAST_WEIGHT = 0.12, 0.05
_RIDGE = 1e-6  # it gives 0 to an empty slot, and to a slope that the probes cannot tell
_CHANNELS_AT_ONCE = 512  # of those that have their own blanks


@dataclass(frozen=True)
class Equations:
    """Arrays are (source, unknown, place), and the unknowns are the Gaussians' peaks and the surface's terms."""

    model: np.ndarray
    weight: np.ndarray
    probes: np.ndarray  # (source, place): those that give the background and the noise
    terms: np.ndarray  # (source): of the surface
    to_flux: np.ndarray  # (source): from the source's peak

    @classmethod
    def of(
        cls, ring: Ring, layout: Layout, gaussians: np.ndarray, usable: np.ndarray, probes: np.ndarray
    ) -> "Equations":
        """For a quadratic surface. `usable` and `probes` are (source, place): all that may be used, and the clear."""
        profiles, own = layout.profiles(gaussians), gaussians[:, :1]
        offsets = layout.places - layout.places[:, :1] - own["centre"]
        on_source = gaussian(offsets, bounded(own["shape"], 0) + _BETWEEN_PLACES**2 * np.array([1, 0, 1])) * usable
        on_source /= on_source.max(1, keepdims=True).clip(1e-300)
        on_source *= on_source > _LEAST_WEIGHT
        weight = np.concatenate([on_source[:, None] * 4, profiles[:, 1:]], 1) * (usable * ring.area)[:, None]
        surface = np.broadcast_to(ring.surface[:QUADRATIC], (len(own), QUADRATIC, len(ring.area)))
        # The means are scaled for a point source at the listed position, whose profile is not quite 1 at place 0.
        point = np.zeros_like(own)
        point["present"] = True
        to_flux = layout.area_ratio(own)[:, 0] * layout.profiles(point)[:, 0, 0]
        model, weight = np.concatenate([profiles, surface], 1), np.concatenate([weight, surface * probes[:, None]], 1)
        return cls(model, weight, probes, np.full(len(own), QUADRATIC), to_flux)

    def __getitem__(self, sources: np.ndarray) -> "Equations":
        return Equations(*(getattr(self, field.name)[sources] for field in fields(self)))

    def at(self, places: np.ndarray) -> "Equations":
        """With only these places (source, place)."""
        return replace(self, weight=self.weight * places[:, None], probes=self.probes & places)


class Solution:
    """The linear combinations of the means that solve the equations."""

    def __init__(self, ring: Ring, equations: Equations, subtract: bool) -> None:
        self.ring, self.model, self.probes = ring, equations.model, equations.probes
        slots, scale = self.model.shape[1] - QUADRATIC, equations.to_flux[:, None]
        weight = equations.weight * (np.arange(-slots, QUADRATIC) < equations.terms[:, None])[..., None]
        matrix = weight @ self.model.mT + _RIDGE * np.eye(weight.shape[1])
        self.unknowns = np.linalg.inv(matrix) @ weight  # (source, unknown, place)
        peaks = np.linalg.inv(matrix[:, :slots, :slots]) @ weight[:, :slots]
        # These three are (source, place): its flux without a background; its flux; and what its neighbours would add.
        self.unsubtracted = scale * peaks[:, 0]
        peaks = self.unknowns[:, :slots] if subtract else peaks
        self.flux = scale * peaks[:, 0]
        self.removed = scale * (matrix[:, :1, 1:slots] / matrix[:, :1, :1] @ peaks[:, 1:])[:, 0]
        self.has_ring = self.probes.sum(1) >= np.maximum(MIN_PROBES, 2 * equations.terms)

    def residual(self, values: np.ndarray, places: slice = slice(None)) -> np.ndarray:
        """Values (source, place, column) less their model, at these places."""
        return values[:, places] - mix(self.model[..., places].mT, mix(self.unknowns, values))

    def _correlated(self, combinations: np.ndarray, mixture: np.ndarray) -> np.ndarray:
        flat, kinds = combinations.reshape(-1, combinations.shape[-1]), self.ring.correlations
        return np.einsum("ksrp,sk->srp", (flat @ kinds).reshape(len(kinds), *combinations.shape), mixture)

    def variance_of(self, combination: np.ndarray, mixture: np.ndarray) -> np.ndarray:
        """(source): that of a combination (source, place) over that of one mean, in the noise of `noise_mixture`."""
        return (self._correlated(combination[:, None], mixture)[:, 0] * combination).sum(1)

    def noise_left(self, mixture: np.ndarray) -> np.ndarray:
        """(source): the share of the probes' variance that is left in their residuals."""
        correlated, model = self._correlated(self.unknowns, mixture), self.model * self.probes[:, None]
        taken = 2 * (correlated * model).sum((1, 2)) - (correlated @ self.unknowns.mT * (model @ model.mT)).sum((1, 2))
        return (1 - taken / self.probes.sum(1).clip(1)).clip(0.05)

    def dof(self, mixture: np.ndarray) -> np.ndarray:
        """(source): the degrees of freedom of the probes' variance, for real values."""
        return (self.probes.sum(1) * self.noise_left(mixture) / self.ring.probes_a_dof).clip(0.5)


@dataclass(frozen=True)
class Separated:
    """Arrays are (source, channel), with NaN for blanks."""

    flux: np.ndarray
    sigma: np.ndarray  # of I, Q or U
    removed: np.ndarray  # what the neighbours would have added to the flux
    probe_variance: np.ndarray  # of one mean, in I, Q or U


def _solve(solution: Solution, values: np.ndarray, mixture: np.ndarray, subtract: bool) -> list[np.ndarray]:
    """Flux, what was removed, and the variance of one mean: (source, channel) each. Then, as (source, 1), the
    variance of the flux over that, and the share of place 0 in it."""
    probes, parts = solution.ring.probes, 2 if np.iscomplexobj(values) else 1
    flux, removed = mix(np.stack([solution.flux, solution.removed], 1), values).swapaxes(0, 1)
    variance = mean_power(solution.residual(values, probes), solution.probes[:, probes])
    variance = variance / np.where(solution.has_ring, parts * solution.noise_left(mixture), np.nan)[:, None]
    flux[subtract & ~solution.has_ring] = np.nan
    return [flux, removed, variance, solution.variance_of(solution.flux, mixture)[:, None], solution.flux[:, :1] ** 2]


def separate(ring: Ring, equations: Equations, channels: Channels, mixture: np.ndarray, subtract: bool) -> Separated:
    """Solves the equations in each channel. `mixture` is that of `Ring.noise_mixture`."""
    usual = Solution(ring, equations.at(channels.usual), subtract)
    found = [np.array(part) for part in np.broadcast_arrays(*_solve(usual, channels.value, mixture, subtract))]
    # A channel in which other places are blank than usual is solved again, as if it were a source.
    odd = np.argwhere((channels.known != channels.usual[..., None]).any(1) & channels.seen)
    for source, channel in (
        odd[start : start + _CHANNELS_AT_ONCE].T for start in range(0, len(odd), _CHANNELS_AT_ONCE)
    ):
        own = Solution(ring, equations[source].at(channels.known[source, :, channel]), subtract)
        values = np.ascontiguousarray(channels.value[source, :, channel])[..., None]
        for whole, part in zip(found, _solve(own, values, mixture[source], subtract), strict=True):
            whole[source, channel] = part[:, 0]
    flux, removed, variance, gain, centre = found
    flux[~channels.seen] = np.nan
    variance = shrunk_variance(np.where(channels.seen, variance, np.nan), flux.itemsize / 4 * usual.dof(mixture))
    return Separated(flux, np.sqrt(variance * (gain + centre * (1 / channels.cover.clip(0.1) - 1))), removed, variance)
