"""The files on which speed is measured. Each function writes into the current folder, and returns the parset's keys."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import torch
from astropy.io import fits
from polarised_spectra import polarised_spectra

from rmdl_task.faraday.simulate.sources import Draw
from rmdl_task.tools.mock_cubes import mock_header

SIGMA_JY = 15e-6
_SPACING_PIXELS = 32  # of the sources
_VOXELS_AT_ONCE = 2**20


def _sources(band, count):
    """Q, U and I, each (channel, source) in units of the noise, which they include."""
    draw, sizes = Draw(0, torch.device("cpu")), np.diff(np.r_[0 : count : _VOXELS_AT_ONCE // len(band), count])
    parts = [polarised_spectra(band, int(size), draw)[0].numpy() for size in sizes]
    values = np.concatenate([np.zeros((len(band), 0), np.complex64), *parts], 1)
    total = 5 * np.abs(values).mean(0) * (band.freq_hz[:, None] / band.reference_hz).astype(np.float32) ** -0.7
    return {"Q": values.real, "U": values.imag, "I": total + draw.noise(len(band), count).real.numpy()}


def write_field(band, side, source_share=0.1):
    """Cubes of Q, U and I in which round sources cover `source_share` of the pixels, and freq.txt."""
    y, x = np.indices((side, side)) % _SPACING_PIXELS - (_SPACING_PIXELS - 1) / 2
    distance = np.hypot(x + 0.1, y + 0.2)  # off centre, so that few pixels are equally far
    has_source, rng = distance < np.quantile(distance, source_share) + (source_share == 1), np.random.default_rng(0)
    for stokes, values in _sources(band, int(has_source.sum())).items():
        cube = rng.standard_normal((1, len(band), side, side), np.float32)
        cube[0][:, has_source] = values
        cube *= SIGMA_JY
        header = mock_header(band, stokes, cube.shape)
        header["CTYPE3"] = "FREQ"  # RM-Tools cannot find Obit's axis
        fits.writeto(f"{stokes}.fits", cube, header, overwrite=True)
    np.savetxt("freq.txt", band.freq_hz)
    return _keys("{}.fits")


def _keys(pattern):
    return {f"stokes_{stokes.lower()}": pattern.format(stokes) for stokes in "QUI"}


def as_gzip():
    """The field that is there, compressed whole."""
    for stokes in "QUI":
        with Path(f"{stokes}.fits").open("rb") as plain, gzip.open(f"{stokes}.fits.gz", "wb", 1) as packed:
            shutil.copyfileobj(plain, packed)
    return _keys("{}.fits.gz")


def as_tiles():
    """The field that is there, compressed row by row as fpack does."""
    for stokes in "QUI":
        fits.CompImageHDU(*fits.getdata(f"{stokes}.fits", header=True)).writeto(f"{stokes}.fits.fz", overwrite=True)
    return _keys("{}.fits.fz")


def as_channel_files():
    """The field that is there, with a file for each channel as WSClean writes them."""
    for stokes in "QUI":
        cube, header = fits.getdata(f"{stokes}.fits", header=True)
        for channel, freq_hz in enumerate(np.loadtxt("freq.txt")):
            header["CRVAL3"] = freq_hz
            fits.writeto(f"field-{channel:04}-{stokes}.fits", cube[:, channel, None], header, overwrite=True)
    return _keys("field-*-{}.fits")


def write_table(band, count):
    """A PolSpectra table of sources, each of which has lost its own tenth of the channels."""
    arrays, kept = {"freq": band.freq_hz[:, None]}, np.random.default_rng(0).random((count, len(band))) > 0.1
    for stokes, values in _sources(band, count).items():
        arrays |= {f"stokes{stokes}": SIGMA_JY * values, f"stokes{stokes}_error": SIGMA_JY}
    columns = [fits.Column(name, "D", array=np.full(count, 10.0)) for name in ("ra", "dec")]
    for name, values in arrays.items():
        rows = zip(np.broadcast_to(values, kept.T.shape).T, kept, strict=True)
        columns.append(fits.Column(name, "PD()", array=[row[own] for row, own in rows]))
    fits.BinTableHDU.from_columns(columns).writeto("table.fits", overwrite=True)
    return {"spectra": "table.fits"}
