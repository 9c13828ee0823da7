"""Finding the Faraday depths at which emission fills a block of the image, and the noise in all the other depths.

The power of a block's samples is summed at each depth. Noise gives every depth the same sum, whatever its level, so a
depth whose sum stands out holds emission. Neighbouring depths together span emission that is thick, or whose RM
changes across the block.
"""

import numpy as np
import torch
from scipy import sparse, special

from ...faraday.response import Response
from ...faraday.synthesis import RMSynthesis

_FALSE_DEPTH_RATE = 0.005  # of empty blocks in which a depth stands out, which costs time but no accuracy
_LEAST_CONTRAST = 1.5  # a depth with less than this times the mean power adds under 2% to the rms of 12 channels
_STEPS_PER_RESOLUTION = 3
_MAIN_LOBE = 1.1  # resolutions from the strongest depth: about the main lobe of the RMSF
_MOST_REMOVED_SHARE, _MOST_REMOVED = 0.6, 100  # of the channels, so that the rest can show a flat noise; and a count
_LEAST_NEW_SHARE = 1e-6  # of a template's power, outside those that are removed; under it, rounding would choose
_BRIGHTEST_SAMPLE = 2.0  # times the median one: a point source counts no more in the choice of depths


def significant_contrast(independent_samples: np.ndarray, depths: float) -> np.ndarray:
    """Returns the summed power, over its mean, that noise seldom reaches at any of so many independent `depths`."""
    count = np.maximum(independent_samples, 1)
    return np.maximum(_LEAST_CONTRAST, special.gammainccinv(count, _FALSE_DEPTH_RATE / depths) / count)


class EmissionRemover:
    """Projects out of each block the depths that hold emission, one by one, by orthogonal least squares."""

    def __init__(self, response: Response, max_depth: float) -> None:
        """Prepares a search out to `max_depth` resolutions on either side of RM 0."""
        self.depths = np.linspace(-max_depth, max_depth, 1 + int(2 * max_depth * _STEPS_PER_RESOLUTION))
        self.templates = RMSynthesis.matched(response, self.depths).templates.astype(complex)
        self.depth_variance = response.depth_variance(torch.tensor(self.depths, dtype=torch.float32)).numpy()
        self.correlation = sparse.eye_array(len(self.templates), format="csr")  # (channel, channel), of the noise
        by_lag = response.neighbour_correlation
        for lag, shared in enumerate(() if by_lag is None else by_lag.numpy(), 1):
            self.correlation += sparse.diags_array([shared[:-lag]] * 2, offsets=[-lag, lag], dtype=float)

    def basis(
        self, data: np.ndarray, channels: np.ndarray, sigma: np.ndarray, contrast: float, least: int = 0
    ) -> tuple[np.ndarray, bool]:
        """Finds orthonormal spectra (channel, removed) that span the emission, and whether they leave a flat noise.

        Args:
            data: (channel, sample): Q + iU over `sigma`, without flags.
            channels: A mask of the band's channels that these are.
            sigma: (channel): their rms, up to a common factor.
            contrast: The summed power, over its mean, from which a depth holds emission.
            least: So many are taken in any case: the strongest depth, and its neighbours whatever their power, so that
                they do not follow the noise.
        """
        sample_norm = np.linalg.norm(data := data.astype(complex), axis=0)
        data = data / np.maximum(1, sample_norm / (_BRIGHTEST_SAMPLE * np.median(sample_norm)).clip(1e-30))
        templates = self.templates[channels] * (sigma.min() / sigma[:, None])
        adjoint, correlation = templates.conj().T, self.correlation[np.ix_(channels, channels)]
        full_norm_sq = np.square(np.abs(templates)).sum(0).clip(1e-30)
        # Channels count in the level as they do in a template, in case their rms is not yet known well.
        channel_weight = len(data) * np.square(np.abs(templates[:, full_norm_sq.argmax()])) / full_norm_sq.max()
        power, norm_sq = np.square(np.abs(adjoint @ data)).sum(1), full_norm_sq.copy()
        basis, noise_left = np.zeros((len(data), 0), complex), float(len(data))
        most = min(_MOST_REMOVED, int(_MOST_REMOVED_SHARE * len(data)))
        while True:
            gain = power / np.where(norm_sq > _LEAST_NEW_SHARE * full_norm_sq, norm_sq, np.inf) / self.depth_variance
            flat = not gain.max() > contrast * (channel_weight @ np.square(np.abs(data)).sum(1)) / noise_left
            if basis.shape[1] >= (min(least, most) if flat else most):
                return basis, flat
            if not basis.size:
                beside_strongest = np.abs(self.depths - self.depths[gain.argmax()]) < _MAIN_LOBE
            best = (norm_sq * beside_strongest).argmax() if flat and basis.size else gain.argmax()
            basis = np.linalg.qr(np.c_[basis, templates[:, best]])[0]
            noise_left -= np.vdot(basis[:, -1], correlation @ basis[:, -1]).real
            amplitudes = basis[:, -1].conj() @ data
            # Each depth's power follows from two vectors, without a new synthesis of all the samples.
            overlap, cross = (adjoint @ np.c_[basis[:, -1], data @ amplitudes.conj()]).T
            power += np.abs(overlap) ** 2 * np.vdot(amplitudes, amplitudes).real - 2 * (overlap.conj() * cross).real
            norm_sq -= np.abs(overlap) ** 2
            data = data - np.outer(basis[:, -1], amplitudes)

    def noise_power(self, values: np.ndarray, sigma: np.ndarray, contrast: float) -> np.ndarray:
        """Estimates the noise power |Q + iU|^2 of each voxel of one block, from what its emission leaves.

        Args:
            values: Q + iU, (channel, sample), with NaN for flags.
            sigma: (channel): their rms, up to a common factor.
            contrast: As for `basis`.

        Returns:
            (channel, sample). It is NaN for a sample that has flags of its own, and for all of them if no depth holds
            emission or too many do.
        """
        noise_power, valid = np.full(values.shape, np.nan, np.float32), np.isfinite(data := values / sigma[:, None])
        channels = valid.sum(1) > 0.9 * valid.sum(1).max()
        complete = np.ix_(channels, valid[channels].all(0))
        if not (data := data[complete]).size:
            return noise_power
        basis, flat = self.basis(data, channels, sigma[channels], contrast)
        if flat and basis.size:
            # The share of each channel's variance that the projection leaves.
            mixed = self.correlation[np.ix_(channels, channels)] @ basis
            variance_left = 1 + ((basis @ (basis.conj().T @ mixed) - 2 * mixed) * basis.conj()).real.sum(1)
            residual = data - basis @ (basis.conj().T @ data)
            noise_power[complete] = np.square(np.abs(residual)) * (sigma[channels] ** 2 / variance_left)[:, None]
        return noise_power
