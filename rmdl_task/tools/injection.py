"""The injection test: known sources added to a run's own empty pixels, and measured like any others."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from astropy.table import Table
from scipy import ndimage

from ..analysis.batch import Pixels
from ..analysis.recipe import Recipe
from ..analysis.resolve import search_of
from ..analysis.rm_tools.complexity import second_moment_radm2
from ..driver.plan import Plan, stated_index
from ..errors import InputError
from ..faraday.band import FWHM_PER_SIGMA
from ..faraday.simulate.sources import Draw, Sources, observe
from ..outputs.figures.charts import COMPARED
from ..outputs.figures.injection import draw_injection
from ..outputs.figures.saving import Gallery
from ..outputs.maps import Maps
from ..parset.values import STAGES
from .finished import finished_settings, reopened
from .injection_report import injection_report

SNR_RANGE = (3.0, 150.0)
_SECURE_SNR_MARGIN = 1.5  # above the threshold, where noise alone is some 10,000 times rarer again
_POLARISED_FRACTION = 0.1
_CHUNK = 250
_MIN_COUNT = 100
_KEPT = ("snr", "flags", "unet_fwhm", "unet_fwhm_err", "cnn_p_complex", "cnn_class", *COMPARED)


def _empty_pixels(plan: Plan, maps: Maps, count: int, rng: np.random.Generator) -> tuple[Pixels, int, int]:
    """A sample of the pixels two beams clear of any secure source, how many there are, and how many were detected."""
    phi_max, _, threshold = search_of(plan.settings)
    secure = plan.field.band.false_alarm_snr(phi_max) + _SECURE_SNR_MARGIN
    reach, found = int(2 * plan.field.observation.beam_pixels) + 1, []
    detected = 0
    for ys, xs in plan.tiles:
        padded = slice(max(0, ys.start - reach), ys.stop + reach)
        snr = maps.read("snr", padded)
        inner = slice(ys.start - padded.start, ys.stop - padded.start), xs
        empty = (np.isfinite(snr) & ~ndimage.maximum_filter(snr > secure, 2 * reach + 1))[inner]
        detected += int(np.count_nonzero(snr[inner][empty] >= threshold))
        found.append(np.packbits(empty))
    sizes = np.array([np.unpackbits(bits).sum() for bits in found], int)
    if sizes.sum() < _MIN_COUNT:
        raise InputError(
            f"The run has {sizes.sum()} empty pixels, and the injection test needs {_MIN_COUNT}. "
            "Run it on a larger region, without a mask."
        )
    parts = []
    for tile, bits, wanted in zip(plan.tiles, found, rng.multinomial(count, sizes / sizes.sum()), strict=True):
        if wanted:
            rows = np.flatnonzero(np.unpackbits(bits))
            parts.append(plan.field.read(*tile).take(rng.choice(rows, wanted, replace=wanted > len(rows))))
    return Pixels.join(parts), int(sizes.sum()), detected


def _inject(plan: Plan, empty: Pixels, draw: Draw) -> tuple[Pixels, dict[str, np.ndarray]]:
    """Half thin, a quarter pairs, and a quarter thick."""
    band, count, resolution = plan.field.band, len(empty), plan.field.band.resolution_radm2
    kind = 1 + draw.choice([2, 1, 1], count)
    reach = 0.9 * search_of(plan.settings)[0]
    rm = draw.uniform(-reach, reach, count)
    second_rm = rm - rm.sign() * draw.uniform(0.3, 2, count) * resolution
    dispersion = (kind == 3) * draw.uniform(0.3, 1, count) / band.lambda0_sq_m2
    stated = stated_index(plan.settings)
    sources = Sources(
        flux=torch.stack([torch.ones(count), (kind == 2) * draw.uniform(0.3, 1, count)]),
        rm_radm2=torch.stack([rm, second_rm]),
        angle_rad=draw.uniform(0, torch.pi, 2, count),
        dispersion_radm2=torch.stack([dispersion, torch.zeros(count)]),
        index=torch.full((count,), stated[0]) if stated else draw.uniform(-1.5, 0, count),
    )
    signal, snr = observe(band, sources).numpy(), draw.log_uniform(*SNR_RANGE, count).numpy()
    flux = snr / np.nansum(np.abs(signal / empty.sigma) ** 2 + 0 * empty.q * empty.u, 0) ** 0.5
    pixels = replace(empty, q=empty.q + flux * signal.real, u=empty.u + flux * signal.imag)
    if empty.i is not None:
        spectrum = (band.freq_hz[:, None] / band.reference_hz) ** sources.index.numpy()
        pixels = replace(pixels, i=empty.i + flux * spectrum / _POLARISED_FRACTION)
    return pixels, {
        "true_class": kind.numpy(),
        "true_snr": snr,
        "true_rm": rm.numpy(),
        "true_fwhm": FWHM_PER_SIGMA * dispersion.numpy(),
    }


def _measure(recipe: Recipe, pixels: Pixels) -> dict[str, np.ndarray]:
    results = recipe(pixels)
    components = np.nan_to_num(results.dense("FDF_CC_tot", len(recipe.depths_radm2)))
    moments = np.array([second_moment_radm2(recipe.depths_radm2, row) for row in components])
    return {name: results.dense(name) for name in _KEPT} | {"rmclean_fwhm": FWHM_PER_SIGMA * moments}


def run_injection(out_dir: Path, prefix: str, count: int, output: Path) -> str:
    settings = replace(finished_settings(out_dir, prefix), stages=STAGES)
    if settings.spectra:
        raise InputError(
            f"The run in {out_dir} was on text spectra, which have no empty pixels. The injection test needs images."
        )
    if not _MIN_COUNT <= count <= 1_000_000:
        raise InputError(f"--count {count} is refused: give from {_MIN_COUNT} to 1000000 sources.")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--output {output} cannot be made: {error.strerror}. Choose another folder.") from None
    with reopened(settings) as plan:
        empty, empty_count, false_count = _empty_pixels(
            plan, Maps(out_dir, prefix), count, np.random.default_rng(settings.seed)
        )
    pixels, truth = _inject(plan, empty, Draw(settings.seed, torch.device("cpu")))
    models = replace(plan.setup.models, common_index=stated_index(settings))
    recipe = Recipe(replace(plan.setup, settings=replace(plan.settings, write_cubes=True), models=models))
    parts = [_measure(recipe, pixels.take(slice(start, start + _CHUNK))) for start in range(0, count, _CHUNK)]
    table = Table(truth | {name: np.concatenate([part[name] for part in parts]) for name in parts[0]})

    report, curves = injection_report(table, plan.field.band.resolution_radm2, empty_count, false_count)
    table.write(output / f"{prefix}injection.fits", overwrite=True)
    (output / f"{prefix}injection.md").write_text(report, encoding="utf-8")
    draw_injection(Gallery(output, prefix), table, curves)
    return f"{report}\nThe table of sources, this report and a figure are in {output}."
