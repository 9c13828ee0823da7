"""The spectra of a block of cells, summed from its faint pixels and cleaned as single spectra are."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ...faraday.band import TYPICAL_INDEX
from ...faraday.batched import without_common
from ...faraday.noise.outliers import outlier_chi2, typical_variance
from ...faraday.response import Response
from ...faraday.search import LEAST_SHARE_LEFT
from ...faraday.spectra import Spectra
from .lattice import Lattice

_PIECE_VOXELS = 2**17  # whitened at once, so that the block is held only once
_SPIKE_CELLS = 9  # a spike's channel is dropped in the cells round it too, which hold its wings


def thin_templates(response: Response, depths: np.ndarray) -> np.ndarray:
    """(2, channel, depth): what the channels see of a thin source that is 1 at lambda0^2."""
    return response.template(torch.tensor(depths, dtype=torch.float32), torch.ones(1, 1)).numpy()


def inverse_variance(values: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """0 where the values or their rms are not finite."""
    with np.errstate(all="ignore"):
        return torch.from_numpy(1 / np.square(sigma) + 0 * values).nan_to_num_(0.0, 0.0, 0.0).numpy()


def weighted(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The product, with 0 for flags."""
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(values * weight).nan_to_num_(0.0, 0.0, 0.0).numpy()


def stokes_i_sums(response: Response, total: np.ndarray, sigma_i: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """(3, ...) from (channel, ...): the first over the second is Stokes I at lambda0^2, and the third over the
    second squared is its variance. It has the weights and the template of Q and U, so that their bias cancels in P / I.
    """
    shape = (TYPICAL_INDEX * response.log_freq[:, 0]).exp().numpy()
    weight = weight * np.isfinite(total + sigma_i)
    parts = (weighted(total, weight), weight, np.square(weighted(sigma_i, weight)))
    gains = (shape, shape**2, shape**2 * float(response.variance_at_zero))
    return np.stack([np.tensordot(gain, part, 1) for gain, part in zip(gains, parts, strict=True)])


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
        """For a block in which the pixels of the mask `pooled` count."""
        count = lattice.binned(pooled)
        parts = (np.zeros((*axes, *count.shape), np.float32) for axes in ((2, channels), (channels,), (3,)))
        return cls(lattice, count, *parts)

    def add(
        self, rows: slice, response: Response, q: np.ndarray, u: np.ndarray, sigma: np.ndarray, stokes_i: tuple = ()
    ) -> None:
        """The (channel, y, x) pixels of these rows of cells, with NaN in `sigma` for those that do not count."""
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
    price, scale = outlier_chi2(channels * _SPIKE_CELLS), (sums.count / variance).ravel()
    spikes: np.ndarray = np.zeros(weight.shape, bool)
    for piece in _pieces(sums):
        power = np.square(values[..., piece]).sum(0) * scale[piece] / weight[:, piece].clip(1e-30)
        suspects = np.flatnonzero(power.max(0) > price)
        power = power[:, suspects]
        typical = typical_variance(torch.from_numpy(power), torch.from_numpy(power > 0)).numpy()
        spikes[:, piece.start + suspects] = power > price * typical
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
    weighted: np.ndarray  # (2 x channel, cell)
    weight_sq: np.ndarray  # (channel, cell)
    common: np.ndarray | None  # (2 x channel, cell): the artefact, scaled for `faraday_spectra`

    @classmethod
    def of(cls, sums: CellSums, response: Response, smoothings: tuple[float, ...]) -> "Cells":
        """It takes over the arrays of `sums`."""
        lattice, count, channels = sums.lattice, sums.count, len(sums.weight)
        had_spike = _drop_spikes(sums, lattice.variance(count, 0).clip(1e-6))
        data, weight = sums.polarisation.reshape(2, channels, -1), sums.weight.reshape(channels, -1)
        common = np.zeros_like(data) if response.covariance.artefact else None
        noise, root_count = np.zeros(count.size, np.float32), np.sqrt(count).ravel()
        for piece in _pieces(sums):
            own = torch.from_numpy(weight[:, piece])
            q, u = torch.from_numpy(data[..., piece]) / own
            spectra = Spectra.whiten(response, q, u, own.rsqrt()).with_artefact()
            data[..., piece], weight[:, piece] = spectra.data.numpy() * root_count[piece], spectra.weight.numpy()
            noise[piece] = spectra.noise.nan_to_num(0.0, 0.0).numpy() * root_count[piece]
            if common is not None and spectra.common is not None:
                common[..., piece] = spectra.common.numpy()
        total_power = {beams: np.zeros_like(count) for beams in smoothings}
        for planes in np.array_split(data.reshape(-1, *count.shape), 1 + data.size // (4 * _PIECE_VOXELS)):
            for beams, power in total_power.items():
                for plane in lattice.smoothed(planes, beams):
                    power += plane * plane
        for piece in _pieces(sums) if common is not None else ():
            shape = torch.from_numpy(common[..., piece])  # type: ignore[index]
            data[..., piece] = without_common(torch.from_numpy(data[..., piece]), shape).numpy()
            shape *= (2 - shape.square().sum((0, 1))).sqrt() * torch.from_numpy(weight[:, piece])
        data *= weight
        valid = np.count_nonzero(sums.weight, 0).astype(np.float32)
        flat = None if common is None else common.reshape(2 * channels, -1)
        weight_sq = np.square(weight, out=weight)
        return cls(
            response,
            count,
            noise.reshape(count.shape),
            valid,
            had_spike,
            total_power,
            data.reshape(2 * channels, -1),
            weight_sq,
            flat,
        )

    def _matched(self, templates: Tensor, spectra: np.ndarray) -> Tensor:
        """(sign, 2, cell, depth): inner products with (2, channel, depth) templates, and with those at minus the depth.

        The second are their conjugates, so four real products serve both.
        """
        parts = torch.from_numpy(spectra).unflatten(0, (2, -1))
        (ac, ad), (bc, bd) = ((part.T @ torch.cat(list(templates), 1)).chunk(2, 1) for part in parts)
        found = ac.new_empty(2, 2, *ac.shape)
        for sign, (real, imag) in zip((1, -1), found, strict=True):
            torch.add(ac, bd, alpha=sign, out=real)
            torch.sub(bc, ad, alpha=sign, out=imag)
        return found

    def faraday_spectra(self, depths: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """For these depths and then for minus them: the depths; the spectra (2, y, x, depth), with phases at
        lambda0^2; and (y, x, depth), the S/N^2 of a source that is as bright as `noise`.
        """
        templates, shape = torch.from_numpy(thin_templates(self.response, depths)), self.count.shape
        inflation = self.response.depth_variance(torch.tensor(depths, dtype=torch.float32))
        whole = torch.from_numpy(self.weight_sq).T @ templates.square().sum(0)
        lost = [None] * 2 if self.common is None else self._matched(templates, self.common).square_().sum(1)
        for sign, spectra, part in zip((1, -1), self._matched(templates, self.weighted), lost, strict=True):
            norm = whole if part is None else torch.maximum(whole - part, LEAST_SHARE_LEFT * whole)
            spectra *= (norm * inflation).add_(1e-20).rsqrt_()
            yield sign * depths, spectra.unflatten(1, shape), (norm / inflation).unflatten(0, shape)
