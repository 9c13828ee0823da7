"""The RMs in a region, from the pooled maps: their mean, and their scatter without the noise and the smoothing."""

import numpy as np

from ...faraday.band import FWHM_PER_SIGMA
from ...faraday.flags import Flag
from ..blocks import Block
from ..noise.pixel_correlation import PixelCorrelation
from ..pooling.lattice import Lattice
from ..pooling.roughness import shifted
from ..screen.scatter import SURE_MARGIN, scatter_with_error, without_false_detections

_KEPT_PIXELS = 300_000  # a larger region is thinned to this many
_REACH_BEAMS = 7.0  # where the correlation of the widest scale's noise is down to 1%
_SCREEN_PIXELS, _SCREEN_PIXELS_PER_BEAM = 40_000, 6  # for a structure function; more would add time, and no accuracy
_MARGINAL = 0.5  # in S/N above the threshold: a region's median passes it at a S/N of 1.5 a beam, but not at 1
_FILLED = 0.25  # false detections cover this share of few regions, however small
_AMBIGUOUS_ERROR_FACTOR = 3.0  # times the region's median error: a pixel with one secure component seldom has as much
_LEAST_SAMPLES = 3.0  # independent RMs, for a scatter
_CORRECTION_ACCURACY = 0.15  # of each variance that is added or taken out, in benchmarks/pooling.py


def _smoothed_away(lattice: Lattice, maps: dict[str, np.ndarray], resolution_radm2: float) -> np.ndarray:
    """The variance (y, x) of the RMs within each pixel's kernel. It is unbiased, and so can be negative."""
    rm, noise_sq, kernel_sq = maps["rm"], maps["rm_noise"] ** 2, maps["scale"] ** 2 - 1
    # On an edge the error says which side a pixel is on, and nothing was pooled across it.
    variance = (maps["rm_err"] ** 2 - noise_sq) * (maps["flags"].astype(int) & Flag.AMBIGUOUS_RM == 0)
    width_sq = lattice.noise_beams**2 + 2 * kernel_sq
    for axis, lag in enumerate(np.diag(np.round(lattice.beam_pixels).astype(int))):
        beams, step = 2 * lag[axis] / lattice.beam_pixels[axis], shifted(rm, lag) - shifted(rm, -lag)
        noise_variance = (shifted(noise_sq, lag) + shifted(noise_sq, -lag)) * (1 - 16 ** -(beams**2 / width_sq))
        slope_sq = np.where(np.abs(step) < resolution_radm2, step**2 - noise_variance, 0) / beams**2
        variance += slope_sq * kernel_sq / FWHM_PER_SIGMA**2
    return variance


def _as_interpolated(lattice: Lattice, scale: np.ndarray, noise: np.ndarray) -> dict[str, np.ndarray]:
    """Corrects `scale` and `rm_noise` for the smoothing by summing pixels in cells and interpolating back."""
    by_cell = by_interpolation = 0.0  # squares of FWHMs in beams, as the mean of both axes
    for size, beam in zip(lattice.cell, lattice.beam_pixels, strict=True):
        offset, to_beams_sq = np.abs(np.arange(size) - (size - 1) / 2), (FWHM_PER_SIGMA / beam) ** 2 / 2
        by_cell += to_beams_sq * np.mean(offset**2)
        by_interpolation += to_beams_sq * np.mean(offset * (size - offset))
    pooled, width_sq = scale > 1, lattice.noise_beams**2 + 2 * (scale**2 - 1 + by_cell)
    return {
        "scale": np.sqrt(scale**2 + pooled * (by_cell + by_interpolation)),
        "rm_noise": noise * np.sqrt(width_sq / (width_sq + 2 * pooled * by_interpolation)),
    }


class RegionRMs:
    """Gathers a region's RMs block by block, and then gives their mean and their scatter, in rad/m2."""

    def __init__(self, lattice: Lattice, resolution_radm2: float, most_pixels: int) -> None:
        """Starts with no pixels.

        Args:
            lattice: The beam, and the correlation of the noise between pixels.
            resolution_radm2: The band's resolution in Faraday depth.
            most_pixels: An upper limit on the region's size, which sets how much it is thinned.
        """
        self.lattice, self.resolution_radm2, self._step = lattice, resolution_radm2, 1 + most_pixels // _KEPT_PIXELS
        self._pixels = self._with_rm = 0
        self._variance = self._independent_variance = (
            0.0  # of the sum of the RMs; and the same if the pixels were independent
        )
        self._sample: dict[str, np.ndarray] = {}  # the maps, at some of the pixels that have an RM

    @staticmethod
    def margin(lattice: Lattice) -> int:
        """Returns the pixels by which a block must reach beyond its inner part."""
        return int(_REACH_BEAMS * max(lattice.beam_pixels))

    def add(self, maps: dict[str, np.ndarray], inside: np.ndarray, inner: Block) -> None:
        """Adds the region's pixels in the `inner` part of a block.

        Args:
            maps: The block's maps (y, x), as from `with_bright_pixels`, with RMs in rad/m2; and `galactic_rm` with its
                error, if there is a foreground.
            inside: (y, x): a mask of its pixels that are in the region and have data.
            inner: The part of the block to add.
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
        """Adds to the variance of the sum. A kernel widens the noise's correlation by twice its own covariance."""
        lattice = self.lattice
        kernel_sq = np.average(scale[noise > 0] ** 2, weights=noise[noise > 0] ** 2) - 1
        sigma_sq = (lattice.noise_beams**2 + 2 * kernel_sq) * np.square(lattice.beam_pixels[::-1]) / FWHM_PER_SIGMA**2
        correlation = PixelCorrelation.gaussian(np.diag(sigma_sq), self.margin(lattice))
        self._variance += correlation.variance_of_sum(noise, inner)
        self._independent_variance += float(np.square(noise[inner]).sum())

    @property
    def median(self) -> float:
        """The median RM, in rad/m2."""
        return float(np.median(self._sample["rm"]))

    def marginal(self, threshold: float) -> bool:
        """Whether most RMs are only just above the S/N `threshold`.

        Noise has then selected them, and their errors are too small.
        """
        return bool(np.median(self._sample["snr"]) < threshold + _MARGINAL)

    def _kept(self, threshold: float) -> np.ndarray:
        """A mask of the sample, without the false detections."""
        sure = self._sample.get("snr", np.zeros(0)) > threshold + SURE_MARGIN
        if not sure.any() and self._with_rm > _FILLED * self._pixels:
            sure = self._sample["snr"] == self._sample["snr"].max()
        return without_false_detections(self._residual, self._sample["rm_noise"], sure) if sure.any() else sure

    def _unambiguous(self, kept: np.ndarray) -> np.ndarray:
        """The mask `kept`, without the pixels whose further component is in doubt."""
        # Their error spans both models and is no noise, and a few of them would outweigh all the others.
        if not kept.any():
            return kept
        noise, several = self._sample["rm_noise"], self._sample.get("several", 0) > 0
        return kept & ~(several & (noise > _AMBIGUOUS_ERROR_FACTOR * np.median(noise[kept])))

    @property
    def _residual(self) -> np.ndarray:
        return self._sample["rm"] - self._sample.get("galactic_rm", 0.0)

    def screen(self, threshold: float) -> dict[str, np.ndarray]:
        """Draws a random subset of the pixels with secure RMs, for a detection `threshold` in S/N.

        Returns:
            Each map's values (pixel) by name, with the RM less any foreground as `residual`, in rad/m2. It is empty if
            no pixel counts.
        """
        if not len(kept := np.flatnonzero(self._unambiguous(self._kept(threshold)))):
            return {}
        count = int(_SCREEN_PIXELS_PER_BEAM * self._with_rm / self.lattice.beam_area_pixels)
        chosen = np.random.default_rng(0).permutation(kept)[: min(1 + count, _SCREEN_PIXELS)]
        pixels = {name: values[chosen] for name, values in (self._sample | {"residual": self._residual}).items()}
        return pixels | _as_interpolated(self.lattice, pixels["scale"], pixels["rm_noise"])

    def columns(self, threshold: float) -> dict[str, float]:
        """Computes the statistics of the RMs in rad/m2, named as the columns are, for a detection `threshold` in S/N.

        Each pixel that has an RM counts the same, but for false detections. The scatter is that of the RMs less any
        foreground. What cannot be measured is left out.
        """
        if not (kept := self._kept(threshold)).any():
            return {"rm_coverage": 0.0}
        mean = {name: values[kept].mean() for name, values in self._sample.items()}
        noise_sq = self._sample["rm_noise"][kept] ** 2
        samples = max(1.0, kept.mean() * self._with_rm * self._independent_variance / self._variance)
        columns = {"rm_mean": mean["rm"], "rm_mean_err": (noise_sq.mean() / samples) ** 0.5}
        columns |= {"rm_coverage": kept.mean() * self._with_rm / self._pixels, "rm_scale": mean["scale"]}
        if samples >= _LEAST_SAMPLES:
            unambiguous = self._unambiguous(kept)
            rm, noise_sq = self._residual[unambiguous], self._sample["rm_noise"][unambiguous] ** 2
            scatter_sq = max(0.0, rm.var() - noise_sq.mean() * (1 - 1 / samples) + mean["smoothed_away"])
            error_sq = np.hypot(
                np.sqrt((2 * np.mean(noise_sq**2) + 4 * scatter_sq * noise_sq.mean()) / samples),
                _CORRECTION_ACCURACY * np.hypot(noise_sq.mean(), mean["smoothed_away"]),
            )
            columns |= scatter_with_error(scatter_sq, error_sq)
        if "galactic_rm" in mean:
            # The foreground's error is common to a whole region.
            columns |= {name: mean[name] for name in ("galactic_rm", "galactic_rm_err")}
            columns["rm_residual"] = columns["rm_mean"] - mean["galactic_rm"]
            columns["rm_residual_err"] = np.hypot(columns["rm_mean_err"], mean["galactic_rm_err"])
        return columns
