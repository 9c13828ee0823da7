"""The spectra of a block of cells, summed from its faint pixels and cleaned as single spectra are."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ...faraday.noise.outliers import outlier_chi2, typical_variance
from ...faraday.response import Response
from ...faraday.spectra import Spectra
from ...faraday.synthesis import RMSynthesis, prepare_common
from ..weights import inverse_variance, stokes_i_sums, weighted
from .lattice import Lattice

_PIECE_VOXELS = 2**17  # whitened at once, so that the block is held only once
_SPIKE_CELLS = 9  # a spike's channel is dropped in the cells round it too, which hold its wings


@dataclass(frozen=True, eq=False)
class CellSums:
    """Sums over the pixels of each cell, with inverse variances as weights. `add` fills them in."""

    lattice: Lattice
    count: np.ndarray  # (y, x): of the pixels that are pooled
    polarisation: np.ndarray  # (2, channel, y, x)
    weight: np.ndarray  # (channel, y, x)
    stokes_i: np.ndarray  # (3, y, x), as from `stokes_i_sums`

    @classmethod
    def empty(cls, lattice: Lattice, pooled: np.ndarray, channels: int) -> "CellSums":
        """Makes sums of zero for one block.

        Args:
            lattice: The cells.
            pooled: (y, x): a mask of the block's pixels that count.
            channels: The number of channels.
        """
        count = lattice.binned(pooled)
        parts = (np.zeros((*axes, *count.shape), np.float32) for axes in ((2, channels), (channels,), (3,)))
        return cls(lattice, count, *parts)

    def add(
        self, rows: slice, response: Response, q: np.ndarray, u: np.ndarray, sigma: np.ndarray, stokes_i: tuple = ()
    ) -> None:
        """Sums the pixels of some rows of cells.

        Args:
            rows: The rows of cells that the pixels fill.
            response: That of the band.
            q, u, sigma: Stokes Q and U and their rms, (channel, y, x) in one flux unit. `sigma` is NaN in the pixels
                that do not count.
            stokes_i: Stokes I and its rms, shaped alike, if there is any.
        """
        weight = inverse_variance(q + u, sigma)
        self.weight[:, rows] = self.lattice.binned(weight)
        for sums, values in zip(self.polarisation, (q, u), strict=True):
            sums[:, rows] = self.lattice.binned(weighted(values, weight))
        if stokes_i:
            self.stokes_i[:, rows] = self.lattice.binned(stokes_i_sums(response, stokes_i[0], stokes_i[1], weight))


def _pieces(sums: CellSums) -> list[slice]:
    step = max(1, _PIECE_VOXELS // len(sums.weight))
    return [slice(start, start + step) for start in range(0, sums.count.size, step)]


def _drop_spikes(sums: CellSums, variance: np.ndarray) -> np.ndarray:
    """Takes single channels that stand far above the others out of `sums`. Returns the cells that lost one."""
    channels = len(sums.weight)
    values, weight = sums.polarisation.reshape(2, channels, -1), sums.weight.reshape(channels, -1)
    chi2_threshold, gain = outlier_chi2(channels * _SPIKE_CELLS), (sums.count / variance).ravel()
    spikes: np.ndarray = np.zeros(weight.shape, bool)
    for piece in _pieces(sums):
        power = np.square(values[..., piece]).sum(0) * gain[piece] / weight[:, piece].clip(1e-30)
        suspects = np.flatnonzero(power.max(0) > chi2_threshold)
        power = power[:, suspects]
        typical = typical_variance(torch.from_numpy(power), torch.from_numpy(power > 0)).numpy()
        spikes[:, piece.start + suspects] = power > chi2_threshold * typical
    spikes = spikes.reshape(sums.weight.shape)
    for channel in np.flatnonzero(spikes.any((1, 2))):
        spikes[channel] = ndimage.maximum_filter(spikes[channel], 3)
        sums.polarisation[:, channel, spikes[channel]] = sums.weight[channel, spikes[channel]] = 0
    return np.asarray(spikes.any(0))


@dataclass(frozen=True, eq=False)
class Cells:
    """A cell's Faraday spectrum is the sum of those of its pixels, each of which is in units of its own noise."""

    response: Response
    count: np.ndarray  # (y, x), as are all but the spectra
    noise: np.ndarray  # of one pixel over the band, in the flux unit
    channels: np.ndarray
    had_spike: np.ndarray
    total_power: dict[float, np.ndarray]  # summed over the channels, by the FWHM of the smoothing before it
    weighted: Tensor  # (2, channel, cell)
    weight_sq: Tensor  # (channel, cell)
    common: Tensor | None  # the artefact of each cell, as `prepare_common` leaves it

    @classmethod
    def of(cls, sums: CellSums, response: Response, smoothings: tuple[float, ...], device: str = "cpu") -> "Cells":
        """Whitens `sums`, reusing its arrays. The spectra go to that torch `device`; `response` is on the CPU."""
        lattice, count, channels = sums.lattice, sums.count, len(sums.weight)
        had_spike = _drop_spikes(sums, lattice.variance(count, 0).clip(1e-6))
        data, weight = sums.polarisation.reshape(2, channels, -1), sums.weight.reshape(channels, -1)
        common: np.ndarray | None = None
        noise, root_count = np.zeros(count.size, np.float32), np.sqrt(count).ravel()
        for piece in _pieces(sums):
            cell_weight = torch.from_numpy(weight[:, piece])
            q, u = torch.from_numpy(data[..., piece]) / cell_weight
            spectra = Spectra.whiten(response, q, u, cell_weight.rsqrt()).with_artefact()
            data[..., piece], weight[:, piece] = spectra.data.numpy() * root_count[piece], spectra.weight.numpy()
            noise[piece] = spectra.noise.nan_to_num(0.0, 0.0).numpy() * root_count[piece]
            if spectra.common is not None:
                common = np.empty((*spectra.common.shape[:-1], count.size), np.float32) if common is None else common
                common[..., piece] = spectra.common.numpy()
        total_power = {beams: np.zeros_like(count) for beams in smoothings}
        for planes in np.array_split(data.reshape(-1, *count.shape), 1 + data.size // (4 * _PIECE_VOXELS)):
            for beams, power in total_power.items():
                for plane in lattice.smoothed(planes, beams):
                    power += plane * plane
        if common is not None:
            for piece in _pieces(sums):
                prepare_common(*(torch.from_numpy(part[..., piece]) for part in (data, weight, common)))
        data *= weight
        valid = np.count_nonzero(sums.weight, 0).astype(np.float32)
        weighted, weight_sq = (torch.from_numpy(part).to(device) for part in (data, np.square(weight, out=weight)))
        artefact = None if common is None else torch.from_numpy(common).to(device)
        noise_map = noise.reshape(count.shape)
        return cls(response, count, noise_map, valid, had_spike, total_power, weighted, weight_sq, artefact)

    def faraday_spectra(self, depths: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """Synthesises the cells' Faraday spectra at these `depths` (in resolutions), and then at minus them.

        Returns:
            For each sign: the depths; the spectra (2, y, x, depth), with phases at lambda0^2; and (y, x, depth), the
            S/N^2 of a source that is as bright as `noise`.
        """
        synthesis, shape = RMSynthesis.matched(self.response, depths), self.count.shape
        inflation = self.response.depth_variance(torch.tensor(depths, dtype=torch.float32)).to(self.weighted.device)
        norms, both = synthesis.template_power(self.weight_sq, self.common), synthesis.at_both_signs(self.weighted)
        for sign, spectra, norm in zip((1, -1), both, norms, strict=True):
            spectra *= (norm * inflation).add_(1e-20).rsqrt_()
            yield sign * depths, spectra.unflatten(1, shape), (norm / inflation).unflatten(0, shape)
