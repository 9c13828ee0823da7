"""Writing spectra in the PolSpectra standard (Van Eck et al. 2023), a block of rows at a time."""

from pathlib import Path

import numpy as np
from astropy.io import fits

from ..faraday.band import Band
from ..inputs.polspectra import DETAILS
from ..inputs.spectrum import Spectrum
from ..inputs.tables import TableSource
from .growing_table import FITS_BLOCK_BYTES, primary_bytes

# Each column's row of `Spectrum.values`.
_STOKES = {"stokesI": 3, "stokesI_error": 4, "stokesQ": 0, "stokesQ_error": 2, "stokesU": 1, "stokesU_error": 2}
_BEAM = ("beam_maj", "beam_min", "beam_pa")  # the standard allows one a channel, so they are arrays
_ROWS_AT_ONCE = 10_000


def _scalars(source: TableSource, labels: np.ndarray, rows: slice, channels: np.ndarray) -> dict[str, np.ndarray]:
    """The columns that have one value a row, for these rows."""
    where = source.sky(rows)
    angles = {"ra": where.ra, "dec": where.dec, "l": where.galactic.l, "b": where.galactic.b}
    return {
        "source_number": np.arange(rows.start, rows.start + len(where)),
        "cat_id": labels[rows],
        **{name: angle.deg for name, angle in angles.items()},
        "Nchan": channels[rows],
        **{name: values[rows] for name, values in source.details.items() if name not in _BEAM},
    }


def _places(band: Band, spectrum: Spectrum) -> np.ndarray:
    """The indices of a spectrum's channels in the band. One that lacks some receivers has numbered its own from 0."""
    if band.receiver is None:
        return np.searchsorted(band.freq_hz, spectrum.freq_hz)
    places, first = np.empty(len(spectrum), int), 0
    for of_receiver in (spectrum.receiver == number for number in np.unique(spectrum.receiver)):
        channels = (np.flatnonzero(band.receiver == number) for number in range(first, band.receiver.max() + 1))
        matching = next(
            candidates
            for candidates in channels
            if np.isin(spectrum.freq_hz[of_receiver], band.freq_hz[candidates]).all()
        )
        places[of_receiver] = matching[np.searchsorted(band.freq_hz[matching], spectrum.freq_hz[of_receiver])]
        first = band.receiver[matching[0]] + 1
    return places


def write_polspectra(path: Path, source: TableSource, labels: np.ndarray, band: Band, primary: fits.Header) -> None:
    """Writes the table. A row gets all the channels of `band`, with NaN in those it has lost; or none, if it has none.

    The source must be on the sky, and `labels` are its names in ASCII. The standard's arrays are of variable length:
    the table holds the length of each, and where it starts in the heap that follows. astropy would hold them all.
    """
    widths_hz = band.width_hz if np.ptp(band.width_hz) else band.width_hz[:1]
    heap_row = np.zeros(
        (),
        [(name, ">f8", (1,)) for name in _BEAM]
        + [("channel_width", ">f8", widths_hz.shape), ("freq", ">f8", len(band))]
        + [(name, ">f4", len(band)) for name in _STOKES]
        + [("receiver", ">f8", len(band))] * (band.receiver is not None),
    )
    heap_row["freq"], heap_row["channel_width"] = band.freq_hz, widths_hz
    if band.receiver is not None:
        heap_row["receiver"] = band.receiver
    offsets = {name: offset for name, (_, offset, *_) in (heap_row.dtype.fields or {}).items()}
    has_data = source.spectra.entries["channels"] > 0
    sizes = np.where(has_data, heap_row.nbytes, offsets["channel_width"])  # a row without data has only its beam
    starts, channels = np.cumsum(sizes) - sizes, len(band) * has_data

    units = dict.fromkeys(("ra", "dec", "l", "b"), "deg") | dict.fromkeys(_STOKES, source.unit)
    units |= {"freq": "Hz", "channel_width": "Hz"} | {name: unit for name, (_, unit) in DETAILS.items()}
    kinds = {
        name: values.dtype.newbyteorder(">") for name, values in _scalars(source, labels, slice(0, 1), channels).items()
    }
    dtype = np.dtype([*kinds.items(), *((name, ">i8", 2) for name in offsets)])
    header = fits.BinTableHDU(np.zeros(0, dtype)).header
    header.update(NAXIS2=source.count, PCOUNT=int(sizes.sum()))
    for number, name in enumerate(dtype.names or (), 1):
        if name in offsets:
            header[f"TFORM{number}"] = f"Q{'E' if name in _STOKES else 'D'}({heap_row[name].size})"
        if units.get(name):
            header[f"TUNIT{number}"] = units[name]

    with path.open("wb") as file:
        file.write(primary_bytes(primary) + header.tostring().encode("ascii"))
        for rows in (slice(start, start + _ROWS_AT_ONCE) for start in range(0, source.count, _ROWS_AT_ONCE)):
            table = np.zeros(len(starts[rows]), dtype)
            for name, values in _scalars(source, labels, rows, channels).items():
                table[name] = values
            for name, offset in offsets.items():
                present = has_data[rows] | (name in _BEAM)
                table[name] = present[:, None] * np.c_[np.full(len(table), heap_row[name].size), starts[rows] + offset]
            file.write(table.tobytes())
        for row, spectrum in enumerate(source.spectra.each(slice(None))):
            for name in _BEAM:
                heap_row[name] = source.details[name][row]
            if len(spectrum):
                places = _places(band, spectrum)
                for name, place in _STOKES.items():
                    heap_row[name] = np.nan
                    heap_row[name][places] = spectrum.values[place]
            file.write(heap_row.tobytes()[: sizes[row]])
        file.write(bytes(-file.tell() % FITS_BLOCK_BYTES))
