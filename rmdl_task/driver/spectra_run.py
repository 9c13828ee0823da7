"""A run on text spectra. Each is a tile of one pixel, with its own band."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.table import Table

from ..analysis.batch import Pixels, Results, Timings
from ..analysis.learned_stages import Models
from ..analysis.recipe import Recipe, Setup
from ..analysis.resolve import for_band
from ..errors import InputError
from ..faraday.flags import Flag
from ..inputs import galactic
from ..inputs.files import find_files
from ..inputs.positions import read_positions
from ..inputs.spectrum import TextSpectrum, read_spectrum
from ..networks.store import ModelStore
from ..outputs.presentation import DEFAULT_SPECTRA, finish_report, has_rms, side_products, spectrum_view, survey_columns
from ..outputs.summary import Summary, band_text, count_flags
from ..outputs.table_sink import UNIT, write_tables
from ..parset.options import Settings
from .execute import execute, threads
from .folder import OutputFolder
from .plan import stated_index, worker_count

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Job:
    row: int
    name: str
    setup: Setup
    pixel: Pixels


def as_pixel(spectrum: TextSpectrum, foreground: np.ndarray | None = None) -> Pixels:
    columns = (spectrum.q, spectrum.u, spectrum.sigma, spectrum.i, spectrum.sigma_i, foreground)
    return Pixels(*(None if column is None else column.astype(np.float32)[:, None] for column in columns))  # type: ignore[arg-type]


def _classical_complexity(job: Job, recipe: Recipe, results: Results) -> dict[str, np.ndarray]:
    from ..analysis.rm_tools.complexity import second_moment_radm2, sigma_add

    found, band, pixel = {name: values[0] for name, values in results.detected.items()}, job.setup.band, job.pixel
    # RM-Tools compares Q/I and U/I with a flat thin source. The smooth model stands in for I.
    total = pixel.tied(recipe.instrument.response)[1]
    index, curvature = (
        (0.0, 0.0) if total is None else (float(term.nan_to_num(0.0)) for term in (total.index, total.curvature))
    )
    log_freq = np.log(band.freq_hz / band.reference_hz)
    shape = np.exp(index * log_freq + curvature * log_freq**2)
    peak = found["ampPeakPIfitEff"] / (band.weight @ shape), found["polAngle0Fit_deg"], found["phiPeakPIfit_rm2"]
    return {
        "sigmaAddC": np.array(
            [sigma_add(band.freq_hz, (pixel.q + 1j * pixel.u)[:, 0] / shape, pixel.sigma[:, 0] / shape, *peak)]
        ),
        "mom2CCFDF": np.array([second_moment_radm2(recipe.depths_radm2, found["FDF_CC_tot"])]),
    }


def analyse_spectrum(job: Job) -> Results:
    settings = job.setup.settings
    recipe = Recipe(replace(job.setup, settings=replace(settings, write_cubes=True)))
    results = recipe(job.pixel)
    if "rmclean" in settings.stages and len(results.lit):
        results.detected |= _classical_complexity(job, recipe, results)
    results.everywhere["phi"] = recipe.depths_radm2[None]
    for found in (results.everywhere, results.detected):
        for name in [name for name, values in found.items() if values.ndim > 1 and not settings.write_cubes]:
            del found[name]
    return results


def _positions(settings: Settings, names: list[str]) -> SkyCoord | None:
    if not settings.positions:
        return None
    listed, where = read_positions(settings.positions)
    rows = {name: row for row, name in enumerate(listed)}
    if len(rows) < len(listed):
        raise InputError(
            f"positions = {settings.positions} lists {Counter(listed).most_common(1)[0][0]!r} twice. Keep one."
        )
    if missing := [name for name in names if name not in rows]:
        raise InputError(
            f"positions = {settings.positions} has no row named {missing[0]!r}. "
            "Its name column must hold each spectrum's file name, less the ending."
        )
    return where[[rows[name] for name in names]]


def _foregrounds(settings: Settings, where: SkyCoord | None, count: int) -> list:
    if not isinstance(settings.galactic_rm, str):
        return [np.array([settings.galactic_rm, 0.0])] * count
    if settings.galactic_rm != "none" and where is not None:
        return list(galactic.open_sky(settings.galactic_rm).at(where).T)
    if settings.galactic_rm != "none":
        log.info("Text spectra have no position, so the Galactic RM map is skipped. Give positions to use it.")
    return [None] * count


def spectrum_setups(settings: Settings, spectra: list[TextSpectrum]) -> list[Setup]:
    if settings.train and "fast" in (settings.unet_preset, settings.cnn_preset):
        log.info("Not adapting the fast networks: each text spectrum has its own band, and is too little to train on.")
    stores = [
        ModelStore(
            replace(for_band(settings, spectrum.band), train=None if settings.train else settings.train), spectrum.band
        )
        for spectrum in spectra
    ]
    for store in stores:
        store.check()
    if (
        "paper" in (settings.unet_preset, settings.cnn_preset)
        and len({spectrum.band.freq_hz.tobytes() for spectrum in spectra}) > 1
    ):
        raise InputError(
            "The paper presets are trained for one band, but these spectra differ in their channels. "
            "Use the fast presets."
        )
    with threads(worker_count(settings)):
        paths = [
            store.paths(
                lambda count, _: Pixels.join(
                    [as_pixel(replace(spectrum, i=None, sigma_i=None)) for spectrum in spectra[:count]]
                )
            )
            for store in stores
        ]
    return [
        Setup(store.band, store.settings, Models(found, stated_index(settings)))
        for store, found in zip(stores, paths, strict=True)
    ]


def _present(jobs: list[Job], table: Table, where: SkyCoord | None, folder: OutputFolder, summary: Summary) -> None:
    settings = summary.settings
    if settings.catalogue and where is not None and has_rms(settings):
        from ..outputs.catalogue import write_catalogue

        def value(name: str) -> np.ndarray:
            return np.asarray(table[name], float) if name in table.colnames else np.full(len(table), np.nan)

        survey = Table([survey_columns(job.setup.band) for job in jobs])
        write_catalogue(
            folder.staged("catalogue.fits"),
            [job.name for job in jobs],
            where,
            value,
            dict(survey.columns),
            "unet" in settings.stages,
            UNIT,
        )
    if settings.plots:
        from ..outputs.figures.saving import Gallery
        from ..outputs.figures.spectrum import draw_spectrum

        gallery = Gallery(folder.stage, folder.prefix)
        for number, row in enumerate(np.argsort(-table["snr"])[:DEFAULT_SPECTRA], 1):
            draw_spectrum(
                gallery, f"spectrum_{number}", spectrum_view(jobs[row].setup, jobs[row].pixel, jobs[row].name, UNIT)
            )
        values = {name: np.asarray(table[name]) for name in table.colnames}
        finish_report(
            gallery,
            summary,
            jobs[0].setup.models.paths,
            values,
            Path(str(settings.spectra)).name,
            (),
            folder.staged("report.html"),
        )


def run_spectra(settings: Settings, folder: OutputFolder) -> Summary:
    spectra = [read_spectrum(path) for path in find_files(str(settings.spectra), "spectra")]
    where = _positions(settings, [spectrum.name for spectrum in spectra])
    foregrounds = _foregrounds(settings, where, len(spectra))
    folder.check_names(["spectra.fits", "spectra_faraday.fits", *side_products(settings)])
    setups = spectrum_setups(settings, spectra)
    jobs = [
        Job(row, spectrum.name, setups[row], as_pixel(spectrum, foregrounds[row]))
        for row, spectrum in enumerate(spectra)
    ]
    folder.begin(None)
    finished = {job.row: found for job, found in execute(analyse_spectrum, jobs, settings, "spectra")}
    results = [finished[job.row] for job in jobs]
    table = write_tables([spectrum.name for spectrum in spectra], setups, results, where, folder)

    detected = sum(len(found.lit) for found in results)
    facts = {
        "Band": f"each spectrum has its own; the first has {band_text(spectra[0].band)}",
        "Resolution": f"{table['resolution'].min():.3g} to {table['resolution'].max():.3g} rad/m2",
        "Noise": f"{table['noise'].min():.3g} to {table['noise'].max():.3g} {UNIT} over the band",
        "Detected": f"{detected} of {len(results)} spectra",
    }
    flags, seconds = count_flags(np.asarray(table["flags"])), Timings()
    for found in results:
        seconds.add(found.seconds)
    models = sorted({path for setup in setups for path in setup.models.paths.values()})
    summary = Summary(settings, models, facts, {flag: flags[flag] for flag in Flag}, seconds, detected)
    _present(jobs, table, where, folder, summary)
    return summary
