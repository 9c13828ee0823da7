"""The RMs in a region, from the pooled maps: their mean, and their scatter without the noise and the smoothing."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ..faraday.band import FWHM_PER_SIGMA
from ..faraday.flags import Flag
from ..imaging.blocks import Block
from ..imaging.noise.pixel_correlation import PixelCorrelation
from ..imaging.pooling.lattice import Lattice
from ..imaging.pooling.roughness import shifted
from ..inputs.region_areas import Area
from .aperture_flux import Photometer, variance_of_sum
from .summary import count_flags

_KEPT_PIXELS = 300_000  # a larger region is thinned to this many
_REACH_BEAMS = 7.0  # where the correlation of the widest rung's noise is down to 1%
_STRAY_SIGMA, _SURE_MARGIN = 5.0, 1.5  # noise passes the threshold by that S/N in 1e-4 of its false detections
_MARGINAL = 0.5  # in S/N: the median of a region at a S/N of 1.5 a beam is above it, and at 1 below
_FILLED = 0.25  # false detections cover this share of few regions, however small
_LEAST_SAMPLES = 3.0  # independent RMs, for a scatter
_CORRECTION_ACCURACY = 0.15  # of each variance that is added or taken out, in benchmarks/pooling.py


def _smoothed_away(lattice: Lattice, maps: dict[str, np.ndarray], resolution_radm2: float) -> np.ndarray:
    """(y, x): the variance of the RMs within each pixel's kernel. It is unbiased, and so can be negative."""
    rm, noise_sq, kernel_sq = maps["pool_rm"], maps["pool_rm_noise"] ** 2, maps["pool_scale"] ** 2 - 1
    # On an edge the error says which side a pixel is on, and nothing was pooled across it.
    found = (maps["pool_rm_err"] ** 2 - noise_sq) * (maps["pool_flags"].astype(int) & Flag.AMBIGUOUS_RM == 0)
    width_sq = lattice.noise_beams**2 + 2 * kernel_sq
    for axis, lag in enumerate(np.diag(np.round(lattice.beam_pixels).astype(int))):
        beams, step = 2 * lag[axis] / lattice.beam_pixels[axis], shifted(rm, lag) - shifted(rm, -lag)
        of_noise = (shifted(noise_sq, lag) + shifted(noise_sq, -lag)) * (1 - 16 ** -(beams**2 / width_sq))
        slope_sq = np.where(np.abs(step) < resolution_radm2, step**2 - of_noise, 0) / beams**2
        found += slope_sq * kernel_sq / FWHM_PER_SIGMA**2
    return found


@dataclass
class RegionRMs:
    """Sums over the region's pixels that have data, and a sample of those that have an RM."""

    pixels: int = 0
    centre: np.ndarray = field(default_factory=lambda: np.zeros(2))  # the sums of y and of x
    with_rm: int = 0
    telling: int = 0  # those with an RM or a flag
    flags: Counter[Flag] = field(default_factory=Counter)
    variance: float = 0.0  # of the sum of the RMs
    own_variance: float = 0.0  # the same if the pixels were independent
    sample: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, photometer: Photometer, area: Area) -> "RegionRMs":
        found, ladder = cls(), photometer.pooling.ladder
        names = [f"pool_{name}" for name in ("rm", "rm_err", "rm_noise", "scale", "snr", "flags")]
        names += [name for name in ("galactic_rm", "galactic_rm_err") if name in photometer.maps]
        bounds = area.bounds(Block(*photometer.pooling.field.box))
        step = 1 + int(np.prod(bounds.shape)) // _KEPT_PIXELS if bounds else 1
        for block, inner, inside in photometer.blocks(area, int(_REACH_BEAMS * max(ladder.lattice.beam_pixels))):
            maps = {name: photometer.maps.read(name, *block) for name in names}
            has_rm, bits = inside & np.isfinite(maps["pool_rm"]), maps["pool_flags"][inner][inside[inner]]
            found.pixels += len(bits)
            found.centre += np.mgrid[block][:, *inner][:, inside[inner]].sum(1)
            found.with_rm += int(has_rm[inner].sum())
            found.telling += int(np.count_nonzero((bits != 0) | has_rm[inner][inside[inner]]))
            found.flags.update(count_flags(bits))
            if has_rm[inner].any():
                found._add_noise(ladder.lattice, np.where(has_rm, maps["pool_rm_noise"], 0), maps["pool_scale"], inner)
                maps["smoothed_away"] = _smoothed_away(ladder.lattice, maps, ladder.band.resolution_radm2)
                for name, values in maps.items():
                    found.sample[name] = np.append(found.sample.get(name, []), values[inner][has_rm[inner]][::step])
        return found

    def _add_noise(self, lattice: Lattice, noise: np.ndarray, scale: np.ndarray, inner: Block) -> None:
        """A kernel widens the correlation of the noise by twice its own covariance."""
        kernel_sq = np.average(scale[noise > 0] ** 2, weights=noise[noise > 0] ** 2) - 1
        sigma_sq = (lattice.noise_beams**2 + 2 * kernel_sq) * np.square(lattice.beam_pixels[::-1]) / FWHM_PER_SIGMA**2
        correlation = PixelCorrelation.gaussian(np.diag(sigma_sq), int(_REACH_BEAMS * max(lattice.beam_pixels)))
        self.variance += variance_of_sum(noise, inner, correlation.by_lag)
        self.own_variance += float(np.square(noise[inner]).sum())

    def marginal(self, threshold: float) -> bool:
        """Whether most RMs are only just significant. Noise has then chosen them, and their errors are too small."""
        return bool(np.median(self.sample["pool_snr"]) < threshold + _MARGINAL)

    def columns(self, threshold: float) -> dict[str, float]:
        """Each pixel that has an RM counts the same, but for false detections: one would swamp the scatter."""
        sure = self.sample.get("pool_snr", np.zeros(0)) > threshold + _SURE_MARGIN
        if not sure.any() and self.with_rm > _FILLED * self.pixels:
            sure = self.sample["pool_snr"] == self.sample["pool_snr"].max()
        if not sure.any():
            return {"rm_coverage": 0.0}
        away = np.abs(self.sample["pool_rm"] - np.median(self.sample["pool_rm"][sure]))
        kept = sure | (away < _STRAY_SIGMA * np.hypot(1.48 * np.median(away[sure]), self.sample["pool_rm_noise"]))
        mean = {name: values[kept].mean() for name, values in self.sample.items()}
        rm, noise_sq = self.sample["pool_rm"][kept], self.sample["pool_rm_noise"][kept] ** 2
        samples = max(1.0, kept.mean() * self.with_rm * self.own_variance / self.variance)
        found = {"rm_mean": mean["pool_rm"], "rm_mean_err": (noise_sq.mean() / samples) ** 0.5}
        found |= {"rm_coverage": kept.mean() * self.with_rm / self.pixels, "rm_scale": mean["pool_scale"]}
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
