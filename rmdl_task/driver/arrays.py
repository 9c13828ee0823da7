"""The stages on arrays in memory."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ..analysis.batch import Pixels
from ..analysis.learned_stages import Models
from ..analysis.recipe import Recipe, Setup
from ..analysis.resolve import for_band
from ..errors import InputError
from ..faraday.band import MIN_CHANNELS, Band
from ..inputs.frequencies import check_frequencies
from ..networks.store import ModelStore
from ..outputs.products import planned_products
from ..parset.options import Settings
from .plan import stated_index

_CHUNK_VOXELS = 2**21


def _columns(values: ArrayLike, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """(channel, pixel), from a number, a value a channel, or a value a voxel. Masked values become NaN."""
    array = np.ma.filled(np.ma.asarray(values, np.float32), np.nan)
    if array.shape not in ((), shape[:1], shape):
        raise InputError(f"{name} has shape {array.shape}, but q has {shape}. The channel axis comes first.")
    return np.broadcast_to(array.T, shape[::-1]).T.reshape(shape[0], -1)


def analyse_arrays(
    freq_hz: ArrayLike, width_hz: ArrayLike | None, arrays: dict[str, ArrayLike | None], settings: Settings
) -> dict[str, np.ndarray]:
    freq, shape = np.asarray(freq_hz, float), np.shape(arrays["q"])  # type: ignore[arg-type]
    if shape[:1] != freq.shape or freq.ndim != 1 or np.shape(arrays["u"]) != shape:  # type: ignore[arg-type]
        raise InputError(
            f"q and u must have one shape, whose first axis has the {freq.size} channels of freq_hz; q has {shape}."
        )
    if 0 in shape:
        raise InputError(f"q has shape {shape}, so it holds no spectra.")
    check_frequencies(freq, "freq_hz")
    order = np.argsort(freq)
    given = {name: _columns(values, name, shape)[order] for name, values in arrays.items() if values is not None}
    sigma = np.where(given["noise"] > 0, given["noise"], np.float32(np.nan))
    used = np.isfinite(given["q"] + given["u"] + sigma).any(1)
    if used.sum() < MIN_CHANNELS:
        raise InputError(
            f"Only {used.sum()} channels have finite q and u and a noise above 0; at least {MIN_CHANNELS} are needed."
        )
    widths = Band.of(freq, width_hz).width_hz[order]
    band = Band.of(freq[order][used], widths[used], np.nanmedian(sigma[used], 1))
    pixels = Pixels(given["q"][used], given["u"][used], sigma[used])
    if "i" in given:
        pixels = replace(pixels, i=given["i"][used], sigma_i=given.get("i_noise", sigma)[used])
    if not isinstance(settings.galactic_rm, str):
        pixels = replace(
            pixels, foreground=np.outer([settings.galactic_rm, 0], np.ones(len(pixels))).astype(np.float32)
        )
    elif settings.galactic_rm != "none":
        raise InputError(
            f"galactic_rm = {settings.galactic_rm} needs sky positions, which arrays have not. Give a number in rad/m2."
        )

    settings = for_band(settings, band)
    store = ModelStore(settings, band)
    store.check()

    def sample(count: int, _as_in_paper: bool) -> Pixels:
        lit = Recipe(Setup(band, settings, Models({}))).detect(pixels).lit
        return pixels.take(np.random.default_rng(settings.seed).permutation(lit)[:count])

    recipe = Recipe(Setup(band, settings, Models(store.paths(sample), stated_index(settings))))
    starts = range(0, len(pixels), max(1, _CHUNK_VOXELS // len(band)))
    parts = [recipe(pixels.take(slice(start, start + starts.step))) for start in starts]
    found = {"phi": recipe.depths_radm2, "lambda0_sq": np.array(band.lambda0_sq_m2)}
    for product in planned_products(settings, pixels.i is not None, pixels.foreground is not None):
        planes = product.planes(len(recipe.depths_radm2))
        found[product.name] = np.concatenate([part.dense(product.name, *planes) for part in parts]).T.reshape(
            (*planes, *shape[1:])
        )
    if "unet" in settings.stages:
        for start, part in zip(starts, parts, strict=True):
            part.components["x"] += start
            part.components["ra"] = part.components["dec"] = np.nan
        found["unet_components"] = np.concatenate([part.components for part in parts])
    return found
