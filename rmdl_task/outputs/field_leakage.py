"""field_leakage.fits: a field's solution, in the form that `leakage_q` and `leakage_u` take."""

from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table

from ..imaging.coarse_grid import CoarseGrid
from ..inputs.cubes.sky import SkyGrid
from ..inputs.field_calibration import SolvedField

# Linear interpolation between so many gives the solution back to under a thousandth of it.
_NODES_A_SIDE, _PLANES = 64, 37


def write_field_leakage(path: Path, field: SolvedField, history: fits.Header) -> None:
    """Writes a cube of Q / I and U / I, then an image of its error, the calibrators, and any cross-hand solution."""
    solution, step = field.solution, 1 + max(field.grid.shape) // _NODES_A_SIDE
    y, x = np.meshgrid(*(CoarseGrid.nodes(length, step) for length in field.grid.shape), indexing="ij")
    sky, pattern = SkyGrid(field.grid.thinned(step), x.shape).header(), solution.leakage
    # A cube with as many planes as the data would be given the frequencies of any freq_file.
    count = _PLANES * (len(pattern.spans_hz) ** 2 if pattern else 1)
    freq_hz = np.linspace(solution.freq_hz[0], solution.freq_hz[-1], count + (count == len(solution.freq_hz)))
    position = (x + 1j * y).ravel()
    share = pattern.at(freq_hz, position) if pattern else np.zeros((len(freq_hz), x.size), np.complex64)
    header = sky + history
    header.update(CTYPE3="FREQ", CUNIT3="Hz", CRPIX3=1.0, CRVAL3=freq_hz[0], CDELT3=freq_hz[1] - freq_hz[0])
    header.update(CTYPE4="STOKES", CRPIX4=1.0, CRVAL4=2.0, CDELT4=1.0, POLCCONV="IAU")
    header.add_comment("The share of Stokes I that leaks into Q and into U, solved from the field's own sources.")
    hdus = [fits.PrimaryHDU(np.stack([share.real, share.imag]).reshape(2, -1, *x.shape), header)]
    if pattern:
        hdus.append(fits.ImageHDU(pattern.error(position).reshape(x.shape), sky, "ERROR"))
        where = field.grid.position(solution.position.real, solution.position.imag)
        columns = {"ra": where.ra, "dec": where.dec, "leakage_q": solution.measured.real}
        columns |= {"leakage_u": solution.measured.imag, "leakage_err": solution.weight.clip(1) ** -0.5}
        hdus.append(fits.BinTableHDU(Table(columns), name="CALIBRATORS"))
    if solution.mirror:
        mirror = solution.mirror.at(solution.freq_hz)
        columns = {"freq": solution.freq_hz, "mirror_real": mirror.real, "mirror_imag": mirror.imag}
        columns["phase"] = solution.mirror.phase_deg(solution.freq_hz)
        hdus.append(fits.BinTableHDU(Table(columns, units={"freq": "Hz", "phase": "deg"}), name="CROSS_HAND"))
    fits.HDUList(hdus).writeto(path, overwrite=True)
