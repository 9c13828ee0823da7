"""The flux of each source in each channel, solved together with its neighbours' and with the background.

There is one equation for each unknown, in which a weighted sum of the means equals that of the model. The source's
sum takes the means on the source itself, which is best in noise shaped like the beam. A neighbour's is weighted by
its image. Those of the background's surface take only the clear probes.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

from .gaussians import Layout, bounded, gaussian
from .ring import MIN_PROBES, PLANE, QUADRATIC, Ring, mean_power, mix, shrunk_variance
from .sums import Channels

# A source that lies between places is interpolated with a Gaussian of this sigma, in beams, which is cut at this share
# of its peak. A source that lies on a place then takes no other.
_BETWEEN_PLACES, _LEAST_WEIGHT = 0.12, 0.05
_RIDGE = 1e-6  # it gives 0 to an empty slot, and to a slope that the probes cannot tell
_LEAST_NOISE_LEFT = 2.5  # in probes, for the noise to be measured; a plane through 8 leaves about 4
_CHANNELS_AT_ONCE = 256  # of the channels that must be solved by themselves


@dataclass(frozen=True)
class Equations:
    """The linear equations of each source. Arrays are (source, unknown, place).

    The unknowns are the Gaussians' peaks, and then the surface's terms.
    """

    model: np.ndarray
    weight: np.ndarray
    probes: np.ndarray  # (source, place): those that give the background and the noise
    terms: np.ndarray  # (source): the number of terms of the surface
    to_flux: np.ndarray  # (source): the factor from the source's peak to its total flux

    @classmethod
    def of(
        cls, ring: Ring, layout: Layout, gaussians: np.ndarray, usable: np.ndarray, probes: np.ndarray
    ) -> "Equations":
        """Builds them for a plane background. The masks `usable` and `probes` (the clear ones) are (source, place)."""
        profiles, target = layout.profiles(gaussians), gaussians[:, :1]
        offsets = layout.places - layout.places[:, :1] - target["centre"]
        on_source = gaussian(offsets, bounded(target["shape"], 0) + _BETWEEN_PLACES**2 * np.array([1, 0, 1])) * usable
        on_source /= on_source.max(1, keepdims=True).clip(1e-300)
        on_source *= on_source > _LEAST_WEIGHT
        weight = np.concatenate([on_source[:, None] * 4, profiles[:, 1:]], 1) * (usable * ring.area)[:, None]
        surface = np.broadcast_to(ring.surface[:QUADRATIC], (len(target), QUADRATIC, len(ring.area)))
        # The means are scaled for a point source at the listed position, whose profile is not quite 1 at place 0.
        point = np.zeros_like(target)
        point["present"] = True
        to_flux = layout.area_ratio(target)[:, 0] * layout.profiles(point)[:, 0, 0]
        model, weight = np.concatenate([profiles, surface], 1), np.concatenate([weight, surface * probes[:, None]], 1)
        return cls(model, weight, probes, np.full(len(target), PLANE), to_flux)

    def __getitem__(self, sources: np.ndarray) -> "Equations":
        return Equations(*(getattr(self, field.name)[sources] for field in fields(self)))

    def at(self, places: np.ndarray) -> "Equations":
        """Keeps only the places in this mask (source, place)."""
        return replace(self, weight=self.weight * places[:, None], probes=self.probes & places)


class Solution:
    """The linear combinations of the means that solve the equations."""

    def __init__(self, ring: Ring, equations: Equations, subtract: bool) -> None:
        self.ring, self.model, self.probes, self.terms = ring, equations.model, equations.probes, equations.terms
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

    def residual(self, values: np.ndarray, places: slice = slice(None)) -> np.ndarray:
        """Subtracts the fitted model from values (source, place, column), at these places."""
        return values[:, places] - mix(self.model[..., places].mT, mix(self.unknowns, values))

    def noise_left_at_probes(self, correlation: np.ndarray) -> np.ndarray:
        """Returns the variance of each probe's residual over that of a mean, (source, probe).

        `correlation` is that of the noise, ([source,] place, place). Little is left at a probe that alone gives a
        neighbour's flux.
        """
        probes = self.ring.probes
        correlated, model = self.unknowns @ correlation, self.model[..., probes]
        return 1 - ((2 * correlated[..., probes] - correlated @ self.unknowns.mT @ model) * model).sum(1)

    def noise_left(self, correlation: np.ndarray) -> np.ndarray:
        """Returns the mean (source) of `noise_left_at_probes` over the probes that are used."""
        used = self.probes[:, self.ring.probes]
        return ((self.noise_left_at_probes(correlation) * used).sum(1) / used.sum(1).clip(1)).clip(1e-6)

    def dof(self, noise_left: np.ndarray) -> np.ndarray:
        """Returns the degrees of freedom (source) of the probes' variance, for real values."""
        return (self.probes.sum(1) * noise_left / self.ring.probes_per_dof).clip(0.5)


def variance_of(combination: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    """Returns the variance (source) of a linear combination (source, place) of means, over that of one mean."""
    return (combination[:, None] @ correlation @ combination[..., None])[:, 0, 0]


@dataclass(frozen=True)
class Separated:
    """Each source's spectrum without its neighbours. Arrays are (source, channel), with NaN for blanks."""

    flux: np.ndarray
    sigma: np.ndarray  # of I, Q or U
    removed: np.ndarray  # what the neighbours would have added to the flux
    probe_variance: np.ndarray  # of one mean, in I, Q or U


def _solve(solution: Solution, values: np.ndarray, correlation: np.ndarray, subtract: bool) -> list[np.ndarray]:
    """Applies a solution to values (source, place, channel).

    Returns:
        (source, channel) each: the flux, what was removed from it, and the variance of one mean. Then (source, 1)
        each: the variance of the flux over that, the part of it that place 0 gives, and the degrees of freedom.
    """
    probes, parts, noise_left = (
        solution.ring.probes,
        2 if np.iscomplexobj(values) else 1,
        solution.noise_left(correlation),
    )
    flux, removed = mix(np.stack([solution.flux, solution.removed], 1), values).swapaxes(0, 1)
    count = solution.probes.sum(1)
    has_ring = (count >= np.maximum(MIN_PROBES, 2 * solution.terms)) & (count * noise_left >= _LEAST_NOISE_LEFT)
    flux[subtract & ~has_ring] = np.nan
    variance = mean_power(solution.residual(values, probes), solution.probes[:, probes])
    variance = variance / np.where(has_ring, parts * noise_left, np.nan)[:, None]
    per_source = variance_of(solution.flux, correlation), solution.flux[:, 0] ** 2, parts * solution.dof(noise_left)
    return [flux, removed, variance, *(part[:, None] for part in per_source)]


def separate(
    ring: Ring, equations: Equations, channels: Channels, correlation: np.ndarray, subtract: bool
) -> Separated:
    """Solves the equations in each channel. `correlation` (source, place, place) is that of the noise."""
    *usual, dof = _solve(Solution(ring, equations.at(channels.usual), subtract), channels.value, correlation, subtract)
    solved = [np.array(part) for part in np.broadcast_arrays(*usual)]
    # A channel in which other places are blank than usual is solved again, as if it were a source.
    unusual = np.argwhere((channels.known != channels.usual[..., None]).any(1) & channels.seen)
    for source, channel in (
        unusual[start : start + _CHANNELS_AT_ONCE].T for start in range(0, len(unusual), _CHANNELS_AT_ONCE)
    ):
        solution = Solution(ring, equations[source].at(channels.known[source, :, channel]), subtract)
        values = np.ascontiguousarray(channels.value[source, :, channel])[..., None]
        for array, part in zip(solved, _solve(solution, values, correlation[source], subtract)[:-1], strict=True):
            array[source, channel] = part[:, 0]
    flux, removed, variance, gain, centre_gain = solved
    flux[~channels.seen] = np.nan
    variance = shrunk_variance(np.where(channels.seen, variance, np.nan), dof[:, 0])
    # Blank pixels on the source raise the variance of its own mean.
    sigma = np.sqrt(variance * (gain + centre_gain * (1 / channels.cover.clip(0.1) - 1)))
    return Separated(flux, sigma, removed, variance)
