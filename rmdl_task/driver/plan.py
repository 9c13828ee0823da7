"""The plan of a run on any source: foreground, resolved settings, products, tiles and models, all fixed once."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ..analysis.setup import CORRECTED_LEAKAGE_LIMIT, Setup, resolve
from ..errors import InputError
from ..faraday.band import Band
from ..inputs.cubes.source import CubeSource
from ..inputs.foreground import open_foreground
from ..inputs.source import KnownLeakage, Source, Tile
from ..inputs.source_list.source import ListSource
from ..networks.cnn.paper import ClassifierTraining
from ..networks.device import choose_device, wait_for_start
from ..networks.store import ModelStore
from ..networks.unet.paper_training import UNetTraining
from ..outputs.products import Product, planned_products
from ..parset.cores import worker_count
from ..parset.options import Settings
from ..parset.values import size_bytes
from .cluster import DASK_WORKERS
from .execute import feeds_gpu, jobs_at_once, threads
from .gpu import CPU_STAGES
from .training_sample import sample_spectra

log = logging.getLogger(__name__)
_TILES_WANTED = 32  # so that workers share the load, and a killed run loses little
_TILES_A_WORKER = 4  # so that few stand idle while the last tiles finish
_LEAST_TILE_VOXELS = 2**17  # in a smaller tile, the overhead of each call is a noticeable share of the time
# Spectra whose detections fill a batch. A fit to fewer takes little less time, so a small field has one tile a worker.
_FULL_BATCH_TILE = {"cpu": 2**19, "cuda": 2**23}
_USUAL_WORKERS = 8  # up to so many share the same tiles of RMCLEAN
_SLOW_STAGE_TILE = {"cpu": 2**15, "cuda": 2**18}  # spectra, which take RMCLEAN or QU-fitting long enough
# The range of the smallest tile, in spectra. RMCLEAN takes a millisecond for each, so the first number is worth a
# worker. Below the second, fits are slower.
_RMCLEAN_TILE = (2**11, 2**13)
_QUFIT_TILE_FITS = 2**12  # of one component, which take a few seconds; a sum costs the square of its terms
_LEAKAGE_MARGIN = 2.0  # a choice: an estimate of leakage is a typical value, and the limit must hold most sources'
_VOXEL_BYTES, _PRODUCT_COPIES = 64, 5  # at the peak of reading and detection, and of writing


@dataclass(frozen=True, eq=False)
class Plan:
    """All that is fixed before a run's tiles are analysed."""

    settings: Settings  # with the band's defaults filled in, if there is one band
    source: Source
    setups: list[Setup]  # one for each of its bands
    products: list[Product]
    tiles: Sequence[Tile]
    foreground_origin: str

    @property
    def pieces(self) -> list[Tile]:
        """The tiles, cut so that each can be read whole."""
        return [piece for tile in self.tiles for piece in tile.pieces(self.setups[tile.band_number].spectra_in_memory)]


def _spectra_that_fit(setup: Setup, products: list[Product], channels: int) -> int:
    """How many spectra fit in a worker's memory, with their products and with so many channels each."""
    product_bytes = sum(product.bytes_each(len(setup.depths_radm2)) for product in products)
    return max(1, setup.batch_bytes // max(1, _VOXEL_BYTES * channels + _PRODUCT_COPIES * product_bytes))


def tile_size(settings: Settings, setup: Setup, products: list[Product], spectra: int) -> int:
    """How many of a band's `spectra` a tile holds.

    With RMCLEAN or QU-fitting on up to 8 local workers, only their memory makes a difference.
    """
    device, slow = choose_device(setup.device).type, "rmclean" in setup.stages or bool(setup.qufit)
    smallest, largest = _LEAST_TILE_VOXELS / len(setup.band), (_SLOW_STAGE_TILE if slow else _FULL_BATCH_TILE)[device]
    workers = (settings.workers or DASK_WORKERS) if settings.scheduler else jobs_at_once(settings)
    if "rmclean" in setup.stages:
        smallest = np.clip(
            spectra / (2 * max(_USUAL_WORKERS, workers)), min(smallest, _RMCLEAN_TILE[0]), _RMCLEAN_TILE[1]
        )
    if setup.qufit:
        smallest = min(smallest, _QUFIT_TILE_FITS / sum(model.count**2 for model in setup.qufit.models.values()))
    needs_balancing = device == "cpu" and (slow or settings.scheduler)
    tiles = max(_TILES_WANTED, _TILES_A_WORKER * workers) if needs_balancing else workers
    # A tile is read piece by piece, so only its products need fit.
    return int(max(1, min(_spectra_that_fit(setup, products, 0), np.clip(spectra / tiles, smallest, largest))))


def _model_store(settings: Settings, setup: Setup) -> ModelStore:
    return ModelStore(
        Path(settings.model_dir or Path(settings.out_dir) / "models"),
        setup.band,
        setup.phi_max_radm2,
        setup.phi_step_radm2,
        {stage: preset for stage, preset in setup.presets.items() if stage in setup.stages},
        UNetTraining(
            settings.unet_width,
            settings.unet_epochs,
            settings.unet_observed,
            settings.unet_simulated,
            settings.unet_learning_rate,
        ),
        ClassifierTraining(settings.cnn_width, settings.cnn_epochs, settings.cnn_training, settings.cnn_validation),
        settings.train,
        settings.seed,
        choose_device(settings.device),
    )


def _with_leakage(setup: Setup, known: KnownLeakage, settings: Settings) -> Setup:
    """An estimate of what is left can raise the default `leakage_limit`, but neither lower it nor overrule the key."""
    limit = setup.leakage_limit
    if settings.leakage_limit is None:
        limit = max(CORRECTED_LEAKAGE_LIMIT if known.removed else limit, min(1.0, _LEAKAGE_MARGIN * known.share))
    return replace(setup, instrumental_rm_radm2=known.rm_radm2, leakage_limit=limit, mirror_limit=known.mirror_limit)


def make_plan(settings: Settings, source: Source, scratch: Path, extras: tuple[str, ...] = ()) -> Plan:
    """Plans everything but the models, which may take long to train: see `with_models`.

    Args:
        settings: The run's settings.
        source: Its opened input.
        scratch: A folder that lasts as long as the plan.
        extras: The names of further products that the sink needs.

    Raises:
        InputError: If the settings do not suit the source or the kept models.
    """
    if foreground := open_foreground(settings, source.on_sky, scratch):
        source = source.with_foreground(foreground, scratch)
    elif settings.redshift is not None:
        log.warning(
            "Warning: without a Galactic RM there are no residual RMs, so only dispersions are given in the source's "
            "frame. Set galactic_rm to a map or a number; 0, if there is no foreground."
        )
    # Half of each worker's share is for its tile, and half for the fit; unless all fitting is in a GPU's own memory.
    parts = 1 if feeds_gpu(settings) and not set(CPU_STAGES) & set(settings.stages) else 2
    tile_bytes = int(size_bytes(settings.memory_limit) / (1 if settings.scheduler else jobs_at_once(settings)) / parts)
    setups = [replace(resolve(settings, band), extras=extras, batch_bytes=tile_bytes) for band in source.bands]
    setups = [_with_leakage(setup, known, settings) for setup, known in zip(setups, source.leakage, strict=True)]
    if isinstance(source, CubeSource | ListSource):
        setups = [replace(setup, whole_band_err=source.whole_band_err) for setup in setups]
    stores = [_model_store(settings, setup) for setup in setups]
    if "paper" in stores[0].presets.values() and len({band.freq_hz.tobytes() for band in source.bands}) > 1:
        raise InputError(
            "The paper presets are trained for one band, but these spectra differ in their channels. "
            "Use the fast presets."
        )
    for store in stores:
        store.check()
    products = planned_products(settings, source.has_stokes_i, foreground is not None, extras)
    setups = [replace(one, spectra_in_memory=_spectra_that_fit(one, products, len(one.band))) for one in setups]
    by_band: dict[Band, Setup] = {setup.band: setup for setup in setups}

    def size(band: Band, spectra: int) -> int:
        wanted = tile_size(settings, by_band[band], products, spectra)
        # Only a tile of cubes can be read in pieces.
        return wanted if isinstance(source, CubeSource) else min(wanted, by_band[band].spectra_in_memory)

    tiles = source.tiles(size)
    if len(setups) == 1:
        (setup,) = setups
        settings = replace(
            settings, phi_max=setup.phi_max_radm2, phi_step=setup.phi_step_radm2, threshold=setup.threshold
        )
        if setup.qufit:
            settings = replace(settings, qufit_max_width=setup.qufit.max_width_radm2)
    return Plan(settings, source, setups, products, tiles, foreground.origin if foreground else "")


def trains(settings: Settings) -> bool:
    """Whether a run with these settings may have to train a network."""
    return bool(settings.train) or "paper" in (settings.unet_preset, settings.cnn_preset)


def with_models(plan: Plan) -> Plan:
    """The plan with each band's model files, which are trained now if they must be."""
    settings, setups = plan.settings, []
    wait_for_start()  # so that nothing else uses the GPU while training or a fit records a CUDA graph
    with threads(worker_count(settings) if trains(settings) else 1):
        for number, setup in enumerate(plan.setups):
            tiles = [tile for tile in plan.pieces if tile.band_number == number]
            models = _model_store(settings, setup).paths(partial(sample_spectra, setup, tiles, settings.seed))
            setups.append(replace(setup, models=models))
    return replace(plan, setups=setups)
