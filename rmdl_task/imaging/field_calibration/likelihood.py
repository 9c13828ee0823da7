"""What one calibrator says of an instrumental effect, whatever its own polarisation.

The whitened Q + iU of a source is

    sky + columns (amplitudes + deviation) + noise.

The columns are a few spectra, such as Stokes I times polynomials in frequency, and the complex amplitudes are those of
the field's pattern. The sky is one component of random angle. Its kind, and the size of the source's deviation from the
pattern, are each drawn from a few levels, whose shares are learned from the field. So unpolarised sources and those far
from RM 0 count most, and a complex source hardly counts. Every rms here is that of a real or an imaginary part.
"""

import numpy as np
from scipy import special

# The priors of the sky's three columns. A thin source may be 0.15 resolutions from its peak, or have an index that is
# not that of Stokes I; a thick one has emission within half a resolution. The first kind is unpolarised.
_THIN, _THICK = np.array([1.0, 0.3, 0.03]), np.array([1.0, 1.0, 0.4])
_SKIES = np.array(
    [0 * _THIN, *np.outer([0.002, 0.006, 0.02, 0.06, 0.2], _THIN), *np.outer([0.005, 0.02, 0.08], _THICK)]
)
DEVIATIONS = np.array([0, 0.0003, 0.0007, 0.0015, 0.003, 0.007, 0.02])
_LEARNING_STEPS = 12


class Likelihood:
    """Each source's likelihood as a function of its amplitudes, with each kind of sky integrated out.

    chi^2 is `constant` - 2 Re(a^H `projection`) + sum(`information` |a|^2), for the amplitudes a along `axes`.
    Arrays are (source, sky, ...).
    """

    def __init__(self, data: np.ndarray, columns: np.ndarray, sky_columns: np.ndarray) -> None:
        """From the `data` (source, channel), and the two kinds of columns (source, channel, column)."""
        count, every = columns.shape[2], np.concatenate([columns, data[..., None], sky_columns], 2)
        gram = (every.conj().mT @ every)[:, None]
        of_sky = np.eye(3) + gram[..., -3:, -3:] * _SKIES[:, None] * _SKIES[..., None]
        cross = gram[..., :-3, -3:] * _SKIES[:, None]
        left = gram[..., :-3, :-3] - cross @ np.linalg.solve(of_sky, cross.conj().mT)
        information, self.axes = np.linalg.eigh(left[..., :count, :count])
        self.information = information.clip(0)
        self.projection = np.einsum("sfka,sfk->sfa", self.axes.conj(), left[..., :count, count])
        self.constant = left[..., count, count].real + 2 * np.linalg.slogdet(of_sky)[1]

    def ln_likelihood(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """(source, sky, deviation), for amplitudes of this `mean` (source, column) and `variance` (source)."""
        along = np.einsum("sfka,sk->sfa", self.axes.conj(), mean)
        pull = self.projection - self.information * along
        chi2 = self.constant - (along.conj() * (self.projection + pull)).real.sum(2)
        variance = (variance[:, None] + DEVIATIONS**2)[:, None]
        widening = 1 + variance * self.information.transpose(2, 0, 1)[..., None]
        relief = variance * (np.abs(pull).transpose(2, 0, 1)[..., None] ** 2 / widening).sum(0)
        return -0.5 * (chi2[..., None] - relief) - np.log(widening.prod(0))

    def normal_equations(self, share: np.ndarray, variance: float) -> tuple[np.ndarray, np.ndarray]:
        """Each source's matrix and vector for its amplitudes, averaged over the levels with their `share`.

        `variance` is added to that of each deviation.
        """
        kept = (share[:, :, None] / (1 + (variance + DEVIATIONS**2) * self.information[..., None])).sum(3)
        matrix = (self.axes * (kept * self.information)[:, :, None] @ self.axes.conj().mT).sum(1)
        return matrix, np.einsum("sfka,sfa->sk", self.axes, kept * self.projection)


class Levels:
    """The shares of the sources that have each kind of sky, and each deviation."""

    def __init__(self) -> None:
        self.skies, self.deviations = (np.ones(len(own)) / len(own) for own in (_SKIES, DEVIATIONS))

    def update(self, ln_likelihood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One step of learning. Returns each source's probability of each pair of levels, and its log likelihood."""
        highest = ln_likelihood.max((1, 2), keepdims=True)
        share = np.exp(ln_likelihood - highest) * np.outer(self.skies, self.deviations)
        share /= (total := share.sum((1, 2), keepdims=True))
        # Half a source at each level keeps any from being ruled out for good.
        counts = share.sum((0, 2)) + 0.5, share.sum((0, 1)) + 0.5
        self.skies, self.deviations = (count / count.sum() for count in counts)
        return share, (np.log(total) + highest).ravel()

    def by_deviation(self, ln_likelihood: np.ndarray) -> np.ndarray:
        """(source, deviation): the log likelihood, averaged over the skies."""
        return np.asarray(special.logsumexp(ln_likelihood + np.log(self.skies)[:, None], 1))


def learned_ln_likelihood(ln_likelihood: np.ndarray) -> np.ndarray:
    """(source): that of each, from (source, sky, deviation), once the shares of the levels are learned."""
    levels = Levels()
    return [levels.update(ln_likelihood)[1] for _ in range(_LEARNING_STEPS)][-1]
