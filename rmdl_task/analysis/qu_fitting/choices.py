"""The models and priors of a run's QU-fitting, and the terms that users add."""

import math
import pickle
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cloudpickle
import torch
from torch import Tensor

from ...errors import InputError
from ...faraday.band import Band
from ...faraday.sampling.model import RM_TOOLS_MODELS, QUModel
from ...faraday.terms import QU_TERMS
from ...faraday.terms.envelope import EnvelopeTerm
from ...faraday.terms.sky import WIDTHS, Limits
from ...parset.options import Settings

Envelope = Callable[[Tensor, Tensor, Tensor], Tensor]
_NAME_LENGTH = 20  # of a term: it must fit a legend


class UserTerm(EnvelopeTerm):
    replayable = False  # its function may wait for the GPU

    def __init__(self, name: str, function: Envelope, parameters: tuple[str, ...]) -> None:
        self.name, self.function, self.parameters = name, function, parameters

    def envelope(self, sigma: Tensor, delta: Tensor, lambda_sq: Tensor) -> Tensor:
        return self.function(sigma, delta, lambda_sq)

    # Plain pickle cannot send a lambda, or a function from a notebook, to a worker.
    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


@dataclass(frozen=True)
class QUChoices:
    """The models, priors and seed with which a run's spectra are QU-fitted."""

    models: dict[str, QUModel]  # by the names that the user gave. They carry their terms to the workers
    max_width_radm2: float
    seed: int
    frees_index: bool  # whether a tied index is freed where the data ask for that


def choose(settings: Settings, band: Band, phi_max_radm2: float) -> QUChoices:
    """Resolves the settings for one band. Raises `InputError` for a model that is unknown, or is given twice."""
    # The largest scale that the band sees: a slab so deep has its first null in the highest channel.
    max_width = settings.qufit_max_width or float(f"{math.pi / band.lambda_sq_m2.min():.3g}")
    models: dict[str, QUModel] = {}
    limits = Limits(phi_max_radm2 / band.resolution_radm2, math.inf)
    index = "own" if settings.qufit_index == "free" else "tied"
    for name in settings.qufit_models:
        model = replace(QUModel.named(name), limits=limits, index=index, max_width=max_width / band.resolution_radm2)
        if same := [other for other in models if models[other] == model]:
            raise InputError(f"qufit_models has {same[0]} and {name}, which are one model. Leave one out.")
        models[name] = model
    return QUChoices(models, max_width, settings.seed, settings.qufit_index == "auto")


def register(name: str, envelope: Envelope, widths: Sequence[str]) -> None:
    """Checks a user's term, and adds it to `QU_TERMS`. `rmdl_task.register_term` describes the arguments."""
    taken = name in RM_TOOLS_MODELS or (name in QU_TERMS and not isinstance(QU_TERMS[name], UserTerm))
    if taken or not re.fullmatch(rf"[a-z]\w{{0,{_NAME_LENGTH - 1}}}", name, re.ASCII) or name != name.lower():
        raise InputError(
            f"{name!r} cannot name a term: use up to {_NAME_LENGTH} of a-z, 0-9 and _, and no built-in name."
        )
    widths = [widths] if isinstance(widths, str) else widths
    if not widths or set(widths) - set(WIDTHS):
        raise InputError(f"The widths of {name} must be sigma, delta or both, not {widths}.")
    sigma, delta = (torch.tensor([1e-6, 0.1, 1.0, 30.0]) * (width in widths) for width in WIDTHS)
    lambda_sq = torch.tensor([[0.03], [1.0], [5.0]])
    values, rescaled = envelope(sigma, delta, lambda_sq), envelope(4 * sigma, 4 * delta, lambda_sq / 4)
    if not (isinstance(values, Tensor) and values.shape == (3, 4) and bool(values.isfinite().all())):
        raise InputError(f"The envelope of {name} must give a finite torch tensor, to which its arguments broadcast.")
    if (values[:, 0] - 1).abs().max() > 1e-2 or (values - rescaled).abs().max() > 1e-4:
        raise InputError(
            f"The envelope of {name} must tend to 1 for small widths, and depend only on sigma * lambda_sq and "
            "delta * lambda_sq: it is called in the band's own units."
        )
    QU_TERMS[name] = UserTerm(name, envelope, tuple(width for width in WIDTHS if width in widths))
