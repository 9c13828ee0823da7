"""A simulated POSSUM tile: compact sources behind diffuse emission, with leakage and an ionosphere."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from scipy import ndimage, sparse

from ..faraday.band import FWHM_PER_SIGMA, TYPICAL_INDEX
from ..faraday.simulate.sources import Sources, observe
from ..faraday.telescopes import POSSUM
from .mock_cubes import mock_header

BEAM_PIXELS, CHANNEL_NOISE_JY, GALACTIC_RADM2 = 4.0, 300e-6, 25.0  # the noise is POSSUM's 18 uJy over the band
BAND_NOISE_JY = CHANNEL_NOISE_JY / len(POSSUM) ** 0.5
_IONOSPHERE_RADM2 = np.linspace(-1.0, -4.0, 16)  # in the course of the observation
_DIFFUSE_SNR, _DIFFUSE_RADM2, _DIFFUSE_PIXELS = 10.0, 5.0, 60.0
_EDGE_LEAKAGE = 0.01
_NOISE_MARGIN_PIXELS = 1000  # each plane's noise is cut at random from one that is this much larger


@dataclass(frozen=True)
class SurveySources:
    """The truth, with a value for each source. Fluxes are at the band's reference frequency."""

    x: np.ndarray
    y: np.ndarray
    total_jy: np.ndarray
    polarised_jy: np.ndarray
    rm_radm2: np.ndarray
    angle_rad: np.ndarray
    index: np.ndarray

    @classmethod
    def draw(cls, rng: np.random.Generator, count: int, size: int, width: int | None = None) -> "SurveySources":
        """Scatters sources at random over a square, or a strip of this `width`, in pixels.

        A quarter are not polarised.
        """
        x, y = rng.random((2, count)) * [[(width or size) - 1], [size - 1]]
        total_jy = 10 ** rng.uniform(-2.5, -1, count)
        fraction = (rng.random(count) > 0.25) * rng.uniform(0.01, 0.08, count)
        rm = GALACTIC_RADM2 + 30 * (x / size - 0.5) + rng.normal(0, 7, count)
        index = rng.normal(TYPICAL_INDEX, 0.2, count)
        return cls(x, y, total_jy, fraction * total_jy, rm, rng.uniform(0, np.pi, count), index)

    def beams(self, size: int) -> sparse.csr_array:
        """Returns the image of each source with a peak of 1, as (pixel, source), on a square of this side."""
        reach = int(2.5 * BEAM_PIXELS)
        dy, dx = np.indices((2 * reach + 1,) * 2).reshape(2, -1, 1) - reach
        y, x = self.y.round().astype(int) + dy, self.x.round().astype(int) + dx
        values = 16.0 ** -(((x - self.x) ** 2 + (y - self.y) ** 2) / BEAM_PIXELS**2)
        inside = (np.minimum(x, y) >= 0) & (np.maximum(x, y) < size)
        places = (y * size + x)[inside], np.nonzero(inside)[1]
        return sparse.csr_array((values[inside], places), (size * size, len(self.x)), np.float32)


def _leakage(x: np.ndarray, y: np.ndarray, size: int) -> np.ndarray:
    """The clover leaf of a dish, which grows with the square of the distance from the centre."""
    return (_EDGE_LEAKAGE * (2 * (x + 1j * y) / size - (1 + 1j)) ** 2).astype(np.complex64)


def _planes(
    sources: SurveySources, theta: np.ndarray, size: int, rng: np.random.Generator
) -> Iterator[list[np.ndarray]]:
    """Yields the planes (y, x) of I, Q and U of each channel, in Jy/beam."""
    flux, rm, angle = (torch.tensor(part[None]) for part in (sources.polarised_jy, sources.rm_radm2, sources.angle_rad))
    spectra = observe(POSSUM, Sources(flux, rm, angle, 0 * rm, torch.tensor(sources.index)))
    beams, (y, x) = sources.beams(size), np.indices((size, size), np.float32)
    leakage, turn = _leakage(x, y, size), np.sin(x / _DIFFUSE_PIXELS) + np.cos(y / _DIFFUSE_PIXELS)
    diffuse = (_DIFFUSE_SNR * BAND_NOISE_JY * np.exp(0.5j * turn)).astype(np.complex64)
    white = rng.standard_normal((size + _NOISE_MARGIN_PIXELS,) * 2, np.float32)
    noise = ndimage.gaussian_filter(white, BEAM_PIXELS / FWHM_PER_SIGMA / 2**0.5, mode="wrap")
    noise *= CHANNEL_NOISE_JY / noise.std()
    for channel, (hz, lambda_sq_m2) in enumerate(zip(POSSUM.freq_hz, POSSUM.lambda_sq_m2, strict=True)):
        total = beams @ (sources.total_jy * (hz / POSSUM.reference_hz) ** sources.index).astype(np.float32)
        compact = beams @ (theta[channel] * spectra[channel].numpy()).astype(np.complex64)
        behind = diffuse * np.complex64(theta[channel] * np.exp(2j * _DIFFUSE_RADM2 * lambda_sq_m2))
        total = total.reshape(size, size)
        seen = compact.reshape(size, size) + behind + leakage * total
        corners = rng.integers(_NOISE_MARGIN_PIXELS, size=(3, 2))
        yield [
            plane + noise[row : row + size, column : column + size]
            for plane, (row, column) in zip((total, seen.real, seen.imag), corners, strict=True)
        ]


def _write_leakage(folder: Path, wcs: WCS, size: int, step: int = 8) -> None:
    coarse, nodes = wcs.deepcopy(), step * np.arange(size // step + 2)
    coarse.wcs.crpix, coarse.wcs.cdelt = (wcs.wcs.crpix - 1) / step + 1, wcs.wcs.cdelt * step
    share = _leakage(nodes, nodes[:, None], size)
    for stokes, values in (("q", share.real), ("u", share.imag)):
        fits.writeto(folder / f"leakage_{stokes}.fits", values, coarse.to_header(), overwrite=True)


def write_tile(
    folder: Path,
    sources: SurveySources,
    size: int,
    rng: np.random.Generator,
    theta: np.ndarray | None = None,
    first_column: int = 0,
) -> tuple[dict[str, Path], WCS]:
    """Writes the cubes, a plane at a time, and their source list. Returns the keys that name them, and their WCS.

    `theta` (channel) is the ionosphere, if there is one. The tile starts at `first_column` of the sources' pixels.
    """
    on_tile = np.abs(sources.x - first_column - (size - 1) / 2) < size / 2
    shifted = replace(sources, x=sources.x - first_column)
    sources = SurveySources(**{name: values[on_tile] for name, values in vars(shifted).items()})
    theta, shape = np.ones(len(POSSUM)) if theta is None else theta, (size, size, len(POSSUM), 1)
    keys = {f"stokes_{stokes}": folder / f"possum_tile_{stokes}.fits" for stokes in "iqu"}
    with ExitStack() as stack:
        streams = []
        for stokes, path in zip("IQU", keys.values(), strict=True):
            header = fits.Header({"SIMPLE": True, "BITPIX": -32, "NAXIS": 4})
            header.update({f"NAXIS{axis}": length for axis, length in enumerate(shape, 1)})
            path.unlink(missing_ok=True)
            header += mock_header(POSSUM, stokes, (size, size), BEAM_PIXELS)
            header["CRPIX1"] -= first_column
            streams.append(stack.enter_context(fits.StreamingHDU(str(path), header)))
        for planes in _planes(sources, theta, size, rng):
            for stream, plane in zip(streams, planes, strict=True):
                stream.write(plane)
    wcs = WCS(header).celestial
    where, names = wcs.pixel_to_world(sources.x, sources.y).icrs, [f"component_{n}a" for n in range(len(sources.x))]
    listed = Table({"component_id": names, "ra_deg_cont": where.ra.deg, "dec_deg_cont": where.dec.deg})
    listed.write(folder / "selavy.components.xml", format="votable", overwrite=True)
    return keys | {"sources": folder / "selavy.components.xml"}, wcs


def write_survey(folder: Path, sources: SurveySources, size: int, rng: np.random.Generator) -> dict[str, Path]:
    """Writes the files that parsets/possum.in names. Returns the parset keys that name them."""
    theta = np.exp(2j * np.outer(POSSUM.lambda_sq_m2, _IONOSPHERE_RADM2)).mean(1)
    keys, wcs = write_tile(folder, sources, size, rng, theta)
    _write_leakage(folder, wcs, size)
    np.savetxt(folder / "frion_prediction.txt", np.c_[POSSUM.freq_hz, theta.real, theta.imag])
    others = {"ionosphere": "frion_prediction.txt"}
    others |= {key: f"{key}.fits" for key in ("leakage_q", "leakage_u")}
    return keys | {key: folder / name for key, name in others.items()}
