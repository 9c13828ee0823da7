"""The RMs in a region, from the pooled maps: their mean, and their scatter without the noise and the smoothing."""

import numpy as np

from ...faraday.band import FWHM_PER_SIGMA
from ...faraday.flags import Flag
from ...faraday.noise.median import median_variance
from ..blocks import Block
from ..noise.pixel_correlation import PixelCorrelation
from ..pooling.lattice import Lattice
from ..pooling.roughness import shifted

_KEPT_PIXELS = 300_000  # a larger region is thinned to this many
_REACH_BEAMS = 7.0  # where the correlation of the widest scale's noise is down to 1%
_STRAY_SIGMA, _SURE_MARGIN = 5.0, 1.5  # noise passes the threshold by that S/N in 1e-4 of its false detections
_MARGINAL = 0.5  # in S/N: the median of a region at a S/N of 1.5 a beam is above it, and at 1 below
_FILLED = 0.25  # false detections cover this share of few regions, however small
_LEAST_SAMPLES = 3.0  # independent RMs, for a scatter
_CORRECTION_ACCURACY = 0.15  # of each variance that is added or taken out, in benchmarks/pooling.py


def _smoothed_away(lattice: Lattice, maps: dict[str, np.ndarray], resolution_radm2: float) -> np.ndarray:
    """(y, x): the variance of the RMs within each pixel's kernel. It is unbiased, and so can be negative."""
    rm, noise_sq, kernel_sq = maps["rm"], maps["rm_noise"] ** 2, maps["scale"] ** 2 - 1
    # On an edge the error says which side a pixel is on, and nothing was pooled across it.
    found = (maps["rm_err"] ** 2 - noise_sq) * (maps["flags"].astype(int) & Flag.AMBIGUOUS_RM == 0)
    width_sq = lattice.noise_beams**2 + 2 * kernel_sq
    for axis, lag in enumerate(np.diag(np.round(lattice.beam_pixels).astype(int))):
        beams, step = 2 * lag[axis] / lattice.beam_pixels[axis], shifted(rm, lag) - shifted(rm, -lag)
        of_noise = (shifted(noise_sq, lag) + shifted(noise_sq, -lag)) * (1 - 16 ** -(beams**2 / width_sq))
        slope_sq = np.where(np.abs(step) < resolution_radm2, step**2 - of_noise, 0) / beams**2
        found += slope_sq * kernel_sq / FWHM_PER_SIGMA**2
    return found


class RegionRMs:
    """Gathers a region's RMs block by block, and then gives their mean and their scatter, in rad/m2."""

    def __init__(self, lattice: Lattice, resolution_radm2: float, most_pixels: int) -> None:
        """For a region of no more than `most_pixels`."""
        self.lattice, self.resolution_radm2, self._step = lattice, resolution_radm2, 1 + most_pixels // _KEPT_PIXELS
        self._pixels = self._with_rm = 0
        self._variance = self._own_variance = 0.0  # of the sum of the RMs; and the same if the pixels were independent
        self._sample: dict[str, np.ndarray] = {}  # the maps, at some of the pixels that have an RM

    @staticmethod
    def margin(lattice: Lattice) -> int:
        """The pixels by which a block must reach beyond those that it adds."""
        return int(_REACH_BEAMS * max(lattice.beam_pixels))

    def add(self, maps: dict[str, np.ndarray], inside: np.ndarray, inner: Block) -> None:
        """Adds the region's pixels in the `inner` part of a block.

        Args:
            maps: The block's, as from `with_bright_pixels`; with `galactic_rm` and its error, if there is a foreground.
            inside: (y, x): its pixels that are in the region and have data.
        """
        has_rm = inside & np.isfinite(maps["rm"])
        self._pixels += int(inside[inner].sum())
        self._with_rm += int(has_rm[inner].sum())
        if has_rm[inner].any():
            self._add_noise(np.where(has_rm, maps["rm_noise"], 0), maps["scale"], inner)
            maps = maps | {"smoothed_away": _smoothed_away(self.lattice, maps, self.resolution_radm2)}
            for name, values in maps.items():
                kept = values[inner][has_rm[inner]][:: self._step]
                self._sample[name] = np.append(self._sample.get(name, []), kept)

    def _add_noise(self, noise: np.ndarray, scale: np.ndarray, inner: Block) -> None:
        """A kernel widens the correlation of the noise by twice its own covariance."""
        lattice = self.lattice
        kernel_sq = np.average(scale[noise > 0] ** 2, weights=noise[noise > 0] ** 2) - 1
        sigma_sq = (lattice.noise_beams**2 + 2 * kernel_sq) * np.square(lattice.beam_pixels[::-1]) / FWHM_PER_SIGMA**2
        correlation = PixelCorrelation.gaussian(np.diag(sigma_sq), self.margin(lattice))
        self._variance += correlation.variance_of_sum(noise, inner)
        self._own_variance += float(np.square(noise[inner]).sum())

    @property
    def median(self) -> float:
        return float(np.median(self._sample["rm"]))

    def marginal(self, threshold: float) -> bool:
        """Whether most RMs are only just significant. Noise has then chosen them, and their errors are too small."""
        return bool(np.median(self._sample["snr"]) < threshold + _MARGINAL)

    def columns(self, threshold: float) -> dict[str, float]:
        """The statistics of the RMs, named as the columns are, for a detection `threshold` in S/N.

        Each pixel that has an RM counts the same, but for false detections: one would swamp the scatter. What cannot be
        measured is left out.
        """
        sure = self._sample.get("snr", np.zeros(0)) > threshold + _SURE_MARGIN
        if not sure.any() and self._with_rm > _FILLED * self._pixels:
            sure = self._sample["snr"] == self._sample["snr"].max()
        if not sure.any():
            return {"rm_coverage": 0.0}
        away = np.abs(self._sample["rm"] - np.median(self._sample["rm"][sure]))
        kept = sure | (
            away < _STRAY_SIGMA * np.sqrt(median_variance(away[sure] ** 2, dof=1) + self._sample["rm_noise"] ** 2)
        )
        mean = {name: values[kept].mean() for name, values in self._sample.items()}
        rm, noise_sq = self._sample["rm"][kept], self._sample["rm_noise"][kept] ** 2
        samples = max(1.0, kept.mean() * self._with_rm * self._own_variance / self._variance)
        found = {"rm_mean": mean["rm"], "rm_mean_err": (noise_sq.mean() / samples) ** 0.5}
        found |= {"rm_coverage": kept.mean() * self._with_rm / self._pixels, "rm_scale": mean["scale"]}
        if samples >= _LEAST_SAMPLES:
            scatter_sq = max(0.0, rm.var() - noise_sq.mean() * (1 - 1 / samples) + mean["smoothed_away"])
            error_sq = np.hypot(
                np.sqrt((2 * np.mean(noise_sq**2) + 4 * scatter_sq * noise_sq.mean()) / samples),
                _CORRECTION_ACCURACY * np.hypot(noise_sq.mean(), mean["smoothed_away"]),
            )
            found["rm_scatter"] = scatter_sq**0.5
            found["rm_scatter_err"] = (scatter_sq + error_sq) ** 0.5 - scatter_sq**0.5
        if "galactic_rm" in mean:
            # The foreground's error is common to a whole region.
            found |= {name: mean[name] for name in ("galactic_rm", "galactic_rm_err")}
            found["rm_residual"] = found["rm_mean"] - mean["galactic_rm"]
            found["rm_residual_err"] = np.hypot(found["rm_mean_err"], mean["galactic_rm_err"])
        return found
