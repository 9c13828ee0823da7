"""Figures of many sources together: the RM grid on the sky, and the two charts that show its faults."""

from typing import Any

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.wcs import WCS
from matplotlib.axes import Axes

from ...faraday.flags import Flag
from ...imaging.positions import mean_direction_deg
from ..maps import SECURE_SNR
from .layers import layer_of
from .layout import add_colour_bar
from .saving import DEPTH_LABEL, DIRTY, HOURS_MINUTES_SECONDS, RMCLEAN, SHOWN_RMS, UNET, Gallery, is_crowded, new_figure

Columns = dict[str, np.ndarray]
_MIN_SOURCES = 3
_FLAT_SKY_DEG = 40.0  # from the centre; a wider grid is drawn on the whole sky
_DOUBTFUL = Flag.EDGE | Flag.BLENDED | Flag.LEAKAGE | Flag.BEYOND_RANGE | Flag.AMBIGUOUS_RM
_DOUBTFUL |= Flag.POOR_FIT | Flag.UNPHYSICAL | Flag.FEW_CHANNELS | Flag.RESIDUALS
_BINS = 6


def _first(values: Columns, *names: str) -> str:
    return next(name for name in names if name in values)


def _size(count: int) -> float:
    """Of a marker, in points squared, so that they about fill a panel."""
    return float(np.clip(12_000 / max(count, 1), 2, 60))


def _mean_position(where: SkyCoord) -> SkyCoord:
    return SkyCoord(*mean_direction_deg(where.cartesian.xyz.value.T), unit="deg")


def _draw_sky(gallery: Gallery, where: SkyCoord, name: str, rm: np.ndarray, secure: np.ndarray) -> None:
    centre, wcs = _mean_position(where), WCS(naxis=2)
    flat = centre.separation(where).deg.max() < _FLAT_SKY_DEG
    wcs.wcs.ctype = ["RA---ZEA", "DEC--ZEA"] if flat else ["RA---AIT", "DEC--AIT"]
    wcs.wcs.crval, wcs.wcs.cdelt = [centre.ra.deg, centre.dec.deg * flat], [-1, 1]
    (x, y), found = wcs.world_to_pixel(where), np.isfinite(rm)
    figure = new_figure(7, 6)
    axes = figure.add_subplot(projection=wcs)
    axes.scatter(x[~found], y[~found], _size(len(x)) / 4, DIRTY, marker="x", linewidths=0.5, rasterized=is_crowded(x))
    if found.any():
        layer = layer_of(name, rm, secure, "", None, "")
        style = {"cmap": layer.colours, "norm": layer.norm, "edgecolors": "#444444", "linewidths": 0.3}
        dots = axes.scatter(x[found], y[found], _size(len(x)), rm[found], rasterized=is_crowded(x), **style)  # type: ignore[arg-type]
        add_colour_bar(axes, dots, layer.label, extend=layer.clipped)
    axes.coords[0].set_separator(HOURS_MINUTES_SECONDS)  # type: ignore[attr-defined]
    axes.set_aspect("equal", "datalim")
    axes.grid(color=DIRTY, linestyle=":", linewidth=0.5)
    axes.set_xlabel("Right ascension (ICRS)")
    axes.set_ylabel("Declination (ICRS)")
    gallery.save("grid", figure, f"The RM grid ({name}). Crosses are the sources without an RM.")


def _draw_against_snr(gallery: Gallery, values: Columns, rm: np.ndarray, error: np.ndarray, label: str) -> None:
    figure, doubtful = new_figure(7, 4.5), values["flags"] & _DOUBTFUL > 0
    axes = figure.subplots()
    for chosen, colour, name in ((~doubtful, UNET, "sound"), (doubtful, RMCLEAN, "in doubt")):
        if (chosen := chosen & np.isfinite(rm)).any():
            style = {"fmt": "o", "ms": 0.5 * _size(len(rm)) ** 0.5, "elinewidth": 0.5, "rasterized": is_crowded(rm)}
            axes.errorbar(values["snr"][chosen], rm[chosen], error[chosen], color=colour, label=name, **style)  # type: ignore[arg-type]
    axes.axvline(float(np.nanmedian(values["threshold"])), color=DIRTY, ls="--", lw=0.8, label="threshold")
    axes.set(xscale="log", xlabel="Polarised S/N", ylabel=label)
    figure.legend(frameon=False, loc="upper center", ncols=3, fontsize=8)
    gallery.save(
        "rm_snr",
        figure,
        "RM against S/N. False detections scatter over the whole range, near the threshold. "
        "In doubt are those with a flag that bears on the RM, such as EDGE, BLENDED or LEAKAGE.",
    )


def _draw_medians(axes: Axes, distance_deg: np.ndarray, percent: np.ndarray) -> None:
    known = np.flatnonzero(np.isfinite(percent))
    if len(known) >= 5 * _BINS:
        bins = np.array_split(known[np.argsort(distance_deg[known])], _BINS)
        medians = [[np.median(column[rows]) for rows in bins] for column in (distance_deg, percent)]
        axes.plot(*medians, "k-", label="median of the detections")


def _draw_against_distance(gallery: Gallery, values: Columns, distance_deg: np.ndarray, found: np.ndarray) -> None:
    if "unet_frac_pol" in values:
        fraction = values["unet_frac_pol"]
    else:
        fraction = values["ampPeakPIfitEff"] / np.where(values["stokes_i_mean"] > 0, values["stokes_i_mean"], np.nan)
    percent, limits = 100 * np.where(found, fraction, np.nan), 100 * values["frac_pol_limit"]
    if not (percent > 0).any() and not (limits > 0).any():
        return
    figure, size, leaks = new_figure(7, 4.5), _size(len(found)) / 3, values["flags"] & Flag.LEAKAGE > 0
    axes, style = figure.subplots(), dict[str, Any](linewidths=0, rasterized=is_crowded(found))
    axes.scatter(distance_deg, limits, size, DIRTY, marker="v", label="upper limits", **style)
    for chosen, colour, name in ((~leaks, UNET, "detections"), (leaks, RMCLEAN, "detections flagged LEAKAGE")):
        if chosen.any():
            axes.scatter(distance_deg[chosen], percent[chosen], size, colour, label=name, **style)
    if "leakage_removed" in values:
        removed = 100 * values["leakage_removed"]
        axes.scatter(distance_deg, removed, size / 3, "#009e73", label="leakage removed", **style)
    _draw_medians(axes, distance_deg, percent)
    axes.set(yscale="log", xlabel="Distance from the field centre (deg)", ylabel="Polarised fraction (%)")
    figure.legend(frameon=False, loc="upper center", ncols=3, fontsize=8)
    gallery.save(
        "frac_pol_radius",
        figure,
        "Fraction against distance from the field centre. Leakage that is left shows as a floor of detections, "
        "which rises outwards.",
    )


def draw_grid(gallery: Gallery, values: Columns) -> None:
    """Draws a grid's figures from the columns (row) of spectra.fits, of a run that has RMs."""
    shown = np.isfinite(values["snr"])
    # Repeats are left out, unless the table is one source that was observed many times.
    if "primary" in values and (shown & values["primary"]).sum() >= _MIN_SOURCES:
        shown &= values["primary"]
    if shown.sum() < _MIN_SOURCES:
        return
    values = {name: column[shown] for name, column in values.items()}
    name = _first(values, *SHOWN_RMS)
    rm, error = values[name], values[_first(values, "unet_rm_err", "dPhiPeakPIfit_rm2")]
    label = f"{'Residual RM' if name.endswith('residual') else 'RM'} ({DEPTH_LABEL})"
    on_sky = np.isfinite(values["ra"] + values["dec"]).all() and np.ptp(values["ra"]) + np.ptp(values["dec"]) > 0
    where = SkyCoord(values["ra"], values["dec"], unit="deg")
    if on_sky:
        with gallery.attempt("grid"):
            _draw_sky(gallery, where, name, rm, values["snr"] > SECURE_SNR)
    if np.isfinite(rm).any():
        with gallery.attempt("rm_snr"):
            _draw_against_snr(gallery, values, rm, error, label)
    if on_sky and "frac_pol_limit" in values:
        with gallery.attempt("frac_pol_radius"):
            distance_deg = values["beamdist"] if "beamdist" in values else _mean_position(where).separation(where).deg
            _draw_against_distance(gallery, values, distance_deg, np.isfinite(rm))
