"""Incremental mixture importance sampling (Raftery & Bao 2010), with the amplitudes integrated out.

Kernels are put on the modes first. Each round then adds some where the weights are highest, which is where the mixture
is too thin, shaped by the curvature there. All points are weighted by the whole mixture, so none is wasted.
"""

import math
from dataclasses import dataclass, fields
from functools import lru_cache

import torch
from scipy import special
from torch import Tensor

from ..batched import where
from ..vectorised import exp, log
from .compression import CLEAR_SNR
from .deviates import uniform
from .kernels import DOF, FreeDepths, Kernels, density, ln_gaussian_prior, relative_density
from .model import QUModel
from .modes import ModeFinder

_BLOCK = 64  # points from one kernel
_BLOCKS_A_KERNEL = (1, 1, 1, 1, 2, 2, 2, 4, 4, 8)  # in each round after the first
_MODE_SCALES = (1.0, 1.0, 1.0, 1.2, 1.8)  # of the first kernels. Where there is one mode, they all sit on it
_SCALES = (1.0, 0.7, 1.5, 1.0)  # of a round's kernels. The last leaves its faint components free
_FAINT_SNR = 4.5  # noise reaches this somewhere in a wide range
SEEN_SNR = 5.0  # noise reaches it in about 1 of 10,000 spectra; a fainter component is not seen
_MOST_FREE = 2  # components that a kernel leaves free to be anywhere
_LOG_FLOOR = -300.0  # keeps weights and their squares clear of denormal numbers


@dataclass(frozen=True)
class Effort:
    """How long the sampler works on each spectrum."""

    effective: int = 200  # samples at which to stop: ln Z is then good to 0.07, and a median to 0.09 sigma
    draws: int = 400
    blocks: int = 1  # a factor on the points of every kernel; `deviates.COUNT` allows 8
    every_model: bool = False  # whether sums that can be ruled out are sampled all the same


@dataclass(frozen=True)
class Posterior:
    """The evidence and equally weighted posterior draws of one model. The first axis is the pixel."""

    ln_evidence: Tensor  # over that of no polarisation
    ln_evidence_err: Tensor
    seen_share: Tensor  # of the evidence: that in which every component of a sum is seen
    effective: Tensor  # the number of independent samples that the weighted ones are worth
    chi2: Tensor  # the lowest that any point within the prior had
    points: Tensor  # (pixel, row, draw)
    amplitude: Tensor  # (pixel, component, draw): complex, at lambda0^2, before depolarisation, over the prior's top
    snr: Tensor  # (pixel, component, draw)


@dataclass(frozen=True)
class _Samples:
    points: Tensor
    amplitude: Tensor
    snr: Tensor
    ln_target: Tensor  # (pixel, point): likelihood times prior
    chi2: Tensor

    def take(self, pixels: Tensor) -> "_Samples":
        return _Samples(*(part[pixels] for part in vars(self).values()))

    def joined(self, other: "_Samples") -> "_Samples":
        return _Samples(*(torch.cat(pair, -1) for pair in zip(vars(self).values(), vars(other).values(), strict=True)))


@lru_cache(maxsize=4)
def _stretch(seed: int, device: torch.device) -> Tensor:
    """What turns Gaussian deviates into Student's, for each point of the sequence. It goes with its first row."""
    place = uniform(seed, 1, device)[0]
    return place.new_tensor(DOF / 2 / special.gammaincinv(DOF / 2, place.cpu().numpy())).sqrt()


def _inverse(matrices: Tensor) -> Tensor:
    """Without a check, for which a GPU would wait: `Modes.curvature` is positive definite."""
    return torch.linalg.inv_ex(matrices).inverse


def _resampled(weight: Tensor, count: int) -> Tensor:
    """(pixel, count): points in proportion to their weight (pixel, point), by systematic resampling."""
    upper = weight.cumsum(1)
    marks = (torch.arange(count, device=weight.device) + 0.5) / count * upper[:, -1:]
    return torch.searchsorted(upper, marks).clamp_max(weight.shape[1] - 1)


class _Run:
    """One model on one batch. It holds the pixels that are not finished."""

    def __init__(self, finder: ModeFinder, model: QUModel, effort: Effort) -> None:
        self.finder, self.likelihood, self.model, self.effort = finder, finder.likelihood, model, effort
        search = finder.instrument.search
        self.pixel = torch.arange(len(self.likelihood), device=search.depths.device)
        self._sets = 1 if len(model.rows) < 3 and model.count == 1 else 2  # of kernels, in each round
        self._fewer = model.smaller(_MOST_FREE)
        leftovers = [finder.leftover(smaller).snr_sq.T for smaller in self._fewer] or [finder.data_snr_sq]
        self.depths = FreeDepths.of(leftovers, -search.max_depth - search.step / 2, search.step)
        self._uniform = uniform(finder.seed, 1 + len(model.rows) + 2 * model.count, self.pixel.device)[1:]
        self._null_chi2, self._beyond_bins_chi2 = self.likelihood.null_chi2, finder.leftover(model).beyond_bins_chi2

    def _evaluated(self, points: Tensor, across: Tensor, along: Tensor) -> _Samples:
        model, likelihood, depths = self.model, self.likelihood, self.model.rows_of("depth")
        max_depth = model.limits.depth
        outside, within = (points[:, depths].abs() > max_depth).any(1), points.clone()
        within[:, depths] = points[:, depths].clamp(-max_depth, max_depth)
        gaussian = likelihood.amplitudes(model, within, self.pixel)
        gaussian.least += self._beyond_bins_chi2[self.pixel, None]
        amplitude, ln_target = gaussian.draw(across, along)
        ln_target += ln_gaussian_prior(model, points) - model.count * math.log(2 * max_depth)
        ln_target += self._null_chi2[self.pixel, None] / 2
        ln_target = ln_target.masked_fill(outside | ln_target.isnan(), -torch.inf)
        return _Samples(points, amplitude, gaussian.snr(amplitude), ln_target, gaussian.least_chi2())

    def _draw(self, kernels: Kernels, blocks: int, first: int) -> _Samples:
        """With the deviates from place `first` on."""
        rows, part = len(self.model.rows), slice(first, first + kernels.centre.shape[1] * blocks * _BLOCK)
        place, across, along = self._uniform[:, part].split([rows, self.model.count, self.model.count])
        stretch = _stretch(self.finder.seed, place.device)[part]
        points = kernels.draw(torch.special.ndtri(place), stretch, self.depths)
        return self._evaluated(points, torch.special.ndtri(across), along)

    def _first_kernels(self) -> tuple[Kernels, Tensor]:
        """Kernels on the modes of this model and of its smaller ones; and the lowest chi^2 of the modes."""
        model, modes, pixel = self.model, self.finder.modes(self.model), self.pixel
        middle = modes.cost.new_full((model.count, 1), 0.5)
        at_modes = self._evaluated(modes.points.mT, 0 * middle, middle)
        ln_target, none_free = at_modes.ln_target, pixel.new_zeros(len(pixel), 1, model.count, dtype=torch.bool)
        parts, covered, score = [], torch.zeros_like(ln_target), -modes.cost
        relabelled = modes.points[..., pixel.new_tensor([model.relabelled_rows(order) for order in model.relabellings])]
        for scale in _MODE_SCALES * self._sets:
            chosen = score.argmax(1)
            centre, precision = modes.points[pixel, chosen, None], modes.curvature[pixel, chosen, None] / scale**2
            parts.append((centre, _inverse(precision), none_free))
            covered += relative_density(relabelled - centre[:, None], precision).sum(2)
            score = ln_target - covered.log()
        if model.count == 1:
            faint = self.finder.data_snr_sq.amax(1) < CLEAR_SNR**2
            parts[1] = (*parts[1][:2], faint[:, None, None])
        for smaller, gone in self._fewer.items():
            smaller_modes, rows = self.finder.modes(smaller), pixel.new_tensor(model.rows_without(*gone))
            centre, covariance, free = (torch.zeros_like(part) for part in parts[0])
            centre[:, 0, rows], free[..., gone] = smaller_modes.best, True
            covariance[:, 0, rows[:, None], rows] = _inverse(
                smaller_modes.curvature[pixel, smaller_modes.cost.argmin(1)]
            )
            parts += [(centre, scale**2 * covariance, free) for scale in _MODE_SCALES[-3:]]
        return Kernels(model, *(torch.cat(part, 1) for part in zip(*parts, strict=True))), at_modes.chi2.amin(1)

    def _next_kernels(self, samples: _Samples, weight: Tensor) -> Kernels:
        scale = weight.new_tensor(_SCALES * self._sets)
        # The squared weights are what each point adds to the variance.
        chosen = _resampled(weight.square(), len(scale))[:, None]
        starts = samples.points.take_along_dim(chosen, 2).mT
        # Only a point that is far above the floor of its valley moves: it has found a new mode.
        near = self.likelihood.descend(self.model, starts, self.pixel, 6, 10 + 3 * len(self.model.rows))
        last = torch.arange(len(scale), device=scale.device) % len(_SCALES) == len(_SCALES) - 1
        free = (samples.snr.take_along_dim(chosen, 2).mT < _FAINT_SNR) & last[:, None]
        return Kernels(self.model, near.points, scale[:, None, None] ** 2 * _inverse(near.curvature), free)

    def _posterior(self, samples: _Samples, weight: Tensor, ln_scale: Tensor, least_chi2: Tensor) -> Posterior:
        total, chosen = weight.sum(1), _resampled(weight, self.effort.draws)[:, None]
        # Each block has its own kernel, so only the scatter within blocks counts.
        error = (_BLOCK * weight.unflatten(1, (-1, _BLOCK)).var(2).sum(1)).sqrt() / total
        draws = (part.take_along_dim(chosen, 2) for part in (samples.points, samples.amplitude, samples.snr))
        chi2 = torch.minimum(samples.chi2.amin(1), least_chi2)
        seen = (weight * (samples.snr.amin(1) >= SEEN_SNR * (self.model.count > 1))).sum(1) / total
        return Posterior(total.log() + ln_scale, error, seen, total.square() / weight.square().sum(1), chi2, *draws)

    def run(self) -> Posterior:
        model, effort, finished, order = self.model, self.effort, [], []
        kernels, least_chi2 = self._first_kernels()
        samples, table = self._draw(kernels, effort.blocks, 0), _weighted(kernels.table, effort.blocks)
        mixture = density(model, table, samples.points, self.depths)
        for blocks in (*_BLOCKS_A_KERNEL, 0):
            ln_weight = samples.ln_target - log(mixture)
            ln_scale = ln_weight.amax(1)
            weight = exp((ln_weight - ln_scale[:, None]).nan_to_num(_LOG_FLOOR).clamp_min(_LOG_FLOOR))
            enough = weight.sum(1).square() >= effort.effective * weight.square().sum(1)
            done = enough | (not blocks)
            if len(rows := where(done)):
                order.append(self.pixel[rows])
                finished.append(
                    self._posterior(samples.take(rows), weight[rows], ln_scale[rows], least_chi2[order[-1]])
                )
                if len(rows) == len(done):
                    break
                rows = where(~done)
                self.pixel, self.depths, samples = self.pixel[rows], self.depths.take(rows), samples.take(rows)
                table, mixture, weight = table[rows], mixture[rows], weight[rows]
            kernels = self._next_kernels(samples, weight)
            new = self._draw(kernels, blocks * effort.blocks, weight.shape[1])
            added = _weighted(kernels.table, blocks * effort.blocks)
            table, mixture = torch.cat([table, added], 1), mixture + density(model, added, samples.points, self.depths)
            samples = samples.joined(new)
            mixture = torch.cat([mixture, density(model, table, new.points, self.depths)], 1)
        back = torch.cat(order).argsort()
        return Posterior(
            *(torch.cat([getattr(one, part.name) for one in finished])[back] for part in fields(Posterior))
        )


def _weighted(table: Tensor, blocks: int) -> Tensor:
    """`Kernels.table`, with each density times the number of points drawn from it."""
    table[..., 1] += math.log(blocks * _BLOCK)
    return table


def sample(finder: ModeFinder, model: QUModel, effort: Effort) -> Posterior:
    """Computes the evidence and draws the posterior of one model, for each of the finder's spectra.

    Args:
        finder: It holds the likelihood, and gives the modes on which sampling starts.
        model: The terms and the priors.
        effort: When to stop, and how many draws to keep.
    """
    return _Run(finder, model, effort).run()
