"""The report's maps of the sky."""

from dataclasses import replace

from ..maps import SECURE_SNR
from .atlas import Atlas, quietly
from .layers import Layer
from .saving import SHOWN_RMS, Gallery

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
_QUFIT_MAPS = ("qufit_p0", "qufit_sigma_rm", "qufit_model")


def _draw(gallery: Gallery, atlas: Atlas, name: str, layer: Layer | None, caption: str, vectors: bool = False) -> None:
    if layer:
        with gallery.attempt(name):
            figure = atlas.figure([layer], not vectors, vectors)
            gallery.save(name, figure, f"{caption} {atlas.notes(not vectors, vectors)}")


def _draw_field_and_rm(gallery: Gallery, atlas: Atlas, rm: str, ending: str = "") -> None:
    if atlas.grid.on_sky:
        name, words = ("stokes_i_mean", "Stokes I.") if "stokes_i_mean" in atlas.maps else ("snr", "Polarised S/N.")
        _draw(gallery, atlas, f"b_vectors{ending}", atlas.layer(name), words, vectors=True)
    caption, sigma = f"{'Residual RM' if 'residual' in rm else 'RM'} ({rm}).", atlas.stokes_i_sigma
    bright, secure = sigma is None or atlas["stokes_i_mean"] > _MASK_SIGMA * sigma, atlas["snr"] > SECURE_SNR
    # Diffuse Galactic emission may have no counterpart in Stokes I, and must not be masked away.
    if masked := sigma is not None and 2 * (bright & secure).sum() >= secure.sum():
        caption += f" Only pixels with Stokes I above {_MASK_SIGMA} sigma are shown."
    _draw(gallery, atlas, f"rm{ending}", atlas.layer(rm, bright if masked else True), caption)


def _draw_pair(gallery: Gallery, atlas: Atlas, name: str, titles: dict[str, str], caption: str, shared: bool) -> None:
    """Two products side by side. With `shared`, the colours of the second serve both."""
    left, right = titles
    if not (second := atlas.layer(right)):
        return
    first = (None if shared else atlas.layer(left)) or replace(second, values=atlas[left])
    layers = [replace(layer, title=title) for layer, title in zip((first, second), titles.values(), strict=True)]
    with gallery.attempt(name):
        gallery.save(name, atlas.figure(layers), f"{caption} {atlas.notes()}")


def _draw_moments(gallery: Gallery, atlas: Atlas) -> None:
    maps = atlas.maps
    for figure, (names, caption) in _MOMENTS.items():
        layers = [
            replace(layer, title=title)
            for name, title in zip(names, ("Zeroth moment", "First moment", "Second moment"), strict=True)
            if name in maps and (layer := atlas.layer(name))
        ]
        if layers:
            with gallery.attempt(figure):
                gallery.save(figure, atlas.figure(layers), f"{caption}: {', '.join(names)}. {atlas.notes()}")


def _draw_pooled(gallery: Gallery, atlas: Atlas) -> None:
    rm = "rm_residual" if "pool_rm_residual" in atlas.maps else "rm"
    for figure, product in (("pool_rm", rm), ("pool_frac_pol", "frac_pol")):
        if f"pool_{product}" in atlas.maps:
            titles = {f"unet_{product}": "Each pixel alone", f"pool_{product}": "Pooled"}
            caption = f"On the left, each pixel is measured alone (unet_{product}). "
            caption += f"On the right, faint pixels are measured with their neighbours (pool_{product})."
            _draw_pair(gallery, atlas, figure, titles, caption, shared=True)
    titles = {"pool_pol_int": "Pooled intensity", "pool_scale": "Resolution reached"}
    caption = "The pooled intensity (pool_pol_int), and the resolution of all pooled maps (pool_scale)."
    _draw_pair(gallery, atlas, "pool_scale", titles, caption, shared=False)


def _draw_qufit(gallery: Gallery, atlas: Atlas) -> None:
    names = [name if name in atlas.maps else "qufit_pol_int0" for name in _QUFIT_MAPS]
    if layers := [layer for name in names if (layer := atlas.layer(name))]:
        with gallery.attempt("qufit_maps"):
            caption = f"The likeliest QU model of each pixel: {', '.join(names)}. {atlas.notes()}"
            gallery.save("qufit_maps", atlas.figure(layers), caption)


def draw_maps(gallery: Gallery, atlas: Atlas, moments: bool = False) -> None:
    """Draws each of the report's maps that the run has the products for, and the Faraday moments if asked."""
    maps = atlas.maps
    with quietly():
        if moments:
            _draw_moments(gallery, atlas)
        if "pool_rm" in maps:
            _draw_pooled(gallery, atlas)
        if rm := next((name for name in (*SHOWN_RMS, "qufit_rm_mean") if name in maps), None):
            _draw_field_and_rm(gallery, atlas, rm)
            if close := atlas.close_up():
                pooled = rm.replace("unet", "pool")
                _draw_field_and_rm(gallery, close, pooled if pooled in maps else rm, "_close")
        if "qufit_model" in maps:
            _draw_qufit(gallery, atlas)
        for figure, name, caption in _OTHERS:
            if name in maps:
                _draw(gallery, atlas, figure, atlas.layer(name), caption)
