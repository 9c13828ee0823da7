"""Finding a model's modes: from the deconvolver's components, from smaller models, and from random starts."""

from itertools import combinations, permutations

import torch
from torch import Tensor
from torch.nn import functional

from ..band import TYPICAL_INDEX
from ..search import DepthSearch
from ..spectra import Spectra
from .descent import Modes, descend, starts_a_block
from .deviates import uniform
from .likelihood import LANES, Likelihood
from .model import MAX_TERMS, QUModel

_PEAKS = 3  # of a residual, that are tried as a further component
_RIVAL_SHARE = 0.3  # of the highest peak's power, under which a peak of the data is not tried for a lone component
_SPLIT = 0.2  # resolutions to either side, when a component is tried as two
_SCATTER = 0.8  # resolutions, of random starts about a known depth
_NARROW_TURN = 0.15  # a width times lambda0^2 that barely depolarises
_FRINGES = (-3, -2, -1, 1, 2, 3)
_TOLERANCE_CHI2 = 0.1


def thin_snr_sq(search: DepthSearch, spectra: Spectra, data: Tensor) -> Tensor:
    """(pixel, depth), for spectra whose weight holds their whole template. The search's own index is taken out."""
    return search.snr_squared(data, spectra.weight * (-TYPICAL_INDEX * spectra.response.log_freq).exp(), spectra.common)


class ModeFinder:
    """For the spectra of one likelihood. It remembers what it found, since models share their parts."""

    def __init__(self, likelihood: Likelihood, search: DepthSearch, snr_sq: Tensor, known: Tensor, seed: int) -> None:
        """`snr_sq` is `search` of the data, and `known` (pixel, 3) the deconvolver's depths, brightest first or NaN."""
        self.likelihood, self.search, self.seed = likelihood, search, seed
        self._pixel = torch.arange(len(likelihood), device=known.device)
        self._data_snr_sq = snr_sq
        self._modes: dict[QUModel, Modes] = {}
        self._leftovers: dict[QUModel, Tensor] = {}
        depth, power = self._peaks(snr_sq)
        self._bright = torch.where(power > _RIVAL_SHARE * power[:, :1], depth, depth[:, :1])
        self._known = torch.where(known.isnan(), self._bright, known - likelihood.origin[:, None])

    def _residual_snr_sq(self, model: QUModel, point: Tensor) -> Tensor:
        spectra = self.likelihood.spectra
        fitted = self.likelihood.on_channels(model, point[..., None])[..., 0].permute(1, 2, 0)
        return thin_snr_sq(self.search, spectra, spectra.data - fitted)

    def leftover(self, model: QUModel) -> Tensor:
        """(pixel, depth): the S/N^2 of a thin component in what the best mode leaves."""
        if not model.count:
            return self._data_snr_sq
        if model not in self._leftovers:
            self._leftovers[model] = self._residual_snr_sq(model, self.modes(model).best)
        return self._leftovers[model]

    def _peaks(self, snr_sq: Tensor) -> tuple[Tensor, Tensor]:
        """The depths and S/N^2 of the highest, each (pixel, peak)."""
        around = functional.pad(snr_sq, (1, 1))
        power, cell = (snr_sq * ((snr_sq >= around[:, 2:]) & (snr_sq > around[:, :-2]))).topk(_PEAKS)
        return self.search.depths[cell.where(power > 0, cell[:, :1])] - self.likelihood.origin[:, None], power

    def _narrow(self, model: QUModel, depth: Tensor) -> Tensor:
        """Starts (pixel, start, row) that are nearly thin, at these depths (pixel, start, component or 1)."""
        points = depth.new_zeros(*depth.shape[:2], len(model.rows))
        narrow = model.width_coordinate(depth.new_tensor(_NARROW_TURN / self.likelihood.reference))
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
        best, peaks = self.modes(smaller).best, self._peaks(self.leftover(smaller))[0]
        beside = best[:, smaller.rows_of("depth"), None]
        split = self._narrow(model, torch.cat([beside + _SPLIT, beside - _SPLIT], 1))
        points = torch.cat([split, self._at_peaks(model, k, peaks)], 1)
        points[..., model.rows_without(k)] = best[:, None]
        for number, row in enumerate(others):
            points[:, number, row] -= _SPLIT
            points[:, number + len(others), row] += _SPLIT
        return points

    def _scattered(self, model: QUModel, anchors: Tensor, count: int) -> Tensor:
        """(pixel, row, point): about these depths (pixel, 3), most often the first. Widths are even in their log."""
        rows, depths = len(model.rows), model.rows_of("depth")
        place = uniform(self.seed, rows + model.count, anchors.device)[:, :count]
        points = torch.special.ndtri(place[:rows]).repeat(len(anchors), 1, 1)
        widths, narrowest = model.rows_of("sigma", "delta", "screen"), _NARROW_TURN / self.likelihood.reference
        points[:, widths] = model.width_coordinate(narrowest * (model.max_width / narrowest) ** place[widths])
        # A thick component shows as a peak at either face.
        face = (3 * place[rows:]).floor() - 1
        scatter = _SCATTER if model.count > 1 else _SCATTER / 4
        anchor = anchors[:, ((3 * place[rows:]).frac().square() * MAX_TERMS).long()]
        points[:, depths] = anchor + scatter * points[:, depths] + face * model.values(points).delta / 2
        return points

    def _best_of(self, model: QUModel, points: Tensor, count: int) -> Tensor:
        """Starts (pixel, count, row), from points (pixel, row, point)."""
        chi2 = self.likelihood.amplitudes(model, points, self._pixel).best()[1]
        return points.mT.take_along_dim(chi2.topk(count, largest=False).indices[..., None], 1)

    def _descend(self, model: QUModel, starts: list[Tensor]) -> Modes:
        steps = 10 + 4 * len(model.rows)
        return descend(self.likelihood, model, torch.cat(starts, 1), self._pixel, _TOLERANCE_CHI2, steps)

    def _with_others_held(self, model: QUModel, found: Modes, k: int) -> Modes:
        """Adds the modes that come of placing component `k` afresh, on what the others leave of the data."""
        held, others = model.rows_without(k), model.without(k)
        peaks = self._peaks(self._residual_snr_sq(others, found.best[:, held]))[0]
        scattered, at_peaks = self._scattered(model, peaks, 4 * LANES), self._at_peaks(model, k, peaks)
        scattered[:, held], at_peaks[..., held] = found.best[:, held, None], found.best[:, None, held]
        return found.joined(self._descend(model, [self._best_of(model, scattered, 4), at_peaks]))

    def _with_fringes(self, model: QUModel, found: Modes, k: int) -> Modes:
        """Adds the modes in which the faces of component `k` are some whole turns more or less apart at lambda0^2."""
        points, row = found.best[:, None].repeat(1, len(_FRINGES), 1), model.rows.index(("delta", k))
        delta = model.values(points.mT).delta[:, k] + torch.pi / self.likelihood.reference * points.new_tensor(_FRINGES)
        points[..., row] = model.width_coordinate(delta.abs())
        return found.joined(self._descend(model, [points]))

    def modes(self, model: QUModel) -> Modes:
        if model in self._modes:
            return self._modes[model]
        if model.count == 1:
            starts = [self._at_peaks(model, 0, self._bright)]
        else:
            orders = {tuple(model.terms[k].name for k in order): order for order in permutations(range(model.count))}
            ranks = [list(map(order.index, range(model.count))) for order in orders.values()]
            one_of_each = {term.name: k for k, term in enumerate(model.terms)}.values()
            starts = [self._narrow(model, self._known[:, ranks]), *(self._grown(model, k) for k in one_of_each)]
        # Sums and slabs have many modes, and the more the more widths they have.
        thick = [k for name, k in model.rows if name == "delta"]
        rugged, given = model.count - 1 + len(thick), sum(part.shape[1] for part in starts)
        if len(model.rows) > 1:
            count = 2 + 4 * rugged
            points = self._scattered(
                model, self._known if model.count > 1 else self._bright, 2 * LANES * (1 + 3 * rugged)
            )
            starts.insert(0, self._best_of(model, points, count + -(given + count) % starts_a_block(model)))
        found = self._descend(model, starts)
        # A slab may have taken another component for one of its faces, so each of a sum is placed again.
        for k in (*thick, *range(model.count)) if thick and model.count > 1 else thick:
            if model.count > 1:
                found = self._with_others_held(model, found, k)
            if k in thick:
                found = self._with_fringes(model, found, k)
        self._modes[model] = found
        return found
