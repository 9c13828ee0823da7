"""The observed spectra on which a network is trained, drawn alike from any source."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..analysis.batch import Batch
from ..analysis.detection import Detector
from ..analysis.recipe import Recipe
from ..analysis.setup import Setup
from ..faraday.spectra import Spectra
from ..inputs.source import Tile
from ..networks.unet.paper_training import training_pixels


def sample_key(rows: np.ndarray, seed: int) -> np.ndarray:
    """Returns a random number for each row, which makes the draw the same however the source is tiled."""
    salt, *multipliers = np.random.default_rng(seed).integers(2**63, size=3, dtype=np.uint64) | np.uint64(1)
    key = rows.astype(np.uint64) + salt
    for multiplier in multipliers:
        key = (key ^ key >> np.uint64(31)) * multiplier
    return key


def _as_the_stages_see(setup: Setup, batch: Batch) -> Spectra:
    """Prepares the spectra as the stages do for a `paper` network, but keeps the undetected ones too."""
    detector = Detector(replace(setup, threshold=0.0))
    spectra = batch.whitened(detector.instrument.response)
    if len(batch):
        results = detector.survey(batch)
        for part in detector.fit(batch, results):
            spectra.put(part.place, part.as_observed(batch, results))
    return spectra


@torch.no_grad()
def sample_spectra(setup: Setup, tiles: Sequence[Tile], seed: int, count: int, as_in_paper: bool) -> Spectra:
    """Draws up to `count` whitened spectra from these tiles, in an order that depends only on the `seed`.

    They are drawn from the detections or, with `as_in_paper`, from the pixels that the paper would train on.
    """
    detector = Detector(replace(setup, threshold=setup.secure_threshold))
    kept: list[Batch] = []
    for tile in tiles:
        batch = Recipe.corrected(tile.read())
        results = detector.survey(batch)
        places = results.detected
        if as_in_paper and batch.i is not None and batch.sigma_i is not None:
            places = np.flatnonzero(training_pixels(batch.i, batch.sigma_i) & np.isfinite(results.everywhere["snr"]))
        both = Batch.join([*kept, batch.take(places)])
        kept = [both.take(np.argsort(sample_key(both.row, seed))[:count])]
    (sample,) = kept
    return _as_the_stages_see(setup, sample) if as_in_paper else sample.with_stokes_i(detector.instrument.response)[0]
