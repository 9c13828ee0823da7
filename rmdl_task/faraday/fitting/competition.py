"""Which instrument terms a spectrum holds. They compete with each other and with the sky's components.

About the latest fit of the sky, every term and every component is a few linear columns with a Gaussian prior, and a
threshold in chi^2. The search starts with them all, and drops the one whose loss lowers the score most, until none
does. So the order of the terms does not matter, and a component that only stood in for a term gives way to it.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..batched import PerPixel, complex_gram, inner, power, scaled, take, where, without_common
from ..spectra import Spectra
from ..terms import INSTRUMENT_TERMS
from ..terms.artefact import Artefact
from ..terms.instrumental import Clues, InstrumentTerm, Offer
from .scores import shown_excess

# The priors of a component's columns, which are itself times 1, lambda^2 and lambda^4: its amplitude is free, its depth
# may move by a fifth of a resolution and its index by about 2, and its variance may change by its own size.
_FREE_AMPLITUDE, _SLOPE, _BEND_PER_VARIANCE = 10.0, 0.4, 2.0
_ROUNDING = 1e-6  # of float32, as a share of a column's power
_RULED_OUT = 1e9
# At once. Each pixel has dozens of columns, and several trials with a matrix of some kilobytes each.
_CPU_CONTEST_PIXELS, _CPU_CONTEST_VOXELS, _GPU_CONTEST_VOXELS = 2**9, 2**15, 2**19


@dataclass(frozen=True)
class Choice(PerPixel):
    """The instrument terms of each spectrum."""

    plain: Spectra  # the spectra, with no term allowed for
    accepted: Tensor  # (term, pixel), in the order of `INSTRUMENT_TERMS`
    barred: Tensor  # (pixel): whether a term won, but is taken for a source all the same
    delta_chi2_threshold: Tensor  # (pixel): the sum of theirs
    rejected: Tensor  # (channel, pixel)
    scatter: Tensor  # (pixel), as in `Spectra`
    columns: Tensor  # (column, 2, channel, pixel), for the noise with that scatter; 0 where their term is not accepted
    names: tuple[str, ...]  # of each column's term
    sky: Tensor  # (2, channel, pixel): that from which the columns were made

    @classmethod
    def none(cls, plain: Spectra) -> "Choice":
        """That of the first fit, which allows for the band's artefact alone."""
        accepted = plain.noise.new_zeros(len(INSTRUMENT_TERMS), len(plain), dtype=torch.bool)
        columns, zero = plain.artefact_columns, torch.zeros_like(plain.noise)
        accepted[list(INSTRUMENT_TERMS).index(Artefact.name)] = columns is not None
        columns = plain.data[None][:0] if columns is None else columns
        names = (Artefact.name,) * len(columns)
        return cls(
            plain,
            accepted,
            zero.bool(),
            zero,
            plain.weight.isnan(),
            1 + zero,
            columns,
            names,
            torch.zeros_like(plain.data),
        )

    def applied(self, data: Tensor | None = None) -> Spectra:
        """The spectra with these terms integrated out; or other `data` in their place."""
        spectra = self.plain if data is None else replace(self.plain, data=data)
        spectra = spectra.with_scatter(self.scatter).without_channels(self.rejected)
        return spectra.with_columns(self.columns * ~self.rejected) if self.names else spectra

    def moved_from(self, old: "Choice") -> Tensor:
        """(pixel): in sigma, about how far the columns that are made from the sky lie from those of the `old` sky."""
        own = self.columns[[INSTRUMENT_TERMS[name].follows_sky for name in self.names]] if self.names else self.columns
        change = power(self.sky - old.sky * (old.scatter / self.scatter).sqrt()) / power(self.sky).clamp_min(1e-12)
        return (change * power(own).sum(0)).sqrt()

    def fitted(self, sky: Tensor) -> tuple[Tensor, Tensor]:
        """The columns' amplitudes (column, 2, pixel) beside this `sky`; and their sum, whitened as `plain` are."""
        rest = self.applied(self.plain.data - sky)
        amplitude = torch.stack(inner(self.columns, without_common(rest.data, rest.common)), 1)
        amplitude = amplitude / rest.response.variance_along(self.columns * ~self.rejected)[:, None]
        return amplitude, scaled(self.columns, amplitude).sum(0) * self.scatter.sqrt()


@dataclass(frozen=True)
class Rivals(PerPixel):
    """The sky's components, as they enter the competition. Absent ones have a spectrum of 0."""

    parts: Tensor  # (component, 2, channel, pixel), whitened as the clues are
    depth: Tensor  # (component, pixel), as are the rest
    variance: Tensor
    present: Tensor
    delta_chi2_threshold: Tensor

    def columns(self, offset: Tensor) -> list[Tensor]:
        """(3, 2, channel, pixel) for each. `offset` is that of `Response`."""
        bends = _BEND_PER_VARIANCE * self.variance[:, None] * offset.square()
        return [
            torch.stack([_FREE_AMPLITUDE * part, _SLOPE * offset * part, bend * part])
            for part, bend in zip(self.parts, bends, strict=True)
        ]


class _Contest:
    """The entrants are the components and then the offers. Here the pixel axis is first, for `torch.linalg`."""

    def __init__(self, spectra: Spectra, rivals: Rivals, offers: list[Offer]) -> None:
        blocks = [*rivals.columns(spectra.response.offset), *(offer.columns for offer in offers)]
        self.components, device = len(rivals.parts), spectra.data.device
        # With the residual in place of the data, float32 is enough. The sky is then put back in float64.
        products = complex_gram(torch.cat([*blocks, (spectra.data - rivals.parts.sum(0))[None]]))
        products.diagonal(dim1=1, dim2=2)[:, :-1].mul_(1 + _ROUNDING)
        whole = products.new_zeros(products.shape[1])
        whole[: 3 * self.components : 3], whole[-1] = 1 / _FREE_AMPLITUDE, 1
        self._gram, self._projection = products[:, :-1, :-1], (products @ whole)[:, :-1]
        self._total = (products @ whole @ whole).real
        each = torch.eye(len(blocks), dtype=torch.float64, device=device)
        self._member = torch.cat(
            [row[:, None].expand(-1, len(block)) for row, block in zip(each, blocks, strict=True)], 1
        )

        def by_entrant(of_sky: bool, of_offers: list[bool]) -> Tensor:
            return torch.tensor([of_sky] * self.components + of_offers, device=device)

        self.is_sky = by_entrant(True, [False] * len(offers))
        self.optional = by_entrant(False, [not offer.term.is_known for offer in offers])
        self._terms, self._sizes = [offer.term for offer in offers], [len(block) for block in blocks]
        self.possible = torch.stack([*rivals.present, *(offer.possible for offer in offers)], 1)
        thresholds = [*rivals.delta_chi2_threshold, *(offer.delta_chi2_threshold for offer in offers)]
        self.threshold = torch.stack(thresholds, 1).double()
        depth = rivals.depth - spectra.response.instrumental_depth
        self._confusable = torch.stack([offer.term.confusable(depth).T for offer in offers], 1)

        # Where nothing fits, the misfit sets the scale of the thresholds, as in an F test.
        self._excess, everyone = torch.ones_like(self._total), torch.arange(len(spectra), device=device)
        self.least_chi2 = self.chi2(everyone, self.possible)
        redundancy = spectra.response.covariance.redundancy
        dof = (2 * spectra.channels - 4 * rivals.present.sum(0)).clamp_min(1)
        self._excess = shown_excess(self.least_chi2 / redundancy, dof / redundancy)
        self.least_chi2 = self.least_chi2 / self._excess

    def _system(self, pixel: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        """The normal equations of the entrants `active` (trial, entrant), in these `pixel` (trial)."""
        used = active.double() @ self._member
        matrix = self._gram[pixel] * (used[:, None] * used[..., None])
        matrix.diagonal(dim1=1, dim2=2).add_(1)
        return matrix, self._projection[pixel] * used

    def _left(self, pixel: Tensor, projection: Tensor, amplitude: Tensor) -> Tensor:
        return (self._total[pixel] - (projection.conj() * amplitude).sum(1).real) / self._excess[pixel]

    def chi2(self, pixel: Tensor, active: Tensor) -> Tensor:
        """(trial): the least chi^2 plus Gaussian priors."""
        matrix, projection = self._system(pixel, active)
        return self._left(pixel, projection, torch.linalg.solve_ex(matrix, projection).result)

    def signal_power(self, pixel: Tensor, active: Tensor) -> Tensor:
        """(trial, entrant): the S/N^2 of each as fitted, were its columns orthogonal."""
        amplitude = torch.linalg.solve_ex(*self._system(pixel, active)).result
        return (amplitude.abs().square() * self._gram.diagonal(dim1=1, dim2=2).real[pixel]) @ self._member.T

    def _score(self, pixel: Tensor, active: Tensor) -> Tensor:
        matrix, projection = self._system(pixel, active)
        inverse = torch.linalg.inv_ex(matrix).inverse
        amplitude = (inverse * projection[:, None]).sum(2)
        variance = inverse.diagonal(dim1=1, dim2=2).real * self._excess[pixel, None]
        chi2 = self._left(pixel, projection, amplitude)
        own = (values.split(self._sizes, 1)[self.components :] for values in (amplitude, variance))
        priors = sum(term.prior_chi2(*columns) for term, *columns in zip(self._terms, *own, strict=True))
        sky, terms = active[:, None, : self.components], active[:, self.components :, None]
        clashes = (self._confusable[pixel] & sky & terms).sum((1, 2))
        return chi2 + priors + (self.threshold[pixel] * active).sum(1) + _RULED_OUT * clashes

    def _without_each(self, active: Tensor, droppable: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row of `active` with each of its droppable entrants dropped: the rows, those entrants, the new sets."""
        row, entrant = (active & droppable).nonzero().T
        return row, entrant, active[row].scatter_(1, entrant[:, None], False)

    def open_pixels(self) -> Tensor:
        """Those in which an optional term could win: by what all gain together, or by taking a component's place."""
        everyone = torch.arange(len(self.possible), device=self.possible.device)
        cheapest = self.threshold.where(self.possible & self.optional, torch.inf).amin(1)
        gain = self.chi2(everyone, self.possible & ~self.optional) - self.least_chi2
        row, entrant, fewer = self._without_each(self.possible, self.is_sky & cheapest.isfinite()[:, None])
        saving = self.threshold[row, entrant] - (self.chi2(row, fewer) - self.least_chi2[row])
        return where(gain + torch.zeros_like(gain).index_add_(0, row, saving.clamp_min(0)) > cheapest)

    def survivors(self, pixel: Tensor, droppable: Tensor) -> tuple[Tensor, Tensor]:
        """The entrants (pixel, entrant) that are left by backward elimination, and their score."""
        active, going = self.possible[pixel], torch.ones_like(pixel, dtype=torch.bool)
        if not len(pixel):
            return active, self._total[pixel]
        score = self._score(pixel, active)
        while len((trials := self._without_each(active, droppable & going[:, None]))[0]):
            row, entrant, fewer = trials
            scores = torch.full_like(self.threshold[pixel], torch.inf)
            scores[row, entrant] = self._score(pixel[row], fewer)
            best, dropped = scores.min(1)
            going, score = best < score, torch.minimum(best, score)
            active &= ~torch.zeros_like(active).scatter_(1, dropped[:, None], going[:, None])
        return active, score


def _winning_offers(spectra: Spectra, rivals: Rivals, offers: list[Offer]) -> tuple[Tensor, Tensor]:
    """Whether each wins, (offer, pixel); and `Choice.barred`."""
    contest = _Contest(spectra, rivals, offers)
    winners, pixel = contest.possible & ~contest.optional, contest.open_pixels()
    active, score = contest.survivors(pixel, contest.optional | contest.is_sky)
    # On few channels a real component may go first, while the terms still stand in for it.
    rows = where((active != contest.possible[pixel])[:, : contest.components].any(1))
    whole_sky, its_score = contest.survivors(pixel[rows], contest.optional)
    active[rows] = torch.where((its_score < score[rows])[:, None], whole_sky, active[rows])
    # A term that a source can imitate may outshine the sky only beside one single component.
    alive, brightest = active[:, : contest.components], power(rivals.parts).T[pixel]
    outshines = contest.signal_power(pixel, active) > (brightest * alive).amax(1, keepdim=True)
    like_sky = active.new_tensor([False] * contest.components + [offer.term.imitated_by_sky for offer in offers])
    barred = active & like_sky & outshines & (alive.sum(1, keepdim=True) != 1)
    winners.index_copy_(0, pixel, active & ~barred)
    return winners[:, contest.components :].T, torch.zeros_like(winners[:, 0]).index_copy_(0, pixel, barred.any(1))


def _alike(pixels: Tensor, columns_each: Tensor, channels: int) -> tuple[Tensor, ...]:
    """These pixels in groups, by their number of columns, so that few pay for the many of a blend or of ripple."""
    size = (
        _GPU_CONTEST_VOXELS // channels if pixels.is_cuda else min(_CPU_CONTEST_PIXELS, _CPU_CONTEST_VOXELS // channels)
    )
    return pixels[columns_each[pixels].argsort(stable=True)].split(size) if len(pixels) else ()


def choose_terms(terms: list[InstrumentTerm], plain: Spectra, clues: Clues, rivals: Rivals) -> Choice:
    """Those of the `terms` that explain each spectrum best, together with some or all of the sky's components."""
    spectra = clues.spectra
    offers = [offer for term in terms for offer in term.offers(clues)]
    possible = torch.stack([offer.possible for offer in offers])
    optional = possible[[not offer.term.is_known for offer in offers]].any(0)
    won, barred = possible.clone(), torch.zeros_like(optional)
    columns_each = sum(offer.possible * len(offer.columns) for offer in offers) + 3 * rivals.present.sum(0)
    for rows in _alike(where(optional), columns_each, len(spectra.weight)):
        some = rivals.take(rows)
        count, *offered = torch.cat([some.present.sum(0).amax(0, keepdim=True), take(possible, rows).any(1)]).tolist()
        entered = [k for k, is_offered in enumerate(offered) if is_offered]
        some = Rivals(*(part[:count] for part in vars(some).values()))
        won[rows.new_tensor(entered)[:, None], rows], barred[rows] = _winning_offers(
            spectra.take(rows), some, [offers[k].take(rows) for k in entered]
        )

    names, rejected = list(INSTRUMENT_TERMS), torch.zeros_like(clues.rejected)
    accepted, threshold = won.new_zeros(len(names), len(spectra)), torch.zeros_like(spectra.noise)
    columns, owners = [clues.sky[None][:0]], []
    for offer, wins, wins_anywhere in zip(offers, won, won.any(1).tolist(), strict=True):
        accepted[names.index(offer.term.name)] |= wins
        threshold += offer.delta_chi2_threshold * wins
        if offer.term.rejects_channels:
            rejected |= offer.columns.flatten(0, 1).any(0) & wins
        elif wins_anywhere:
            columns.append(offer.columns * wins)
            owners += [offer.term.name] * len(offer.columns)
    scatter = torch.ones_like(threshold) if spectra.scatter is None else spectra.scatter
    return Choice(plain, accepted, barred, threshold, rejected, scatter, torch.cat(columns), tuple(owners), clues.sky)
