"""Finding a model's modes: from the deconvolver's components, from smaller models, and from random starts."""

from copy import copy
from dataclasses import dataclass
from itertools import combinations, permutations

import torch
from torch import Tensor
from torch.nn import functional

from ..batched import PerPixel, where
from ..fitting.instrument import Instrument
from ..fitting.selection import could_hide_component
from ..search import Peak
from .deviates import uniform
from .likelihood import Likelihood, Modes
from .model import QUModel

_PEAKS = 3  # so many peaks of a residual are tried as a further component
_OTHER_PEAK_SHARE = 0.3  # of the highest peak's power, under which a peak of the data is not tried for a lone component
_SPLIT = 0.2  # resolutions to either side, when a component is tried as two
_SCATTER = 0.8  # resolutions, of random starts about a known depth
_NARROW_TURN = 0.15  # a width times lambda0^2 that barely depolarises
_FRINGES = (-3, -2, -1, 1, 2, 3)  # whole turns by which the phase between a slab's faces is changed
_RANDOM_STARTS = 64  # among which the best few are chosen, for a model with one mode
_MOST_ORDERS = 12  # the most ways in which the known depths are assigned to the terms of a sum


@dataclass(frozen=True)
class Leftover(PerPixel):
    """What a model's best mode leaves on all channels. The depth axis comes first, as the pixel axis is last."""

    snr_sq: Tensor  # (depth, pixel): of a thin component in the residual
    chi2: Tensor  # (pixel)
    beyond_bins_chi2: Tensor  # (pixel): the part of that which the bins do not hold
    may_hide_component: Tensor  # (pixel): whether it could hold a further component


class ModeFinder:
    """Finds the modes of models for the spectra of one likelihood. It caches them, since models share their parts."""

    def __init__(self, instrument: Instrument, likelihood: Likelihood, known: Tensor, seed: int) -> None:
        """`known` (pixel, component) are the depths of the deconvolver's components, brightest first or NaN."""
        self.instrument, self.likelihood, self.seed = instrument, likelihood, seed
        self._pixel = torch.arange(len(likelihood), device=known.device)
        self.data_snr_sq = instrument.snr_squared(likelihood.spectra, likelihood.spectra.data)
        self._modes: dict[QUModel, Modes] = {}
        self._leftovers: dict[QUModel, Leftover] = {}
        self._narrowed: dict[QUModel, tuple[Tensor, ModeFinder]] = {}
        depth, power = self._peaks(self.data_snr_sq, known.shape[1])
        bright = torch.where(power > _OTHER_PEAK_SHARE * power[:, :1], depth, depth[:, :1])
        self._bright, self._known = bright[:, :_PEAKS], torch.where(known.isnan(), bright, known)

    def take(self, pixels: Tensor) -> "ModeFinder":
        """A finder for these pixels (indices) alone, which keeps the modes that are known for them."""
        if len(pixels) == len(self._pixel):
            return self
        subset = copy(self)
        subset.likelihood = self.likelihood.take(pixels)
        subset._pixel = self._pixel[: len(pixels)]
        subset._narrowed = {}
        subset.data_snr_sq = self.data_snr_sq[pixels]
        subset._bright = self._bright[pixels]
        subset._known = self._known[pixels]
        subset._modes = {model: cached.take(pixels) for model, cached in self._modes.items()}
        subset._leftovers = {model: cached.take(pixels) for model, cached in self._leftovers.items()}
        return subset

    def plausible_for(self, model: QUModel) -> tuple[Tensor, "ModeFinder"]:
        """The pixels in which every part of this sum may hide a further component, and a finder for those.

        Elsewhere the sum has a component that is not seen, or two that do no more than one.
        """
        rows, finder = self._pixel, self
        for smaller in sorted(model.smaller(model.count - 1), key=lambda part: part.count):
            if smaller not in finder._narrowed and len(rows):
                kept = where(finder.leftover(smaller).may_hide_component)
                finder._narrowed[smaller] = kept, finder.take(kept)
            if len(rows):
                kept, finder = finder._narrowed[smaller]
                rows = rows[kept]
        return rows, finder

    def _leftover(self, model: QUModel, point: Tensor) -> Leftover:
        (fit, beyond_bins), spectra = self.likelihood.on_channels(model, point), self.likelihood.spectra
        snr_sq = self.instrument.snr_squared(spectra, fit.residual)
        highest, cell = snr_sq.max(1)
        peak = Peak(self.instrument.search.depths[cell], highest.sqrt())
        return Leftover(snr_sq.T, fit.chi2, beyond_bins, could_hide_component(self.instrument, spectra, fit, peak))

    def leftover(self, model: QUModel) -> Leftover:
        """The residual of the model's best mode in each spectrum, on all channels."""
        if model not in self._leftovers:
            self._leftovers[model] = self._leftover(model, self.modes(model).best)
        return self._leftovers[model]

    def _peaks(self, snr_sq: Tensor, count: int = _PEAKS) -> tuple[Tensor, Tensor]:
        """The depths and S/N^2 of the highest, each (pixel, peak)."""
        around = functional.pad(snr_sq, (1, 1))
        power, cell = (snr_sq * ((snr_sq >= around[:, 2:]) & (snr_sq > around[:, :-2]))).topk(count)
        return self.instrument.search.depths[cell.where(power > 0, cell[:, :1])].double(), power

    def _narrow(self, model: QUModel, depth: Tensor) -> Tensor:
        """Starts (pixel, start, row) that are nearly thin, at these depths (pixel, start, component or 1)."""
        points = depth.new_zeros(*depth.shape[:2], len(model.rows))
        narrow = model.width_coordinate(depth.new_tensor(_NARROW_TURN / self.instrument.response.reference))
        points[..., model.rows_of("sigma", "delta", "screen")] = narrow.clamp_max(0)
        points[..., model.rows_of("depth")] = depth
        return points

    def _at_peaks(self, model: QUModel, k: int, peaks: Tensor) -> Tensor:
        """Starts with component `k` at each of these depths (pixel, peak); and between each two, if it has faces."""
        points = self._narrow(model, peaks[..., None])
        if ("delta", k) not in model.rows:
            return points
        faces, row = peaks[:, list(combinations(range(_PEAKS), 2))], model.rows.index(("delta", k))
        between = self._narrow(model, faces.mean(2, keepdim=True))
        between[..., row] = torch.maximum(between[..., row], model.width_coordinate(faces.diff().abs()[..., 0]))
        return torch.cat([points, between], 1)

    def _grown(self, model: QUModel, k: int) -> Tensor:
        """Starts from the best fit without component `k`, which is put beside another or at a peak of the residual."""
        smaller, others = model.without(k), [row for row in model.rows_of("depth") if model.rows[row][1] != k]
        best, peaks = self.modes(smaller).best, self._peaks(self.leftover(smaller).snr_sq.T)[0]
        beside = best[:, smaller.rows_of("depth"), None]
        split = self._narrow(model, torch.cat([beside + _SPLIT, beside - _SPLIT], 1))
        points = torch.cat([split, self._at_peaks(model, k, peaks)], 1)
        points[..., model.rows_without(k)] = best[:, None]
        for number, row in enumerate(others):
            points[:, number, row] -= _SPLIT
            points[:, number + len(others), row] += _SPLIT
        return points

    def _scattered(self, model: QUModel, centres: Tensor, count: int) -> Tensor:
        """(pixel, row, point): about `centres` (pixel, depth), most often the first. Widths are even in log."""
        rows, depths = len(model.rows), model.rows_of("depth")
        place = uniform(self.seed, rows + model.count, centres.device)[:, :count]
        points = torch.special.ndtri(place[:rows]).repeat(len(centres), 1, 1)
        widths, narrowest = model.rows_of("sigma", "delta", "screen"), _NARROW_TURN / self.instrument.response.reference
        points[:, widths] = model.width_coordinate(narrowest * (model.max_width / narrowest) ** place[widths])
        # A thick component shows as a peak at either face.
        face = (3 * place[rows:]).floor() - 1
        scatter = _SCATTER if model.count > 1 else _SCATTER / 4
        centre = centres[:, ((3 * place[rows:]).frac().square() * max(_PEAKS, model.count)).long()]
        points[:, depths] = centre + scatter * points[:, depths] + face * model.values(points).delta / 2
        return points

    def _best_of(self, model: QUModel, points: Tensor, count: int) -> Tensor:
        """Starts (pixel, count, row), from points (pixel, row, point)."""
        chi2 = self.likelihood.amplitudes(model, points, self._pixel).least_chi2()
        return points.mT.take_along_dim(chi2.topk(count, largest=False).indices[..., None], 1)

    def _descend(self, model: QUModel, starts: list[Tensor]) -> Modes:
        return self.likelihood.descend(model, torch.cat(starts, 1), self._pixel, 10 + 4 * len(model.rows))

    def _with_others_held(self, model: QUModel, modes: Modes, k: int) -> Modes:
        """Adds the modes that come of placing component `k` afresh, on what the others leave of the data."""
        held, others = model.rows_without(k), model.without(k)
        peaks = self._peaks(self._leftover(others, modes.best[:, held]).snr_sq.T, max(_PEAKS, model.count))[0]
        scattered = self._scattered(model, peaks, 2 * _RANDOM_STARTS)
        at_peaks = self._at_peaks(model, k, peaks[:, :_PEAKS])
        scattered[:, held], at_peaks[..., held] = modes.best[:, held, None], modes.best[:, None, held]
        return modes.joined(self._descend(model, [self._best_of(model, scattered, 4), at_peaks]))

    def _with_fringes(self, model: QUModel, modes: Modes, k: int) -> Modes:
        """Adds the modes in which the faces of component `k` are some whole turns more or less apart at lambda0^2."""
        points, row = modes.best[:, None].repeat(1, len(_FRINGES), 1), model.rows.index(("delta", k))
        steps = torch.pi / self.instrument.response.reference * points.new_tensor(_FRINGES)
        delta = model.values(points.mT).delta[:, k] + steps
        points[..., row] = model.width_coordinate(delta.abs())
        return modes.joined(self._descend(model, [points]))

    def modes(self, model: QUModel) -> Modes:
        """Finds the model's modes in each spectrum, by descents from many starts."""
        if model in self._modes:
            return self._modes[model]
        if model.count == 1:
            starts = [self._at_peaks(model, 0, self._bright)]
        else:
            orders = {tuple(model.terms[k].name for k in order): order for order in permutations(range(model.count))}
            ranks = [list(map(order.index, range(model.count))) for order in orders.values()][:_MOST_ORDERS]
            one_of_each = {term.name: k for k, term in enumerate(model.terms)}.values()
            starts = [self._narrow(model, self._known[:, ranks]), *(self._grown(model, k) for k in one_of_each)]
        # Sums and slabs have many modes, and the more the more widths they have.
        thick = [k for name, k in model.rows if name == "delta"]
        complexity = model.count - 1 + len(thick)
        if len(model.rows) > 1:
            centres = self._known if model.count > 1 else self._bright
            points = self._scattered(model, centres, _RANDOM_STARTS * (1 + 3 * complexity))
            starts.insert(0, self._best_of(model, points, 2 + 4 * complexity))
        modes = self._descend(model, starts)
        # A slab may have taken another component for one of its faces, so each of a sum is placed again.
        for k in (*thick, *range(model.count)) if thick and model.count > 1 else thick:
            if model.count > 1:
                modes = self._with_others_held(model, modes, k)
            if k in thick:
                modes = self._with_fringes(model, modes, k)
        self._modes[model] = modes
        return modes
