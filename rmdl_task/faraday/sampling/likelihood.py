"""The fit's likelihood and optimiser, at many points for each spectrum: each point is fitted as a pixel of its own."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..batched import PerPixel, power, scaled, solve, where
from ..fitting.least_squares import Fit, evaluate, linearise, minimise, solve_amplitudes
from ..spectra import Spectra
from .amplitudes import Amplitudes
from .model import QUModel

_CPU_AT_ONCE, _GPU_AT_ONCE = 2**17, 2**25  # values in each array: on a CPU, what stays in its cache
_DESCENT_VALUES = 4  # times as many in a descent, whose later steps have few points left
_MOST_COPIED_COLUMNS = 2  # beyond which the copies cost more than a call for each spectrum
_TOLERANCE_CHI2 = 0.1


@dataclass(frozen=True)
class Modes:
    """The end points of several descents on each spectrum, in the sampler's coordinates."""

    points: Tensor  # (pixel, start, row)
    cost: Tensor  # (pixel, start): chi^2 plus the priors
    curvature: Tensor  # (pixel, start, row, row): half that of the cost

    def joined(self, other: "Modes") -> "Modes":
        return Modes(*(torch.cat(pair, 1) for pair in zip(vars(self).values(), vars(other).values(), strict=True)))

    def take(self, pixels: Tensor) -> "Modes":
        return Modes(*(part[pixels] for part in vars(self).values()))

    @property
    def best(self) -> Tensor:
        """(pixel, row): the point with the lowest cost."""
        return self.points.take_along_dim(self.cost.argmin(1)[:, None, None], 1)[:, 0]


def _at_once(like: Tensor) -> int:
    return _GPU_AT_ONCE if like.is_cuda else _CPU_AT_ONCE


def _as_pixels(points: Tensor) -> Tensor:
    """From the sampler's (pixel, row, point) to the fit's (row, pixel x point)."""
    return points.transpose(0, 1).flatten(1).float()


@dataclass(frozen=True)
class Likelihood(PerPixel):
    """The likelihood of a group of spectra, in the form in which the sampler evaluates it.

    Amplitudes are those before depolarisation, and a spectrum's weight is the signal at the top of their prior.
    """

    spectra: Spectra
    compressed: Spectra  # the same in bins, where those can stand in for the channels

    def __len__(self) -> int:
        return len(self.spectra)

    @property
    def null_chi2(self) -> Tensor:
        """(pixel): chi^2 for no polarisation."""
        return power(self.spectra.data.double())

    def _pieces(
        self, model: QUModel, points: Tensor, pixel: Tensor, share: int = 1
    ) -> Iterator[tuple[Spectra, Tensor]]:
        """Splits points (row, point) of these `pixel` (point) into pieces, with a copy of the spectrum for each."""
        size = max(1, share * _at_once(pixel) // (len(self.compressed.weight) * model.count))
        for piece_points, piece_pixel in zip(points.split(size, 1), pixel.split(size), strict=True):
            yield self.compressed.take(piece_pixel), piece_points

    def _pieces_by_spectrum(self, model: QUModel, points: Tensor, pixel: Tensor) -> Iterator[tuple[Spectra, Tensor]]:
        """The same for `points` (pixel, row, point), but the columns of instrument terms are not copied if many."""
        common, count = self.compressed.common, points.shape[2]
        if common is None or len(common) <= _MOST_COPIED_COLUMNS or common.is_cuda:
            yield from self._pieces(model, _as_pixels(points), pixel.repeat_interleave(count))
            return
        bare = replace(self, compressed=replace(self.compressed, common=None))
        for spectrum_points, row in zip(points, pixel.split(1), strict=True):
            for spectra, piece_points in bare._pieces(model, spectrum_points.float(), row.expand(count)):
                yield replace(spectra, common=common[..., row]), piece_points

    def amplitudes(self, model: QUModel, points: Tensor, pixel: Tensor) -> Amplitudes:
        """The Gaussian in the amplitudes at `points` (pixel, row, point) of these `pixel`, computed on the bins."""
        pieces = []
        for spectra, piece_points in self._pieces_by_spectrum(model, points, pixel):
            linear = solve_amplitudes(model, spectra, piece_points, model.ridge(spectra))
            pieces.append((linear.fit.cost, linear.fit.amplitude, linear.curvature, linear.ridge))
        return Amplitudes(*(torch.cat(part, -1).unflatten(-1, (len(pixel), -1)) for part in zip(*pieces, strict=True)))

    def _linearised(self, model: QUModel, points: Tensor, pixel: Tensor) -> tuple[Tensor, Tensor]:
        pieces = [linearise(model, *piece) for piece in self._pieces(model, points, pixel)]
        cost, system = (torch.cat(part, -1) for part in zip(*pieces, strict=True))
        return cost.nan_to_num(torch.inf), system

    def descend(self, model: QUModel, starts: Tensor, pixel: Tensor, max_steps: int, least_gain: float = 0.0) -> Modes:
        """Descends from `starts` (pixel, start, row). A start moves only if a step would gain `least_gain` in chi^2."""
        count, points = starts.shape[1], _as_pixels(starts.mT)
        pixel, moving = pixel.repeat_interleave(count), torch.arange(points.shape[1], device=pixel.device)
        cost, system = points.new_empty(len(pixel)), points.new_empty(len(points), len(points) + 1, len(pixel))
        if least_gain:
            cost, system = self._linearised(model, points, pixel)
            moving = where((solve(system[:, :-1], system[:, -1]) * system[:, -1]).sum(0) > least_gain)
        if len(moving):
            pieces, first = self._pieces(model, points[:, moving], pixel[moving], _DESCENT_VALUES), 0
            for spectra, piece_points in pieces:
                places = moving[first : (first := first + len(spectra))]
                tolerance = least_gain or _TOLERANCE_CHI2
                start_group = None if least_gain else places // count - places[:1] // count
                fit = minimise(model, spectra, piece_points, tolerance, max_steps, start_group=start_group)
                points[:, places] = fit.parameters
            cost[moving], system[..., moving] = self._linearised(model, points[:, moving], pixel[moving])
        parts = points.T, cost, _positive_definite(system[:, :-1].permute(2, 0, 1).double())
        return Modes(*(part.double().unflatten(0, (-1, count)) for part in parts))

    def on_channels(self, model: QUModel, point: Tensor) -> tuple[Fit, Tensor]:
        """The fit at a `point` (pixel, row) on all channels; and (pixel) by how much its chi^2 on the bins is less."""
        parameters = point.T.float().contiguous()
        fit = evaluate(model, self.spectra, parameters)
        binned = len(self.compressed.weight) < len(self.spectra.weight)
        return fit, (fit.chi2 - evaluate(model, self.compressed, parameters).chi2 if binned else 0 * fit.chi2).double()

    def signals(self, model: QUModel, points: Tensor, amplitude: Tensor) -> Tensor:
        """Computes the model spectra of posterior draws, for a likelihood of one spectrum.

        Args:
            model: The model that was sampled.
            points: (1, row, point), in the sampler's coordinates.
            amplitude: (1, component, point): complex, over the top of the prior.

        Returns:
            Q + iU over the noise of each channel, (point, channel).
        """
        pieces = []
        size = max(1, _at_once(points) // len(self.spectra.weight))
        split = zip(_as_pixels(points).split(size, 1), amplitude[0].split(size, 1), strict=True)
        for piece_points, piece_amplitude in split:
            spectra = replace(self.spectra, common=None).take(torch.zeros_like(piece_points[0], dtype=torch.long))
            real_and_imag = torch.stack([piece_amplitude.real, piece_amplitude.imag], 1).float()
            parts = scaled(model.shapes(piece_points, spectra)[0], real_and_imag)
            pieces.append(torch.complex(*parts.sum(0)).T)
        return torch.cat(pieces)


def _positive_definite(curvature: Tensor) -> Tensor:
    """(point, row, row). Float32 can leave a long, narrow valley with less curvature than its prior alone gives."""
    curvature = ((curvature + curvature.mT) / 2).nan_to_num(0.0, 0.0, 0.0)
    above_floor = curvature - 0.5 * torch.eye(curvature.shape[1], device=curvature.device)
    if len(rows := where(torch.linalg.cholesky_ex(above_floor).info)):
        size, axes = torch.linalg.eigh(curvature[rows])
        curvature[rows] = (axes * size.abs().clamp_min(1)[:, None]) @ axes.mT
    return curvature


def in_units_of(spectra: Spectra, top_flux: Tensor) -> Spectra:
    """Rescales spectra as `Likelihood` takes them, so that the prior on amplitudes ends at 1.

    Args:
        spectra: The whitened data.
        top_flux: (pixel): the largest polarised flux before depolarisation, in the flux unit.
    """
    weight = spectra.weight * (top_flux / spectra.noise)
    return replace(spectra, weight=weight, response=spectra.response.before_depolarisation())
