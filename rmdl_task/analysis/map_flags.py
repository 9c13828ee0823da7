"""The flags that a pixel gets from its surroundings, once the stages on spectra have made their maps."""

from collections.abc import Iterator

import numpy as np

from ..faraday.flags import FLAG_DTYPE, Flag
from ..imaging import doubts
from ..imaging.blocks import Block, blocks_of
from .images import Images, ProductMaps
from .setup import Setup

_SIDE_SAMPLES, _SIDE_PIXELS = 400, 1200  # of a block, which then takes under half of the least memory limit


def map_flags(setup: Setup, images: Images, maps: ProductMaps) -> Iterator[tuple[Block, np.ndarray]]:
    """Finds the pixels that gain the flag `RESIDUALS` or `UNCLEANED`. A second pass changes nothing.

    Args:
        setup: The band, the search range and the detection threshold.
        images: The field's shape and beam.
        maps: The maps that the stages on spectra have made.

    Returns:
        Each block in which a flag is gained, with its new `flags` map (y, x).
    """
    has_stokes_i, shape = "stokes_i_mean" in maps, images.box.shape
    if not (has_stokes_i or images.may_be_uncleaned):
        return
    step = max(1, int(images.beam_pixels / 2))
    beam, samples = images.beam_pixels / step, (-(-shape[0] // step), -(-shape[1] // step))
    raised_snr = setup.band.false_alarm_snr(setup.phi_max_radm2, doubts.RAISED_RATE)
    for block in blocks_of(samples, min(_SIDE_SAMPLES, _SIDE_PIXELS // step)):
        pixels = block.scaled((step, step), shape)
        snr = maps.read("snr", *pixels)
        if not (detected := snr >= setup.threshold).any():
            continue
        outer, inner = block.padded([int(doubts.REACH_BEAMS * beam) + 1] * 2, samples)

        def read(name: str, around: Block = outer.scaled((step, step), shape)) -> np.ndarray:  # noqa: B008
            return maps.read(name, *around)[::step, ::step].copy()

        sampled, new_flags = read("snr"), np.zeros(outer.shape, FLAG_DTYPE)
        if has_stokes_i:
            detected_samples = np.flatnonzero(sampled >= setup.threshold)
            phase, phasor = np.zeros(len(detected_samples), np.float32), np.zeros(outer.shape, np.complex64)
            if "unet_rm" in maps:
                angle_deg, rm = (read(name).take(detected_samples) for name in ("unet_pol_angle", "unet_rm"))
                phase = 2 * (np.radians(angle_deg) + rm * setup.band.lambda0_sq_m2)
            phasor.put(detected_samples, np.nan_to_num(np.cos(phase) + 1j * np.sin(phase)))
            sampled_maps = sampled, read("noise"), read("stokes_i_mean"), phasor
            new_flags[doubts.among_residuals(*sampled_maps, raised_snr, beam)] |= Flag.RESIDUALS
        if images.may_be_uncleaned:
            new_flags[doubts.extended_and_faint(sampled, raised_snr, len(setup.band), beam)] |= Flag.UNCLEANED
        if not new_flags.any():
            continue
        y, x = np.nonzero(detected)
        nearest = (
            np.minimum((at + step // 2) // step + part.start, length - 1)
            for at, part, length in zip((y, x), inner, outer.shape, strict=True)
        )
        if (gained := new_flags[*nearest]).any():
            flags = maps.read("flags", *pixels).astype(FLAG_DTYPE)
            flags[y, x] |= gained
            yield pixels, flags
