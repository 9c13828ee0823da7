"""The report's maps of the sky."""

from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from .atlas import SECURE_SNR, Atlas, quietly
from .layers import Layer
from .saving import SHOWN_RMS, Gallery, new_figure

_MASK_SIGMA = 3  # in Stokes I, as in Gustafsson et al. (2024)
_OTHERS = (
    ("frac_pol", "unet_frac_pol", "Fractional polarisation of the brightest component."),
    ("complexity", "cnn_p_complex", "Probability that the spectrum is Faraday-complex."),
    ("width", "unet_fwhm", "Width in Faraday depth of the brightest component."),
)
_MOMENTS = {
    "moments": (("unet_pol_int_total", "unet_rm_mean", "unet_rm_dispersion"), "The moments of all components"),
    "rmclean_moments": (
        ("rmclean_m0", "rmclean_m1", "rmclean_m2"),
        "The moments of RMCLEAN's spectrum, whose second includes the width of the RMSF",
    ),
}
_DIFFUSE_SHARE, _COUNTED_SIDE = 0.25, 300
# Inches: a map's side, and the room to its left, below, to its right and above, for labels and a colour bar.
_SIDE, _LEFT, _BELOW, _RIGHT, _ABOVE = 4.4, 1.15, 0.65, 1.15, 0.35


def _draw(gallery: Gallery, atlas: Atlas, name: str, layer: Layer | None, caption: str, vectors: bool = False) -> None:
    if layer:
        with gallery.attempt(name):
            figure = atlas.panel(layer, None, not vectors, vectors)
            gallery.save(name, figure, f"{caption} {atlas.notes(not vectors, vectors)}")


def _draw_field_and_rm(gallery: Gallery, atlas: Atlas, rm: str, ending: str = "") -> None:
    if atlas.grid.on_sky:
        name, words = ("stokes_i_mean", "Stokes I.") if "stokes_i_mean" in atlas.maps else ("snr", "Polarised S/N.")
        _draw(gallery, atlas, f"b_vectors{ending}", atlas.layer(name), words, vectors=True)
    caption, sigma = f"{'Residual RM' if 'residual' in rm else 'RM'} ({rm}).", atlas.stokes_i_sigma
    caption += f" Only pixels with Stokes I above {_MASK_SIGMA} sigma are shown." * (sigma is not None)
    layer = atlas.layer(rm, sigma is None or atlas["stokes_i_mean"] > _MASK_SIGMA * sigma)
    _draw(gallery, atlas, f"rm{ending}", layer, caption)


def _side_by_side(atlas: Atlas, layers: list[Layer]) -> Figure:
    width, height = len(layers) * (_LEFT + _SIDE + _RIGHT), _BELOW + _SIDE + _ABOVE
    figure = new_figure(width, height, layout=None)
    for column, layer in enumerate(layers):
        place = [column / len(layers) + _LEFT / width, _BELOW / height, _SIDE / width, _SIDE / height]
        atlas.panel(layer, (figure, place))
    return figure


def _draw_pair(gallery: Gallery, atlas: Atlas, name: str, titles: dict[str, str], caption: str, shared: bool) -> None:
    """Two products side by side. With `shared`, the colours of the second serve both."""
    left, right = titles
    if not (second := atlas.layer(right)):
        return
    first = (None if shared else atlas.layer(left)) or replace(second, values=atlas[left])
    layers = [replace(layer, title=title) for layer, title in zip((first, second), titles.values(), strict=True)]
    with gallery.attempt(name):
        gallery.save(name, _side_by_side(atlas, layers), f"{caption} {atlas.notes()}")


def _draw_moments(gallery: Gallery, atlas: Atlas) -> None:
    """Where emission covers much of the field, or often has several components, the brightest one says too little."""
    maps, snr = atlas.maps, atlas.maps.overview("snr", _COUNTED_SIDE)
    several = maps.overview("unet_n_components", _COUNTED_SIDE) > 1 if "unet_n_components" in maps else np.zeros(1)
    secure = np.count_nonzero(snr > SECURE_SNR)
    if secure <= _DIFFUSE_SHARE * np.isfinite(snr).sum() and several.sum() <= _DIFFUSE_SHARE * secure:
        return
    for figure, (names, caption) in _MOMENTS.items():
        layers = [
            replace(layer, title=title)
            for name, title in zip(names, ("Zeroth moment", "First moment", "Second moment"), strict=True)
            if name in maps and (layer := atlas.layer(name))
        ]
        if layers:
            with gallery.attempt(figure):
                gallery.save(figure, _side_by_side(atlas, layers), f"{caption}: {', '.join(names)}. {atlas.notes()}")


def _draw_pooled(gallery: Gallery, atlas: Atlas) -> None:
    rm = "rm_residual" if "pool_rm_residual" in atlas.maps else "rm"
    for figure, product in (("pool_rm", rm), ("pool_frac_pol", "frac_pol")):
        if f"pool_{product}" in atlas.maps:
            titles = {f"unet_{product}": "Each pixel alone", f"pool_{product}": "Pooled"}
            caption = f"unet_{product}, and pool_{product}, in which faint pixels are measured with their neighbours."
            _draw_pair(gallery, atlas, figure, titles, caption, shared=True)
    titles = {"pool_pol_int": "Pooled intensity", "pool_scale": "Resolution reached"}
    caption = "pool_pol_int, and the resolution of all pooled maps, pool_scale."
    _draw_pair(gallery, atlas, "pool_scale", titles, caption, shared=False)


def draw_maps(gallery: Gallery, atlas: Atlas) -> None:
    maps = atlas.maps
    with quietly():
        _draw_moments(gallery, atlas)
        if "pool_rm" in maps:
            _draw_pooled(gallery, atlas)
        if rm := next((name for name in SHOWN_RMS if name in maps), None):
            _draw_field_and_rm(gallery, atlas, rm)
            if close := atlas.close_up():
                pooled = rm.replace("unet", "pool")
                _draw_field_and_rm(gallery, close, pooled if pooled in maps else rm, "_close")
        for figure, name, caption in _OTHERS:
            if name in maps:
                _draw(gallery, atlas, figure, atlas.layer(name), caption)
