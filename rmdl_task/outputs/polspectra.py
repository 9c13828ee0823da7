"""Writing spectra in the PolSpectra standard (Van Eck et al. 2023)."""

from pathlib import Path

import numpy as np
from astropy.io import fits

from ..faraday.band import Band
from ..inputs.polspectra import DETAILS
from ..inputs.tables import TableSource
from .headers import ascii_text

# Each column's row of `Spectrum.values`.
_STOKES = {"stokesI": 3, "stokesI_error": 4, "stokesQ": 0, "stokesQ_error": 2, "stokesU": 1, "stokesU_error": 2}
_BEAM = ("beam_maj", "beam_min", "beam_pa")  # the standard allows one a channel, so they are arrays


def _arrays(name: str, rows: np.ndarray, unit: str) -> fits.Column:
    """Of variable length, as the standard has them."""
    return fits.Column(name, "QE()" if rows.dtype == np.float32 else "QD()", unit, array=list(rows))


def _scalars(name: str, values: np.ndarray, unit: str = "") -> fits.Column:
    kind = {"U": f"{max(1, values.itemsize // 4)}A", "i": "K", "f": "D"}[values.dtype.kind]
    return fits.Column(name, kind, unit, array=values)


def write_polspectra(path: Path, source: TableSource, band: Band, primary: fits.Header) -> None:
    """Every row gets all the channels of `band`, with NaN in those that it has lost. The source must be on the sky."""
    count, where = source.count, source.sky
    values = np.full((5, count, len(band)), np.nan, np.float32)
    for row, spectrum in enumerate(source.spectra):
        values[:, row, np.searchsorted(band.freq_hz, spectrum.freq_hz)] = spectrum.values
    angles = {"ra": where.ra, "dec": where.dec, "l": where.galactic.l, "b": where.galactic.b}
    columns = [
        _scalars("source_number", np.arange(count)),
        _scalars("cat_id", np.array(list(map(ascii_text, source.names)))),
        *(_scalars(name, angle.deg, "deg") for name, angle in angles.items()),
        _arrays("freq", np.tile(band.freq_hz, (count, 1)), "Hz"),
        *(_arrays(name, values[place], source.unit) for name, place in _STOKES.items()),
        _arrays(
            "channel_width", np.tile(band.width_hz if np.ptp(band.width_hz) else band.width_hz[0], (count, 1)), "Hz"
        ),
        _scalars("Nchan", np.full(count, len(band))),
        *(
            _arrays(name, own[:, None], "deg") if name in _BEAM else _scalars(name, own, DETAILS[name][1])
            for name, own in source.details.items()
        ),
    ]
    fits.HDUList([fits.PrimaryHDU(header=primary), fits.BinTableHDU.from_columns(columns)]).writeto(path)
