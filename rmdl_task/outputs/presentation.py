"""What is made from the finished maps: the catalogue, region files, figures and the report."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from astropy.coordinates import SkyCoord

from ..analysis.batch import Pixels
from ..analysis.learned_stages import load_stage_model
from ..analysis.recipe import Recipe, Setup
from ..analysis.resolve import search_of
from ..driver.folder import OutputFolder
from ..driver.plan import Plan
from ..faraday.band import Band
from ..inputs.positions import pixel_of
from ..parset.options import Settings
from ..parset.render import parset_text
from .islands import island_peaks
from .maps import Maps
from .summary import Summary
from .vectors import field_vectors, write_regions

if TYPE_CHECKING:
    from .figures.saving import Gallery
    from .figures.spectrum import SpectrumView

log = logging.getLogger(__name__)
DEFAULT_SPECTRA = 3
FIGURES = ("b_vectors", "rm", "frac_pol", "complexity", "width", "band", "comparison", "loss")
_COMPARED_SIDE_PIXELS = 700


def side_products(settings: Settings) -> list[str]:
    """The files that a run may write besides its images."""
    names = ["unet_components.fits", "b_vectors.reg", "b_vectors.crtf", *["catalogue.fits"] * settings.catalogue]
    figures = [
        *FIGURES,
        *(f"spectrum_{number + 1}" for number in range(len(settings.plot_positions or ()) or DEFAULT_SPECTRA)),
    ]
    return names + (
        ["report.html", *(f"fig_{name}.{kind}" for name in figures for kind in ("png", "pdf"))]
        if settings.plots
        else []
    )


def survey_columns(band: Band) -> dict:
    span = {
        "minfreq": band.freq_hz[0],
        "maxfreq": band.freq_hz[-1],
        "channelwidth": np.median(band.width_hz),
        "Nchan": len(band),
    }
    return {
        **span,
        "reffreq_pol": band.reference_hz,
        "reffreq_I": band.reference_hz,
        "rmsf_fwhm": band.resolution_radm2,
    }


def has_rms(settings: Settings) -> bool:
    return "unet" in settings.stages or "rmclean" in settings.stages


def _peaks(plan: Plan, maps: Maps) -> tuple[np.ndarray, np.ndarray]:
    """With a threshold set low, islands would merge into one, so they keep to the usual one."""
    phi_max, _, threshold = search_of(plan.settings)
    return island_peaks(maps, max(threshold, round(plan.field.band.false_alarm_snr(phi_max), 3)))


def _catalogue(plan: Plan, maps: Maps, path: Path, positions: tuple[list[str], SkyCoord] | None) -> None:
    from .catalogue import write_catalogue

    grid, observation = plan.field.grid, plan.field.observation
    if positions:
        names, where = positions
        x, y = (
            np.nan_to_num(pixel, nan=-1).clip(-1, 2**30).round().astype(int) for pixel in grid.wcs.world_to_pixel(where)
        )
    else:
        y, x = _peaks(plan, maps)
        names, where = [str(number + 1) for number in range(len(y))], grid.position(x, y)
    survey = {**survey_columns(plan.field.band), "x": x, "y": y}
    if observation.beam is not None:
        survey.update(beam_maj=observation.beam[0], beam_min=observation.beam[1], beam_pa=observation.beam[2] % 180)
    write_catalogue(
        path, names, where, lambda name: maps.at(name, y, x), survey, "unet" in plan.settings.stages, observation.unit
    )


def spectrum_view(setup: Setup, pixel: Pixels, title: str, unit: str) -> "SpectrumView | None":
    """One pixel analysed again, now with its Faraday spectra, which runs do not keep. None if it is blank."""
    from .figures.spectrum import SpectrumView

    stages = tuple(dict.fromkeys(("synthesis", "rmclean", *setup.settings.stages)))
    recipe = Recipe(replace(setup, settings=replace(setup.settings, stages=stages, write_cubes=True, threshold=0.0)))
    results = recipe(pixel)
    if not len(results.lit):
        return None
    found = {name: values[0] for name, values in (results.everywhere | results.detected).items()}
    return SpectrumView(
        title,
        unit,
        setup.band,
        (pixel.q + 1j * pixel.u)[:, 0],
        pixel.sigma[:, 0],
        recipe.depths_radm2,
        found,
        results.components,
    )


def pixel_view(plan: Plan, x: int, y: int) -> "SpectrumView | None":
    title = f"Pixel {x} {y}"
    if plan.field.grid.on_sky:
        title += ", ICRS " + plan.field.grid.position(np.array(x), np.array(y)).to_string("hmsdms", precision=1)
    return spectrum_view(
        plan.setup, plan.field.read(slice(y, y + 1), slice(x, x + 1)), title, plan.field.observation.unit
    )


def finish_report(
    gallery: "Gallery",
    summary: Summary,
    models: dict[str, Path],
    values: dict[str, np.ndarray],
    title: str,
    dropped: tuple,
    path: Path,
) -> None:
    from .figures import charts
    from .figures.report import write_report

    agreement = charts.compare_methods(gallery, values) if {"unet", "rmclean"} <= set(summary.settings.stages) else {}
    cards = {
        stage: load_stage_model(model, stage, summary.settings, torch.device("cpu")).card
        for stage, model in models.items()
    }
    charts.draw_losses(gallery, {card["kind"]: card["history"] for card in cards.values()})
    write_report(
        path,
        title,
        summary.facts,
        summary.flags,
        dropped,
        agreement,
        gallery,
        parset_text(summary.settings),
        summary.warnings(),
    )


def _figures(plan: Plan, maps: Maps, folder: OutputFolder, summary: Summary) -> None:
    from .figures import charts, sky_maps
    from .figures.saving import Gallery
    from .figures.spectrum import draw_spectrum

    field, gallery = plan.field, Gallery(folder.stage, folder.prefix)
    charts.draw_band(
        gallery,
        field.band,
        field.noise.channel,
        field.observation.dropped,
        field.observation.unit,
        search_of(plan.settings)[0],
    )
    total_noise = None if field.total_excess is None else float(np.median(field.total_excess))
    sky_maps.draw_maps(gallery, maps, field.observation.beam_pixels, total_noise)
    chosen = [pixel_of(position, field.grid) for position in plan.settings.plot_positions or ()]
    for number, (x, y) in enumerate(chosen or list(zip(*_peaks(plan, maps)[::-1], strict=True))[:DEFAULT_SPECTRA], 1):
        draw_spectrum(gallery, f"spectrum_{number}", pixel_view(plan, x, y))
    values = {name: maps.overview(name, _COMPARED_SIDE_PIXELS).ravel() for name in charts.COMPARED if name in maps}
    finish_report(
        gallery,
        summary,
        plan.setup.models.paths,
        values,
        field.observation.target,
        field.observation.dropped,
        folder.staged("report.html"),
    )


def present_images(
    plan: Plan, folder: OutputFolder, summary: Summary, positions: tuple[list[str], SkyCoord] | None
) -> None:
    maps, settings = Maps(folder.stage, folder.prefix), plan.settings
    if has_rms(settings) and not plan.field.grid.on_sky:
        log.info("The images have no sky WCS, so there is no catalogue and there are no region files.")
    elif has_rms(settings):
        vectors = field_vectors(maps, max(1, round(plan.field.observation.beam_pixels)))
        write_regions(vectors, folder.staged("b_vectors.reg"), folder.staged("b_vectors.crtf"))
        if settings.catalogue:
            _catalogue(plan, maps, folder.staged("catalogue.fits"), positions)
    if settings.plots:
        _figures(plan, maps, folder, summary)
