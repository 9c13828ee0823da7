"""The injection test: known sources added to a run's own empty pixels, and measured like any others."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from astropy.table import Table
from scipy import ndimage

from ..analysis.batch import Batch
from ..analysis.corrections import calibrated
from ..analysis.setup import Setup
from ..driver.plan import Plan
from ..driver.process import process_in_memory
from ..errors import InputError
from ..faraday.band import FWHM_PER_SIGMA
from ..faraday.simulate.sources import Draw, Sources, observe
from ..imaging.screen.scatter import SURE_MARGIN
from ..inputs.cubes.source import CubeSource, CubeTile
from ..inputs.source import HeldSource
from ..outputs.figures.charts import COMPARED
from ..outputs.figures.injection import draw_injection
from ..outputs.figures.saving import Gallery
from ..outputs.maps import Maps
from ..parset.options import Settings
from .finished import finished_settings, reopened
from .injection_report import injection_report
from .own_files import check_replaceable, writing_into

DEFAULT_SOURCES = 6000
SNR_RANGE = (3.0, 150.0)
_POLARISED_FRACTION = 0.1
_COMPARED_STAGES = ("synthesis", "rmclean", "unet", "cnn")
_MIN_COUNT = 100
_KEPT = ("snr", "flags", "unet_fwhm", "unet_fwhm_err", "cnn_p_complex", "cnn_class", *COMPARED)


def _empty_pixels(plan: Plan, maps: Maps, count: int, rng: np.random.Generator) -> tuple[Batch, int, int]:
    """A sample of the pixels two beams clear of any secure source, how many there are, and how many were detected."""
    (setup,), tiles = plan.setups, cast(list[CubeTile], plan.pieces)
    secure, threshold = setup.band.false_alarm_snr(setup.phi_max_radm2) + SURE_MARGIN, setup.threshold
    reach, packed_masks = int(2 * cast(CubeSource, plan.source).field.observation.beam_pixels) + 1, []
    detected = 0
    for ys, xs in ((tile.ys, tile.xs) for tile in tiles):
        padded = slice(max(0, ys.start - reach), ys.stop + reach)
        snr = maps.read("snr", padded)
        inner = slice(ys.start - padded.start, ys.stop - padded.start), xs
        empty = (np.isfinite(snr) & ~ndimage.maximum_filter(snr > secure, 2 * reach + 1))[inner]
        detected += int(np.count_nonzero(snr[inner][empty] >= threshold))
        packed_masks.append(np.packbits(empty))
    sizes = np.array([np.unpackbits(bits).sum() for bits in packed_masks], int)
    if sizes.sum() < _MIN_COUNT:
        raise InputError(
            f"The run has {sizes.sum()} empty pixels, and the injection test needs {_MIN_COUNT}. "
            "Run it on a larger region, without a mask."
        )
    parts = []
    for tile, bits, wanted in zip(tiles, packed_masks, rng.multinomial(count, sizes / sizes.sum()), strict=True):
        if wanted:
            rows = np.flatnonzero(np.unpackbits(bits))
            parts.append(calibrated(tile.read().take(rng.choice(rows, wanted, replace=wanted > len(rows)))))
    return Batch.join(parts), int(sizes.sum()), detected


def _inject(setup: Setup, empty: Batch, draw: Draw) -> tuple[Batch, dict[str, np.ndarray]]:
    """Adds a source to each empty spectrum: half thin, a quarter pairs and a quarter thick. Also returns the truth."""
    band, count, resolution = setup.band, len(empty), setup.band.resolution_radm2
    kind = 1 + draw.choice([2, 1, 1], count)
    reach = 0.9 * setup.phi_max_radm2
    rm = draw.uniform(-reach, reach, count)
    second_rm = rm - rm.sign() * draw.uniform(0.3, 2, count) * resolution
    dispersion = (kind == 3) * draw.uniform(0.3, 1, count) / band.lambda0_sq_m2
    stated = setup.cnn_spectral_index
    sources = Sources(
        flux=torch.stack([torch.ones(count), (kind == 2) * draw.uniform(0.3, 1, count)]),
        rm_radm2=torch.stack([rm, second_rm]),
        angle_rad=draw.uniform(0, torch.pi, 2, count),
        dispersion_radm2=torch.stack([dispersion, torch.zeros(count)]),
        index=draw.uniform(-1.5, 0, count) if isinstance(stated, str) else torch.full((count,), stated),
    )
    signal, snr = observe(band, sources).numpy(), draw.log_uniform(*SNR_RANGE, count).numpy()
    flux = snr / np.nansum(np.abs(signal / empty.sigma) ** 2 + 0 * empty.q * empty.u, 0) ** 0.5
    pixels = replace(empty, row=np.arange(count), q=empty.q + flux * signal.real, u=empty.u + flux * signal.imag)
    if empty.i is not None:
        spectrum = (band.freq_hz[:, None] / band.reference_hz) ** sources.index.numpy()
        pixels = replace(pixels, i=empty.i + flux * spectrum / _POLARISED_FRACTION)
    return pixels, {
        "true_class": kind.numpy(),
        "true_snr": snr,
        "true_rm": rm.numpy(),
        "true_fwhm": FWHM_PER_SIGMA * dispersion.numpy(),
    }


def injection_settings(out_dir: Path, prefix: str) -> Settings:
    """Reads the settings of a finished run. Raises `InputError` unless it was on images."""
    settings = replace(finished_settings(out_dir, prefix), apertures=None, qufit_samples=None)
    if settings.spectra:
        raise InputError(
            f"The run in {out_dir} was on spectra, which have no empty pixels. The injection test needs images."
        )
    return settings


def make_output(output: Path, prefix: str, name: str) -> None:
    """Makes the folder, and refuses now, before the long work, if the results would replace someone else's files."""
    names = (f"{name}.fits", f"{name}.md", f"fig_{name}.png", f"fig_{name}.pdf")
    check_replaceable((output / f"{prefix}{file_name}" for file_name in names), f"--output {output}")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--output {output} cannot be made: {error.strerror}. Choose another folder.") from None


def run_injection(out_dir: Path, prefix: str, count: int, output: Path) -> str:
    """Adds compact sources to a finished run's empty pixels, and measures them with each stage.

    Args:
        out_dir, prefix: Those of the finished run.
        count: The number of sources.
        output: The folder for the table, the report and the figure.

    Returns:
        The report, as text.
    """
    settings = replace(injection_settings(out_dir, prefix), stages=_COMPARED_STAGES)
    if not _MIN_COUNT <= count <= 1_000_000:
        raise InputError(f"--count {count} is refused: give from {_MIN_COUNT} to 1000000 sources.")
    make_output(output, prefix, "injection")
    with reopened(settings) as plan:
        empty, empty_count, false_count = _empty_pixels(
            plan, Maps(out_dir, prefix), count, np.random.default_rng(settings.seed)
        )
    batch, truth = _inject(plan.setups[0], empty, Draw(settings.seed, torch.device("cpu")))
    setup, products = process_in_memory(
        plan.settings, HeldSource([plan.setups[0].band], [batch], plan.source.leakage), ("mom2CCFDF",)
    )
    table = Table(
        truth | {name: products[name] for name in _KEPT} | {"rmclean_fwhm": FWHM_PER_SIGMA * products["mom2CCFDF"]}
    )

    report, curves = injection_report(table, setup.band.resolution_radm2, empty_count, false_count)
    with writing_into(output, f"--output {output}") as drafts:
        table.write(drafts / f"{prefix}injection.fits")
        (drafts / f"{prefix}injection.md").write_text(report, encoding="utf-8")
        draw_injection(Gallery(drafts, prefix), table, curves)
    return f"{report}\nThe table of sources, this report and a figure are in {output}."
