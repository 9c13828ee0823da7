"""Writing simulated cubes the way MGCLS delivers them."""

from pathlib import Path

import numpy as np
from astropy.io import fits

from ..faraday.band import Band

PIXEL_DEG = 4 / 3600


def mock_header(
    band: Band, stokes: str, shape: tuple[int, ...], beam_pixels: float = 3.0, pixel_deg: float = PIXEL_DEG
) -> fits.Header:
    """Builds the header for data shaped (1, channel, y, x). Uneven channels get Obit's cards."""
    axes = [
        ("RA---SIN", 90.4, -pixel_deg, shape[-1] // 2 + 1, "deg"),
        ("DEC--SIN", -40.0, pixel_deg, shape[-2] // 2 + 1, "deg"),
        ("FREQ", band.freq_hz[0], band.freq_hz[1] - band.freq_hz[0], 1, "Hz"),
        ("STOKES", " IQUV".index(stokes), 1, 1, ""),
    ]
    header = fits.Header()
    for number, (kind, value, step, pixel, unit) in enumerate(axes, 1):
        header.update({f"CTYPE{number}": kind, f"CRVAL{number}": float(value), f"CDELT{number}": float(step)})
        header.update({f"CRPIX{number}": float(pixel), f"CUNIT{number}": unit})
    beam_deg = beam_pixels * pixel_deg
    header.update(
        RADESYS="FK5", EQUINOX=2000.0, BUNIT="Jy/beam", BMAJ=beam_deg, BMIN=beam_deg, BPA=0.0, OBJECT="Simulated field"
    )
    if np.ptp(np.diff(band.freq_hz)) > 1:
        header["CTYPE3"] = "SPECLNMF"
        for number, (hz, width) in enumerate(zip(band.freq_hz, band.width_hz, strict=True), 1):
            header.update(
                {f"FREQ{number:04}": hz, f"FREL{number:04}": hz - width / 2, f"FREH{number:04}": hz + width / 2}
            )
    return header


def write_mock_cubes(
    folder: Path,
    band: Band,
    polarisation: np.ndarray,
    total: np.ndarray | None = None,
    beam_pixels: float = 3.0,
    pixel_deg: float = PIXEL_DEG,
) -> dict[str, str]:
    """Writes Q + iU and any Stokes I, each (channel, y, x) in Jy/beam. Returns the parset keys that name the files."""
    keys = {}
    for stokes, values in (("Q", polarisation.real), ("U", polarisation.imag), ("I", total)):
        if values is not None:
            path = folder / f"{stokes}.fits"
            fits.writeto(
                path,
                values[None].astype(np.float32),
                mock_header(band, stokes, values.shape, beam_pixels, pixel_deg),
                overwrite=True,
            )
            keys[f"stokes_{stokes.lower()}"] = str(path)
    return keys
