"""Where to start with a run's many files: its main result, the RM to publish, and the few files to open first.

The choice of the RM is that of "Which RM to publish" in docs/reference/conventions.md.
"""

from dataclasses import dataclass, replace

from .file_sink import Delivery
from .summary import Guide, Summary

_LEAST_GRID = 3  # sources with a position, as for the figures of a grid
_FILES = {
    "catalogue.fits": "a row for each source, in the RMTable standard",
    "spectra.fits": "all values of each spectrum, with upper limits where it has no RM",
    "apertures.fits": "the mean RM, its scatter and the polarised fraction of each region",
    "qufit.fits": "each model's parameters and evidence",
    "flags.fits": "the pixels to cut before you quote a value",
}
_PAPER = "The paper preset's errors do not hold, so its values are only for comparing methods."


@dataclass(frozen=True)
class _Choice:
    """The main file, what it holds, the advice on what to publish, and the figures that show it, the best first."""

    file: str
    holds: str
    advice: list[str]
    figures: tuple[str, ...]


def _method(delivery: Delivery) -> str:
    """Returns the first stage whose RMs can be published, or ""."""
    stages, paper = delivery.settings.stages, delivery.setups[0].presets["unet"] == "paper"
    return next((stage for stage in (*["unet"] * (not paper), "rmclean", "qufit") if stage in stages), "")


def _of_maps(method: str, summary: Summary, foreground: bool) -> _Choice:
    def best(observed: str, residual: str, error: str, why: str) -> tuple[str, list[str]]:
        if not foreground:
            return f"{observed}.fits", [f"{observed}, with its error {error}. {why}", "No foreground was subtracted."]
        if not residual:
            return f"{observed}.fits", [
                f"{observed}, with its error {error}. {why}",
                "It is as observed: for extragalactic work, subtract galactic_rm.",
            ]
        return f"{residual}.fits", [
            f"{residual}, with its error {residual}_err. {why}",
            f"It has the Galactic foreground subtracted; {observed} is the RM as observed.",
        ]

    several = f"Where a pixel has several components, as {summary.several} do, unet_rm_mean is their mean as observed."
    if method == "qufit":
        why = "It is that of each pixel's likeliest model."
        file, advice = best("qufit_rm_mean", "", "qufit_rm_mean_err", why)
        return _Choice(file, "the map of the mean RM", advice, ("rm",))
    if method == "rmclean":
        why = "It is the RM of RMCLEAN's highest peak, as in RM-Tools."
        file, advice = best("phiPeakPIfit_rm2", "rmclean_rm_residual", "dPhiPeakPIfit_rm2", why)
        advice += ["For emission at several depths, rmclean_m1 is the mean depth."] * summary.needs_moments
        return _Choice(file, "the RM map", advice, ("rm",))
    # Pooling is for the faint part of the emission. Where that is small, blends matter more.
    if summary.pooled and not (summary.needs_moments and summary.several > summary.pooled):
        why = f"It includes the {summary.pooled} pixels that are too faint alone; state the resolution, pool_scale."
        file, advice = best("pool_rm", "pool_rm_residual", "pool_rm_err", why)
        return _Choice(file, "the pooled RM map", advice + [several] * bool(summary.several), ("pool_rm",))
    if summary.needs_moments:
        why = "Give unet_rm_dispersion with it: this emission is diffuse or blended, so unet_rm may jump between peaks."
        file, advice = best("unet_rm_mean", "", "unet_rm_mean_err", why)
        return _Choice(file, "the map of the mean RM of all components", advice, ("moments",))
    file, advice = best("unet_rm", "unet_rm_residual", "unet_rm_err", "Most detections have one component.")
    return _Choice(file, "the RM map", advice + [several] * bool(summary.several), ("rm",))


def _of_spectra(method: str, summary: Summary, foreground: bool, catalogue: bool) -> _Choice:
    figures = ("grid", *["qufit_1"] * (method == "qufit"), "spectrum_1")
    grid = catalogue and summary.sources >= _LEAST_GRID
    if method == "qufit":
        advice, residual = ["The column qufit_rm_mean, with qufit_rm_mean_err: that of the likeliest model."], ""
    elif method == "rmclean":
        advice = ["The column phiPeakPIfit_rm2, with dPhiPeakPIfit_rm2: RMCLEAN's highest peak, as in RM-Tools."]
        residual = "rmclean_rm_residual"
    elif grid:
        advice = ["For an RM grid, the column rm_mean. Its error, rm_mean_err, also allows for an unresolved blend."]
        residual = ""
    else:
        advice, residual = (
            ["The column unet_rm, with unet_rm_err: the RM of the brightest component."],
            "unet_rm_residual",
        )
    if foreground:
        advice += [
            f"It is as observed: for extragalactic work, {f'use {residual}' if residual else 'subtract galactic_rm'}."
        ]
    else:
        advice += ["No foreground was subtracted."]
    if method == "unet" and summary.several:
        parts = "catalogue_components.fits" if catalogue else "unet_components.fits"
        advice += [f"Several components were found in {summary.several} of the spectra: {parts} has the RM of each."]
    advice += ["Keep the rows with primary, to count each source once."] * ("Repeats" in summary.facts)
    if grid and method == "unet":
        return _Choice("catalogue.fits", "the RM catalogue", advice, figures)
    return _Choice("spectra.fits", "the table of each spectrum's values", advice, figures)


def _choice(delivery: Delivery, summary: Summary) -> _Choice:
    made, method = {product.name for product in delivery.products}, _method(delivery)
    on_maps, stages = not delivery.path("spectra.fits").exists(), delivery.settings.stages
    if not summary.detected:
        limits = " The column pol_int_limit gives upper limits." * (not on_maps)
        advice = [f"No RM, since nothing was detected.{limits}"]
    elif not method:
        reason = _PAPER if "unet" in stages else "No stage of this run measures one with an error."
        advice = [f"No RM. {reason} Add the rmclean stage, or unet with its fast preset."]
    else:
        foreground, catalogue = "galactic_rm" in made, delivery.path("catalogue.fits").exists()
        choice = (
            _of_maps(method, summary, foreground) if on_maps else _of_spectra(method, summary, foreground, catalogue)
        )
        if "unet" in stages and method != "unet":  # the figures show the paper preset's RMs, not those to publish
            choice = replace(choice, advice=[*choice.advice, _PAPER], figures=())
        choice.advice.extend(["For a depolarisation model's RM and widths, quote qufit.fits."] * ("qufit" in stages))
        return choice
    if on_maps:
        return _Choice("snr.fits", "the map of the polarised S/N", advice, ())
    return _Choice("spectra.fits", "the table of each spectrum's values", advice, ("spectrum_1",))


def guide_to(delivery: Delivery, summary: Summary) -> Guide:
    """Returns the guide to a run whose products and figures are all written, and which found what `summary` says."""
    choice, prefix = _choice(delivery, summary), delivery.settings.prefix
    figures = (delivery.path(f"fig_{name}.png") for name in choice.figures)
    first = {"report.html": "the warnings and all the figures"} if delivery.settings.plots else {}
    first[choice.file] = choice.holds
    first |= {name: holds for name, holds in _FILES.items() if name not in first and delivery.path(name).exists()}
    if choice.file.startswith("pool_"):
        first["pool_flags.fits"] = first.pop("flags.fits")
    if summary.needs_moments:
        first.pop("catalogue.fits", None)  # a peak says little of diffuse or blended emission
    if not summary.detected:
        first = {name: holds for name, holds in first.items() if name in ("report.html", choice.file, "apertures.fits")}
    return Guide(
        prefix + choice.file,
        choice.holds,
        next((path.name for path in figures if path.exists()), ""),
        " ".join(choice.advice),
        {prefix + name: holds for name, holds in first.items()},
    )
