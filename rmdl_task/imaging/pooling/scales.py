"""The scales on which neighbours are pooled, and the noise of each in a block of cells."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import special
from torch import Tensor

from .lattice import Lattice, convolved

# FWHMs in beams. Each step takes in about three times the area, which lowers the faintest S/N by about a third.
NARROW, MIDDLE, WIDE = 1.0, 1.7, 3.5


@dataclass(frozen=True)
class Scale:
    """The complex Faraday spectra are smoothed, and then their power is averaged, which no change of angle cancels."""

    coherent_beams: float
    power_beams: float

    @property
    def kernel_sq(self) -> float:
        """The square of the FWHM, in beams, of all its smoothing."""
        return self.coherent_beams**2 + self.power_beams**2

    @property
    def intensity_beams(self) -> float:
        """Intensities come from the power of the unsmoothed spectra, averaged over this."""
        return self.power_beams or self.coherent_beams


# From fine to coarse. Those without coherent smoothing find emission whose angle turns within two beams.
SCALES = (
    Scale(NARROW, 0),
    Scale(MIDDLE, 0),
    Scale(0, MIDDLE),
    Scale(NARROW, MIDDLE),
    Scale(0, WIDE),
    Scale(NARROW, WIDE),
)


def broadcast_map(values: np.ndarray, cubes: Tensor) -> Tensor:
    """A map (y, x) as a tensor that broadcasts against `cubes` (..., y, x, depth), on their device."""
    return torch.from_numpy(values).to(cubes.device)[..., None]


def _gamma_law(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shape and scale of the shifted gamma law with the first three moments of a mean power (Pearson 1959).

    Under a Gaussian kernel, the weights of the independent terms fall in a geometric series along each axis.
    """
    ratio = (np.sqrt(samples) - 1) / (np.sqrt(samples) + 1)
    third = ((1 - ratio) ** 3 / (1 - ratio**3)) ** 2
    return samples**-3.0 / third**2, 2 * third * samples


def equivalent_snr(power: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """The S/N that noise reaches in one spectrum as seldom as it does this mean `power` of `samples`."""
    shape, scale = _gamma_law(samples.astype(float))
    x = np.maximum((power - 2) / scale + shape, 0)
    with np.errstate(all="ignore"):
        # Far out, where the tail underflows, its first asymptotic term is exact enough.
        far = (shape - 1) * np.log(x) - x - special.gammaln(shape) - np.log1p(-(shape - 1) / x)
        tail = special.gammaincc(shape, x)
        return np.sqrt(-2 * np.where(tail > 1e-200, np.log(tail), far)).astype(np.float32)


def power_threshold(snr: float, samples: np.ndarray) -> np.ndarray:
    """The inverse of `equivalent_snr`."""
    table = np.geomspace(1, 1e4, 200)
    shape, scale = _gamma_law(table)
    power = 2 + scale * (special.gammainccinv(shape, np.exp(-(snr**2) / 2)) - shape)
    return np.interp(samples, table, power).astype(np.float32)


@dataclass(frozen=True, eq=False)
class BlockNoise:
    """Maps (y, x) that follow from which pixels of a block are pooled."""

    lattice: Lattice
    count: np.ndarray  # of the pixels in each cell
    clear: np.ndarray  # whether a cell is clear of the wings of bright sources, which only the first scale sees

    def _counted(self, first: bool) -> np.ndarray:
        return self.count if first else self.count * self.clear

    @cached_property
    def precision(self) -> dict[float, np.ndarray]:
        """One over the variance of the cells' Faraday spectra, by their coherent smoothing; 0 where there is none."""
        variances = {
            beams: self.lattice.variance(self._counted(beams < MIDDLE), beams) for beams in (0, NARROW, MIDDLE)
        }
        return {beams: (variance > 1e-3) / variance.clip(1e-3) for beams, variance in variances.items()}

    def weight(self, beams: float) -> np.ndarray:
        """Of each cell in a mean power over this FWHM."""
        return self._counted(beams <= NARROW) / np.float32(self.lattice.cell_pixels)

    @cached_property
    def _cover(self) -> dict[float, np.ndarray]:
        return {beams: self.lattice.smoothed(self.weight(beams), beams) for beams in (NARROW, MIDDLE, WIDE)}

    def mean(self, values: np.ndarray, beams: float) -> np.ndarray:
        """The weighted mean of (..., y, x) values over a kernel of this FWHM."""
        smoothed = self.lattice.smoothed(values * self.weight(beams), beams)
        smoothed *= 1 / self._cover[beams].clip(1e-6)
        return smoothed

    def mean_cube(self, cube: Tensor, beams: float) -> Tensor:
        """`mean` for a cube (y, x, depth)."""
        weight = self.weight(beams)
        weighted = cube if weight.min() == 1 else cube * broadcast_map(weight, cube)
        smoothed = self.lattice.smoothed_cubes(weighted[None], beams)
        return smoothed[0].mul_(broadcast_map(1 / self._cover[beams].clip(1e-6), cube))

    def samples(self, coherent_beams: float, power_beams: float) -> np.ndarray:
        """(2, y, x): as `Lattice.samples`, where blanks and edges have taken their share."""
        if not power_beams:
            return np.ones((2, *self.count.shape), np.float32)
        y, x = (part**2 / (part**2).sum() for part in self.lattice.kernel(power_beams))
        share = self._cover[power_beams] ** 2 / convolved(self.weight(power_beams), (y, x)).clip(1e-6)
        whole = np.array(self.lattice.samples(coherent_beams, power_beams), np.float32)
        return 1 + (whole[:, None, None] - 1) * share.clip(0, 1)
