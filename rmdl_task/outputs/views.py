"""One spectrum analysed again for a figure, now with its Faraday spectra, which runs do not keep."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ..analysis.batch import Batch
from ..analysis.detection import Detector
from ..analysis.recipe import Recipe
from ..analysis.setup import Setup
from ..faraday.band import Band
from ..inputs.cubes.field import Field
from ..inputs.tables import TableSource
from ..parset.values import CUBES


@dataclass(frozen=True, eq=False)
class Chosen:
    """One spectrum of a run, read again."""

    setup: Setup
    batch: Batch
    title: str
    unit: str


@dataclass(frozen=True, eq=False)
class SpectrumView:
    title: str
    unit: str
    band: Band
    lambda0_sq_m2: float  # that of its products
    polarisation: np.ndarray  # Q + iU in each channel
    sigma: np.ndarray
    depths_radm2: np.ndarray
    found: dict[str, np.ndarray]  # the products of this one spectrum, cubes included
    components: np.ndarray
    total: np.ndarray | None  # Stokes I in each channel
    rejected: np.ndarray  # the channels that were taken for spikes
    template: np.ndarray  # the factor in each channel by which the components follow a burst; else 1
    instrumental: np.ndarray  # Q + iU of the instrument terms, as fitted


@torch.inference_mode()
def _as_fitted(setup: Setup, one: Batch) -> tuple[np.ndarray | None, np.ndarray, np.ndarray, np.ndarray]:
    """The last four fields of a view."""
    detector = Detector(replace(setup, device="cpu"))
    (found,), plain = detector.explained(one), one.whitened(detector.instrument.response)
    weight, instrumental = found.thin.spectra.weight, np.zeros(len(one.q), complex)
    rejected = ((weight == 0) & (plain.weight > 0))[:, 0].numpy()
    if found.choice is not None:
        weight, signal = found.choice.plain.weight, found.instrument_signal(detector.instrument)[1]
        noise = one.sigma[:, 0] * float(found.choice.plain.noise / plain.noise)
        instrumental = torch.complex(*signal)[:, 0].numpy() * noise
    template = (weight / plain.weight).nan_to_num(0.0) if found.total and found.total.is_template else weight**0
    return None if one.i is None else one.i[:, 0], rejected, template[:, 0].numpy(), instrumental


def spectrum_view(chosen: Chosen) -> SpectrumView | None:
    """None if it is blank."""
    setup, one, title, unit = chosen.setup, chosen.batch, chosen.title, chosen.unit
    stages = tuple(name for name in dict.fromkeys(("synthesis", "rmclean", *setup.stages)) if name != "qufit")
    results = Recipe(replace(setup, stages=stages, cubes=tuple(CUBES), threshold=0.0, extras=()))(one)
    if not len(results.detected):
        return None
    found = {name: values[0] for name, values in (results.everywhere | results.at_detections).items()}
    band, own, one = setup.band, one.own_lambda0_sq_m2, Recipe.corrected(one)
    polarisation, sigma = (one.q + 1j * one.u)[:, 0], one.sigma[:, 0]
    lambda0_sq_m2 = band.lambda0_sq_m2 if own is None else own[0]
    return SpectrumView(
        title,
        unit,
        band,
        lambda0_sq_m2,
        polarisation,
        sigma,
        setup.depths_radm2,
        found,
        results.components,
        *_as_fitted(setup, one),
    )


def chosen_pixel(setup: Setup, field: Field, x: int, y: int) -> Chosen:
    """A pixel of the products."""
    title = f"Pixel {x} {y}"
    if field.grid.on_sky:
        title += ", ICRS " + field.grid.position(np.array(x), np.array(y)).to_string("hmsdms", precision=1)
    return Chosen(setup, field.read(slice(y, y + 1), slice(x, x + 1)), title, field.observation.unit)


def chosen_row(setups: list[Setup], source: TableSource, row: int) -> Chosen:
    """A row of `spectra.fits`. `setups` are those of the source's bands."""
    setup, batch = next(pair for pair in zip(setups, source.batches, strict=True) if row in pair[1].row)
    return Chosen(setup, batch.take(np.flatnonzero(batch.row == row)), source.spectra[row].name, source.unit)
