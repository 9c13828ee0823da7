"""The page of one listed source: its surroundings with the neighbours and the ring, its Stokes I, and its values."""

import numpy as np
from matplotlib.axes import Axes

from ...faraday.band import FWHM_PER_SIGMA, SPEED_OF_LIGHT_M_S
from ...faraday.flags import Flag
from ...imaging.extraction.spectra import Extracted
from ...inputs.source_list.extraction import extract
from ...inputs.source_list.listed import ListedSources
from ...inputs.source_list.source import ListSource
from ...inputs.spectrum import Spectrum
from ..summary import with_error
from .saving import DIRTY, RMCLEAN, UNET, Gallery, flux_scale, new_figure

_CUTOUT_SIDE = 64  # samples, at most
_LISTED, _UNLISTED = "#009e73", "#cc79a7"
# The text and the column of each line, with its scale. Those that a source lacks are left out.
_LINES = (
    ("S/N", "snr", 1),
    ("RM, rad/m2", "unet_rm", 1),
    ("Galactic RM", "galactic_rm", 1),
    ("Residual RM", "unet_rm_residual", 1),
    ("RMCLEAN's RM", "phiPeakPIfit_rm2", 1),
    ("Angle, deg", "unet_pol_angle", 1),
    ("Fraction, %", "unet_frac_pol", 100),
    ("Fraction under, %", "frac_pol_limit", 100),
    ("Index of Stokes I", "stokes_i_index", 1),
    ("Components", "unet_n_components", 1),
    ("P(complex)", "cnn_p_complex", 1),
    ("Leakage removed, %", "leakage_removed", 100),
    ("Errors widened by", "confusion", 1),
    ("Total / peak flux", "area_ratio", 1),
    ("Neighbours fitted", "neighbours", 1),
    ("  not in the list", "unlisted_neighbours", 1),
)


def _cutouts(listed: ListedSources, row: int, rm_radm2: float) -> tuple[dict[str, np.ndarray], list[float]]:
    """Band averages of the uncorrected cubes, by their titles; and their extent in pixels."""
    observation, reach = listed.observation, int(1.25 * np.abs(listed.aperture.places).max())
    step = 1 + 2 * reach // _CUTOUT_SIDE
    xs, ys = (
        slice(max(0, round(middle) - reach), min(length, round(middle) + reach + 1), step)
        for middle, length in zip(listed.pixel[row], observation.grid.shape[::-1], strict=True)
    )
    q, u = observation.read(ys, xs)
    turn = np.exp(-2j * rm_radm2 * (SPEED_OF_LIGHT_M_S / observation.freq_hz) ** 2).astype(np.complex64)
    cubes = {"Stokes I": observation.stacks["I"].read(ys, xs)} if "I" in observation.stacks else {}
    found = {title: np.ma.masked_invalid(cube).mean(0) for title, cube in cubes.items()}
    found[f"|F| at RM {rm_radm2:.0f}"] = np.abs(np.ma.masked_invalid((q + 1j * u) * turn[:, None, None]).mean(0))
    edges = [(part.start - step / 2, range(part.stop)[part][-1] + step / 2) for part in (xs, ys)]
    return found, [*edges[0], *edges[1]]


def _draw_cutout(
    axes: Axes, image: np.ndarray, extent: list[float], listed: ListedSources, row: int, found: Extracted
) -> None:
    low, high = np.percentile(np.ma.compressed(image), [2, 95]) if np.ma.count(image) else (0, 1)
    # Linear in the background and logarithmic above it, so that a bright blend still shows its parts.
    scaled = np.arcsinh((image - low) / ((high - low) / 4 or 1))
    axes.imshow(scaled, origin="lower", extent=tuple(extent), cmap="gray_r", vmin=0)  # type: ignore[arg-type]
    aperture = listed.aperture
    probes, used = listed.pixel[row] + aperture.places[aperture.probes], found.used[aperture.probes]
    axes.plot(*probes[used].T, ".", color=UNET, ms=4)
    axes.plot(*probes[~used].T, "x", color=RMCLEAN, ms=3)
    axes.plot(*listed.pixel.T, "+", color=_LISTED, ms=6)
    to_beams = aperture.sky_to_beams @ listed.observation.grid.east_north_deg(*listed.pixel[row])
    turn_rad = np.linspace(0, 2 * np.pi, 60)
    for one in found.gaussians:
        # Its half-power contour in the common beam.
        axes_beams = np.linalg.cholesky(np.eye(2) + FWHM_PER_SIGMA**2 * one["shape"][[[0, 1], [1, 2]]]) / 2
        outline = one["centre"][:, None] + axes_beams @ [np.cos(turn_rad), np.sin(turn_rad)]
        style, colour = ("--", _UNLISTED) if one["unlisted"] else ("-", _LISTED)
        axes.plot(*listed.pixel[row, :, None] + np.linalg.solve(to_beams, outline), style, color=colour, lw=1.3)
    axes.set(xlim=extent[:2], ylim=extent[2:], xlabel="x (pixel)", ylabel="y (pixel)")


def _draw_total(axes: Axes, spectrum: Spectrum, unit: str) -> None:
    q, u, sigma, total, _ = spectrum.values
    factor, unit = flux_scale(float(np.nanmax(np.abs(spectrum.values))), unit)
    curves = (total, "black", "Stokes I"), (np.hypot(q, u), UNET, "|Q + iU|"), (sigma, DIRTY, "noise")
    for values, colour, name in curves:
        if np.isfinite(values).any():
            axes.plot(spectrum.freq_hz / 1e6, factor * values, ".", ms=3, color=colour, label=name)
    axes.set(xlabel="Frequency (MHz)", ylabel=f"Flux density ({unit})" if unit else "Flux density", yscale="log")
    axes.legend(frameon=False, fontsize=8, ncols=3, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)


def _text(values: dict) -> str:
    lines = []
    for words, name, scale in _LINES:
        if np.isfinite(value := scale * values.get(name, np.nan)):
            error = scale * values.get("dPhiPeakPIfit_rm2" if name.startswith("phi") else f"{name}_err", np.nan)
            lines.append(f"{words:<20}{with_error(value, error) or f'{value:.4g}'}")
    return "\n".join([*lines, *(f"{'Flag':<20}{flag.name}" for flag in Flag(int(values["flags"])))])


def draw_source(gallery: Gallery, name: str, source: ListSource, row: int, values: dict) -> None:
    """Draws the page of one source, if it has data. `values` are those of its `row` in spectra.fits."""
    listed, spectrum = source.listed, source.spectra[row]
    if not np.isfinite(values["snr"]):
        return
    rms = [values.get(key, np.nan) for key in ("unet_rm", "phiPeakPIfit_rm2", "FDF_peakRM")]
    # Of joined bands only the first is shown as images, and a source may lie outside that one.
    images, extent = (
        _cutouts(listed, row, float(next(filter(np.isfinite, rms), 0.0))) if listed.wanted[row] else ({}, [])
    )
    extracted = extract(listed.group(np.array([row])))[0] if images else None
    figure, top = new_figure(10.5, 6.6), [*images, "text"]
    panels = figure.subplot_mosaic([top, ["spectrum"] * len(top)], height_ratios=[1.25, 1])  # type: ignore[list-item]
    for title, image in images.items():
        assert extracted is not None
        _draw_cutout(panels[title], image, extent, listed, row, extracted)
        panels[title].set_title(title, fontsize=10)
    panels["text"].text(0.04, 1, _text(values), family="monospace", size=9, va="top")
    panels["text"].set_axis_off()
    _draw_total(panels["spectrum"], spectrum, source.unit)
    title = f"{spectrum.name}, ICRS {listed.positions[row].to_string('hmsdms', precision=1)}"
    figure.suptitle(title, parse_math=False)
    cubes = "the cubes of the first band" if spectrum.receiver.any() else "the cubes"
    caption = (
        f"{cubes} before any correction, and the corrected spectrum. Plus signs are listed sources. Ellipses are "
        "those that were fitted together, at half power; dashed ones are not in the list. Dots gave the background "
        "and the noise; crosses were left out."
    )
    gallery.save(name, figure, f"{spectrum.name}: {caption if images else 'the corrected spectrum.'}")
