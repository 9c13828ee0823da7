"""Chi^2 of a model at many points, as a Gaussian in its complex amplitudes.

Points come in blocks, shaped (block, row, point), each of one pixel. A block is worked out on the fewest nodes, and
with the fewest samples within a channel, that are accurate for all its points.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..band import TYPICAL_INDEX
from ..batched import inner, power, times, where, without_common
from ..spectra import Spectra
from ..terms import THIN
from .amplitudes import RIDGE, Amplitudes
from .channels import ERROR_SIGMA, Channels, on_nodes
from .model import QUModel, Values

# Blocks hold a multiple of this many points. No vector instruction then has a remainder, which would round otherwise.
LANES = 32
_AT_ONCE = {"cpu": 2**17, "cuda": 2**25}  # values in each array: on a CPU, what stays in its cache
_SAMPLES = (1, 2, 3, 4, 6, 8, 12, 16, 32)  # within a channel
# The error of each Gauss-Legendre rule for a wave that turns by t from a channel's middle to its edge, over t^(2 n).
_LN_ERRORS = [
    2 * n * math.log(2) + 4 * math.lgamma(n + 1) - math.log(2 * n + 1) - 3 * math.lgamma(2 * n + 1) for n in _SAMPLES
]
_gauss_legendre = cache(np.polynomial.legendre.leggauss)


@dataclass(frozen=True)
class Shapes:
    """Some blocks' components at unit amplitude, and their data, as (block, 2, channel, point or 1).

    A last channel for each component holds the ridge on its amplitude.
    """

    blocks: Tensor
    components: list[Tensor]
    data: Tensor
    rest_chi2: Tensor  # (block, 1)

    def orthogonalised(self) -> Tensor:
        """`Amplitudes.packed`, by modified Gram-Schmidt, which float32 can do where normal equations fail."""
        columns, norms, slopes = [*self.components, self.data], [], []
        seen = [power(column) for column in self.components]
        for k in range(len(self.components)):
            norms.append(power(columns[k]) if k else seen[0])
            for later in range(k + 1, len(columns)):
                real, imag = (part / norms[k] for part in inner(columns[k], columns[later]))
                columns[later] = columns[later] - times(columns[k], real[:, None], imag[:, None])
                slopes += [real, imag]
        packed = torch.stack([power(columns[-1]), *seen, *norms, *slopes]).double()
        packed[0] += self.rest_chi2
        return packed


class Likelihood:
    def __init__(self, spectra: Spectra, origin: Tensor, max_depth: float, reach: float) -> None:
        """
        Args:
            spectra: In float64. Their weight is the signal of the brightest thin source that the prior allows.
            origin: (pixel), the depth from which points count theirs.
            max_depth: The end of the prior, in resolutions.
            reach: Up to how many resolutions from the origin it is worth making nodes.
        """
        self.spectra, self.origin, self.max_depth = spectra, origin, max_depth
        self.reference, self.null_chi2 = spectra.response.reference, power(spectra.data)
        channels = Channels.of(spectra, origin)
        self._tolerance = ERROR_SIGMA / (self.null_chi2 - 2 * spectra.channels).clamp_min(100).sqrt()
        self._levels = [*on_nodes(channels, self.reference, self._tolerance, reach), channels]
        self._reaches = torch.stack([level.reach for level in self._levels], 1)
        self._widest, self._typical = (
            float(channels.half_width.max()),
            float(channels.half_width[0].square().mean()) ** 0.5,
        )
        self._steepest = float((channels.half_width / (channels.offset + self.reference)).max())

    def __len__(self) -> int:
        return len(self.origin)

    def _needs(self, model: QUModel, values: Values, pixel: Tensor) -> tuple[Tensor, Tensor]:
        """For each block, its place in `_levels` and in `_SAMPLES`."""
        extent = model.extent(values)
        depth = (values.depth + self.origin[pixel, None, None]).abs()
        farthest = (depth + extent).amax((1, 2))
        # What a channel passes of a deep component changes across the band, which is a slow wave too.
        reach = (values.depth.abs() + extent).amax((1, 2)) + 2 * self._steepest * farthest
        level = (reach[:, None] <= self._reaches[pixel]).byte().argmax(1)
        if not all(term.compact for term in model.terms):
            level[:] = len(self._levels) - 1
        ln_turn = (2 * farthest * self._widest + 2 * self._steepest).log()
        errors = ln_turn[:, None] * 2 * ln_turn.new_tensor(_SAMPLES) + ln_turn.new_tensor(_LN_ERRORS)
        # One sample comes with the factor 1 - t^2 / 6 for the turn t, which leaves the envelope's change in a channel.
        turn, change = 2 * self._typical * depth, 2 * self._typical * extent + self._steepest
        errors[:, 0] = (turn * change / 3 + change.square() / 6 + turn.square().square() / 120).amax((1, 2)).log()
        return level, (errors[:, :-1] > self._tolerance[pixel, None].log()).sum(1)

    def _samples(self, channels: Channels, pixel: Tensor, count: int, spare: int) -> Tensor:
        """(6, block, sample, channel, 1): offset, the origin's phase, weight, lambda^2, ln of frequency, half-width."""
        offset, half_width, weight = (
            functional.pad(values[pixel], (0, spare))[:, None]
            for values in (channels.offset, channels.half_width, channels.weight)
        )
        place, share = (offset.new_tensor(values)[:, None] for values in _gauss_legendre(count))
        within = place * half_width
        ln_lambda_sq = (offset + within + self.reference).log()
        # A channel is flat in frequency, and a source falls across it.
        share = share * ((-1.5 - TYPICAL_INDEX / 2) * ln_lambda_sq).exp()
        log_freq = 0.5 * (self.spectra.reference[pixel, None, None].log() - ln_lambda_sq)
        phase, weight = 2 * self.origin[pixel, None, None] * within, weight * share / share.sum(1, keepdim=True)
        columns = (
            offset + within,
            phase,
            weight,
            offset + within + self.reference,
            log_freq,
            half_width.expand_as(phase),
        )
        return torch.stack(columns)[..., None]

    @staticmethod
    def _component(model: QUModel, k: int, values: Tensor, samples: Tensor) -> Tensor:
        """(block, 2, channel, point), from the fields of `Values` and the depth from 0, (6, block, 1, 1, point)."""
        depth, sigma, delta, index, screen, absolute = values
        offset, phase, size, lambda_sq, log_freq, half_width = samples
        if offset.shape[1] == 1:
            size = (absolute.square() * (-2 / 3 * half_width.square() * size)).add_(size)
        phase = (2 * depth * offset).add_(phase)
        waves = phase.new_empty(2, *phase.shape)
        torch.cos(phase, out=waves[0])
        torch.sin(phase, out=waves[1])
        if model.index != "tied":
            size = (index * log_freq).exp_().mul_(size)
        if model.terms[k].name != THIN.name or model.behind_screen:
            size = model.envelope(k, sigma, delta, screen, lambda_sq) * size
        waves = waves.movedim(0, 2)
        waves = times(waves, size.real, size.imag) if size.is_complex() else waves.mul_(size[:, :, None])
        return sum(waves.unbind(1)[1:], waves[:, 0])

    def _stacked(self, values: Values, pixel: Tensor) -> Tensor:
        return torch.stack([*vars(values).values(), values.depth + self.origin[pixel, None, None]])

    def _shapes(
        self, model: QUModel, values: Tensor, pixel: Tensor, blocks: Tensor, channels: Channels, count: int
    ) -> Iterator[Shapes]:
        pixel, values, spare = pixel[blocks], values[:, blocks, :, None, None], model.count
        samples = self._samples(channels, pixel, count, spare).to(values.dtype)
        data, common = (
            None if part is None else functional.pad(part[pixel], (0, spare))[..., None].to(values.dtype)
            for part in (channels.data, channels.common)
        )
        assert data is not None
        size = max(1, _AT_ONCE[values.device.type] // (samples[0, 0].numel() * values.shape[-1]))
        for part in (slice(start, start + size) for start in range(0, len(blocks), size)):
            components = []
            for k in range(spare):
                shape = self._component(model, k, values[:, part, k], samples[:, part])
                components.append(without_common(shape, None if common is None else common[part]))
                components[-1][:, 0, k - spare] = RIDGE**0.5
            yield Shapes(blocks[part], components, data[part], channels.rest_chi2[pixel[part], None])

    def shapes(self, model: QUModel, points: Tensor, pixel: Tensor) -> Iterator[Shapes]:
        """Covers the blocks of `points` once, in float32. `pixel` (block) is that of each."""
        values = model.values(points)
        level, rule = self._needs(model, values, pixel)
        kind, stacked = level * len(_SAMPLES) + rule, self._stacked(values, pixel).float()
        for number in kind.unique().tolist():
            channels, count = self._levels[number // len(_SAMPLES)], _SAMPLES[number % len(_SAMPLES)]
            for blocks in where(kind == number).split(max(1, 2**18 // (count * channels.weight.shape[1]))):
                yield from self._shapes(model, stacked, pixel, blocks, channels, count)

    def amplitudes(self, model: QUModel, points: Tensor, pixel: Tensor) -> Amplitudes:
        """Their Gaussian at points (pixel, row, point). Neighbouring points should be alike, to share their nodes."""
        size = 2 * LANES
        blocks = points.unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1)
        packed = points.new_empty(Amplitudes.packed_rows(model.count), len(blocks), size)
        for shapes in self.shapes(model, blocks, pixel.repeat_interleave(points.shape[2] // size)):
            packed[:, shapes.blocks] = shapes.orthogonalised()
        return Amplitudes(packed.view(len(packed), len(pixel), -1), model.count)

    def on_channels(self, model: QUModel, points: Tensor, amplitude: Tensor | None = None) -> Tensor:
        """Whitened model spectra (pixel, 2, channel, point) as observed, in float64.

        `points` are (pixel, row, point), and `amplitude` (pixel, component, point) is the best one if not given.
        """
        values, pixel = model.values(points), torch.arange(len(self), device=points.device)
        stacked, rule = self._stacked(values, pixel), self._needs(model, values, pixel)[1]
        offset = self._levels[-1].offset
        total = points.new_empty(len(self), 2, offset.shape[1], points.shape[2])
        for number in rule.unique().tolist():
            for shapes in self._shapes(
                model, stacked, pixel, where(rule == number), self._levels[-1], _SAMPLES[number]
            ):
                best = Amplitudes(shapes.orthogonalised(), model.count).best()[0]
                found = summed(shapes.components, best if amplitude is None else amplitude[shapes.blocks])
                total[shapes.blocks] = found[:, :, : -model.count]
        phase = (2 * self.origin[:, None] * offset)[..., None]
        return times(total, phase.cos(), phase.sin())


def summed(components: list[Tensor], amplitude: Tensor) -> Tensor:
    """The components (block, 2, channel, point) times their complex amplitudes (block, component, point)."""
    real, imag = (part.to(components[0].dtype) for part in (amplitude.real, amplitude.imag))
    parts = [times(shape, real[:, k, None], imag[:, k, None]) for k, shape in enumerate(components)]
    return sum(parts[1:], parts[0])
