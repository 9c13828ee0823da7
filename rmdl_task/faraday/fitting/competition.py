"""Which instrument terms a spectrum holds, decided by model selection together with the sky's components.

The model is linearised about the latest fit of the sky. Every candidate term and every sky component is then a few
linear columns with a Gaussian prior, and has a threshold in chi^2. The score of a model is its chi^2 plus its priors
and thresholds. Backward elimination starts with everything, and drops whatever lowers the score most, until nothing
does. So the order of the terms does not matter, and a component that only imitated a term is replaced by it.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..batched import PerPixel, complex_gram, inner, power, scaled, take, where, without_common
from ..spectra import Spectra
from ..terms import INSTRUMENT_TERMS
from ..terms.artefact import Artefact
from ..terms.instrumental import CandidateTerm, CurrentFit, InstrumentTerm
from .scores import shown_excess

# Chosen priors for the three columns of a sky component, which are its spectrum times 1, lambda^2 and lambda^4. Its
# amplitude is free, its depth may move by a fifth of a resolution and its index by about 2, and its variance in depth
# may change by its own size.
_FREE_AMPLITUDE, _SLOPE, _BEND_PER_VARIANCE = 10.0, 0.4, 2.0
_ROUNDING = 1e-6  # of float32, as a share of a column's power
_RULED_OUT_CHI2 = 1e9  # added to the score of a model that is not allowed
# How much is worked on at once, chosen for speed. Each pixel has dozens of columns, and several trial models with a
# matrix of some kilobytes each.
_CPU_GROUP_PIXELS, _CPU_GROUP_VOXELS, _GPU_GROUP_VOXELS = 2**9, 2**15, 2**19


@dataclass(frozen=True)
class TermChoice(PerPixel):
    """The instrument terms that are accepted for each spectrum, with the columns by which they are allowed for."""

    plain: Spectra  # the spectra, with no term allowed for
    accepted: Tensor  # (term, pixel), in the order of `INSTRUMENT_TERMS`
    taken_for_source: Tensor  # (pixel): whether a term fitted best, but was refused as more likely a real source
    delta_chi2_threshold: Tensor  # (pixel): the sum of the accepted terms' thresholds
    rejected: Tensor  # (channel, pixel): the channels that are flagged as spikes
    scatter: Tensor  # (pixel), as in `Spectra`
    columns: Tensor  # (column, 2, channel, pixel), for the noise with that scatter; 0 where their term is not accepted
    names: tuple[str, ...]  # of each column's term
    sky: Tensor  # (2, channel, pixel): the sky model from which the columns were made

    @classmethod
    def none(cls, plain: Spectra) -> "TermChoice":
        """The choice with which the first fit is made: no term but the band's artefact."""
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

    def moved_from(self, old: "TermChoice") -> Tensor:
        """(pixel): about how many sigma the columns that follow the sky have moved since the `old` choice."""
        sky_columns = (
            self.columns[[INSTRUMENT_TERMS[name].follows_sky for name in self.names]] if self.names else self.columns
        )
        change = power(self.sky - old.sky * (old.scatter / self.scatter).sqrt()) / power(self.sky).clamp_min(1e-12)
        return (change * power(sky_columns).sum(0)).sqrt()

    def fitted(self, sky: Tensor) -> tuple[Tensor, Tensor]:
        """The columns' amplitudes (column, 2, pixel) beside this `sky`; and their sum, whitened as `plain` are."""
        without_sky = self.applied(self.plain.data - sky)
        amplitude = torch.stack(inner(self.columns, without_common(without_sky.data, without_sky.common)), 1)
        amplitude = amplitude / without_sky.response.variance_along(self.columns * ~self.rejected)[:, None]
        return amplitude, scaled(self.columns, amplitude).sum(0) * self.scatter.sqrt()


@dataclass(frozen=True)
class LinearisedSky(PerPixel):
    """The sky's components as fitted, to be given linear columns. Absent ones have a spectrum of 0."""

    parts: Tensor  # (component, 2, channel, pixel), whitened as `CurrentFit.spectra` are
    depth: Tensor  # (component, pixel), as are the rest
    variance: Tensor
    present: Tensor
    delta_chi2_threshold: Tensor

    def columns(self, offset: Tensor) -> list[Tensor]:
        """The columns (3, 2, channel, pixel) of each component, for the channels' `Response.offset`."""
        bends = _BEND_PER_VARIANCE * self.variance[:, None] * offset.square()
        return [
            torch.stack([_FREE_AMPLITUDE * part, _SLOPE * offset * part, bend * part])
            for part, bend in zip(self.parts, bends, strict=True)
        ]


class _JointModel:
    """The linear model whose members are the sky's components and then the candidate terms.

    Here the pixel axis is first, for `torch.linalg`. A trial is one subset of the members in one pixel.
    """

    def __init__(self, spectra: Spectra, linearised: LinearisedSky, candidates: list[CandidateTerm]) -> None:
        blocks = [*linearised.columns(spectra.response.offset), *(candidate.columns for candidate in candidates)]
        self.components, device = len(linearised.parts), spectra.data.device
        # With the residual in place of the data, float32 is enough. The sky is then put back in float64.
        products = complex_gram(torch.cat([*blocks, (spectra.data - linearised.parts.sum(0))[None]]))
        products.diagonal(dim1=1, dim2=2)[:, :-1].mul_(1 + _ROUNDING)
        data_weights = products.new_zeros(products.shape[1])
        data_weights[: 3 * self.components : 3], data_weights[-1] = 1 / _FREE_AMPLITUDE, 1
        self._gram, self._projection = products[:, :-1, :-1], (products @ data_weights)[:, :-1]
        self._total = (products @ data_weights @ data_weights).real
        identity = torch.eye(len(blocks), dtype=torch.float64, device=device)
        self._member_columns = torch.cat(
            [row[:, None].expand(-1, len(block)) for row, block in zip(identity, blocks, strict=True)], 1
        )

        def by_member(of_sky: bool, of_candidates: list[bool]) -> Tensor:
            return torch.tensor([of_sky] * self.components + of_candidates, device=device)

        self.is_sky = by_member(True, [False] * len(candidates))
        self.optional = by_member(False, [not candidate.term.is_known for candidate in candidates])
        self._terms, self._sizes = [candidate.term for candidate in candidates], [len(block) for block in blocks]
        self.possible = torch.stack([*linearised.present, *(candidate.possible for candidate in candidates)], 1)
        thresholds = [*linearised.delta_chi2_threshold, *(candidate.delta_chi2_threshold for candidate in candidates)]
        self.threshold = torch.stack(thresholds, 1).double()
        depth = linearised.depth - spectra.response.instrumental_depth
        self._confusable = torch.stack([candidate.term.confusable(depth).T for candidate in candidates], 1)

        # Where nothing fits, the misfit sets the scale of the thresholds, as in an F test.
        self._excess, all_pixels = torch.ones_like(self._total), torch.arange(len(spectra), device=device)
        self.least_chi2 = self.chi2(all_pixels, self.possible)
        redundancy = spectra.response.covariance.redundancy
        dof = (2 * spectra.channels - 4 * linearised.present.sum(0)).clamp_min(1)
        self._excess = shown_excess(self.least_chi2 / redundancy, dof / redundancy)
        self.least_chi2 = self.least_chi2 / self._excess

    def _system(self, pixel: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        """The normal equations of the members `active` (trial, member), each trial in its `pixel` (trial)."""
        used = active.double() @ self._member_columns
        matrix = self._gram[pixel] * (used[:, None] * used[..., None])
        matrix.diagonal(dim1=1, dim2=2).add_(1)
        return matrix, self._projection[pixel] * used

    def _remaining_chi2(self, pixel: Tensor, projection: Tensor, amplitude: Tensor) -> Tensor:
        return (self._total[pixel] - (projection.conj() * amplitude).sum(1).real) / self._excess[pixel]

    def chi2(self, pixel: Tensor, active: Tensor) -> Tensor:
        """(trial): the least chi^2 plus Gaussian priors."""
        matrix, projection = self._system(pixel, active)
        return self._remaining_chi2(pixel, projection, torch.linalg.solve_ex(matrix, projection).result)

    def signal_power(self, pixel: Tensor, active: Tensor) -> Tensor:
        """(trial, member): the S/N^2 of each as fitted, treating its columns as orthogonal."""
        amplitude = torch.linalg.solve_ex(*self._system(pixel, active)).result
        return (amplitude.abs().square() * self._gram.diagonal(dim1=1, dim2=2).real[pixel]) @ self._member_columns.T

    def _score(self, pixel: Tensor, active: Tensor) -> Tensor:
        """(trial): chi^2 plus the priors and the thresholds of the active members. Lower is better."""
        matrix, projection = self._system(pixel, active)
        inverse = torch.linalg.inv_ex(matrix).inverse
        amplitude = (inverse * projection[:, None]).sum(2)
        variance = inverse.diagonal(dim1=1, dim2=2).real * self._excess[pixel, None]
        chi2 = self._remaining_chi2(pixel, projection, amplitude)
        by_term = (values.split(self._sizes, 1)[self.components :] for values in (amplitude, variance))
        priors = sum(term.prior_chi2(*columns) for term, *columns in zip(self._terms, *by_term, strict=True))
        sky, terms = active[:, None, : self.components], active[:, self.components :, None]
        clashes = (self._confusable[pixel] & sky & terms).sum((1, 2))
        return chi2 + priors + (self.threshold[pixel] * active).sum(1) + _RULED_OUT_CHI2 * clashes

    def _without_each(self, active: Tensor, droppable: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The trials that each drop one member from a row of `active`: the rows, those members, the new subsets."""
        row, member = (active & droppable).nonzero().T
        return row, member, active[row].scatter_(1, member[:, None], False)

    def undecided_pixels(self) -> Tensor:
        """The pixels in which an optional term could pass its threshold, if need be by replacing a component."""
        all_pixels = torch.arange(len(self.possible), device=self.possible.device)
        lowest_threshold = self.threshold.where(self.possible & self.optional, torch.inf).amin(1)
        gain = self.chi2(all_pixels, self.possible & ~self.optional) - self.least_chi2
        row, member, fewer = self._without_each(self.possible, self.is_sky & lowest_threshold.isfinite()[:, None])
        saving = self.threshold[row, member] - (self.chi2(row, fewer) - self.least_chi2[row])
        return where(gain + torch.zeros_like(gain).index_add_(0, row, saving.clamp_min(0)) > lowest_threshold)

    def eliminate_backwards(self, pixel: Tensor, droppable: Tensor) -> tuple[Tensor, Tensor]:
        """Drops members while that lowers the score. Returns those left, (pixel, member), and their score."""
        active, going = self.possible[pixel], torch.ones_like(pixel, dtype=torch.bool)
        if not len(pixel):
            return active, self._total[pixel]
        score = self._score(pixel, active)
        while len((trials := self._without_each(active, droppable & going[:, None]))[0]):
            row, member, fewer = trials
            scores = torch.full_like(self.threshold[pixel], torch.inf)
            scores[row, member] = self._score(pixel[row], fewer)
            best, dropped = scores.min(1)
            going, score = best < score, torch.minimum(best, score)
            active &= ~torch.zeros_like(active).scatter_(1, dropped[:, None], going[:, None])
        return active, score


def _accepted_candidates(
    spectra: Spectra, linearised: LinearisedSky, candidates: list[CandidateTerm]
) -> tuple[Tensor, Tensor]:
    """Whether each candidate is accepted, (candidate, pixel); and `TermChoice.taken_for_source`."""
    joint = _JointModel(spectra, linearised, candidates)
    accepted, pixel = joint.possible & ~joint.optional, joint.undecided_pixels()
    active, score = joint.eliminate_backwards(pixel, joint.optional | joint.is_sky)
    # On few channels the terms can imitate a real component, which is then dropped first. So also try keeping all.
    rows = where((active != joint.possible[pixel])[:, : joint.components].any(1))
    whole_sky, whole_sky_score = joint.eliminate_backwards(pixel[rows], joint.optional)
    active[rows] = torch.where((whole_sky_score < score[rows])[:, None], whole_sky, active[rows])
    # A term that a source can imitate may be brighter than the sky only if the sky is one single component.
    kept_components, component_power = active[:, : joint.components], power(linearised.parts).T[pixel]
    brighter_than_sky = joint.signal_power(pixel, active) > (component_power * kept_components).amax(1, keepdim=True)
    imitated = [candidate.term.imitated_by_sky for candidate in candidates]
    like_sky = active.new_tensor([False] * joint.components + imitated)
    taken_for_source = active & like_sky & brighter_than_sky & (kept_components.sum(1, keepdim=True) != 1)
    accepted.index_copy_(0, pixel, active & ~taken_for_source)
    any_taken = torch.zeros_like(accepted[:, 0]).index_copy_(0, pixel, taken_for_source.any(1))
    return accepted[:, joint.components :].T, any_taken


def _groups_by_size(pixels: Tensor, columns_each: Tensor, channels: int) -> tuple[Tensor, ...]:
    """These pixels in groups with similar numbers of columns, so that small models are not padded to large ones."""
    size = _GPU_GROUP_VOXELS // channels if pixels.is_cuda else min(_CPU_GROUP_PIXELS, _CPU_GROUP_VOXELS // channels)
    return pixels[columns_each[pixels].argsort(stable=True)].split(size) if len(pixels) else ()


def choose_terms(
    terms: list[InstrumentTerm], plain: Spectra, current: CurrentFit, linearised: LinearisedSky
) -> TermChoice:
    """Chooses the instrument terms that explain each spectrum best, together with the sky's components.

    Args:
        terms: The terms to consider.
        plain: The whitened spectra, with no term allowed for.
        current: The latest fit, from which the terms make their columns.
        linearised: The components of that fit's sky. Any of them may be replaced by a term.
    """
    spectra = current.spectra
    candidates = [candidate for term in terms for candidate in term.candidates(current)]
    possible = torch.stack([candidate.possible for candidate in candidates])
    optional = possible[[not candidate.term.is_known for candidate in candidates]].any(0)
    passes, taken_for_source = possible.clone(), torch.zeros_like(optional)
    term_columns = sum(candidate.possible * len(candidate.columns) for candidate in candidates)
    columns_each = term_columns + 3 * linearised.present.sum(0)
    for rows in _groups_by_size(where(optional), columns_each, len(spectra.weight)):
        group_sky = linearised.take(rows)
        most_components = group_sky.present.sum(0).amax(0, keepdim=True)
        count, *possible_here = torch.cat([most_components, take(possible, rows).any(1)]).tolist()  # one wait for a GPU
        tried = [k for k, is_possible in enumerate(possible_here) if is_possible]
        group_sky = LinearisedSky(*(part[:count] for part in vars(group_sky).values()))
        passes[rows.new_tensor(tried)[:, None], rows], taken_for_source[rows] = _accepted_candidates(
            spectra.take(rows), group_sky, [candidates[k].take(rows) for k in tried]
        )

    names, rejected = list(INSTRUMENT_TERMS), torch.zeros_like(current.rejected)
    accepted, threshold = passes.new_zeros(len(names), len(spectra)), torch.zeros_like(spectra.noise)
    columns, column_names = [current.sky[None][:0]], []
    for candidate, passed, passed_anywhere in zip(candidates, passes, passes.any(1).tolist(), strict=True):
        accepted[names.index(candidate.term.name)] |= passed
        threshold += candidate.delta_chi2_threshold * passed
        if candidate.term.rejects_channels:
            rejected |= candidate.columns.flatten(0, 1).any(0) & passed
        elif passed_anywhere:
            columns.append(candidate.columns * passed)
            column_names += [candidate.term.name] * len(candidate.columns)
    scatter = torch.ones_like(threshold) if spectra.scatter is None else spectra.scatter
    return TermChoice(
        plain,
        accepted,
        taken_for_source,
        threshold,
        rejected,
        scatter,
        torch.cat(columns),
        tuple(column_names),
        current.sky,
    )
