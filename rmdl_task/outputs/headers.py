"""The headers of the products."""

import textwrap
from collections.abc import Sequence

import numpy as np
from astropy.io import fits

from ..faraday.band import Band
from ..faraday.flags import MEANINGS
from ..imaging.field_calibration.solution import FieldSolution
from ..inputs.cubes.sky import SkyGrid
from ..parset.options import OPTIONS, PRACTICAL_KEYS, PRESENTATION_KEYS, Settings
from ..parset.render import as_text
from ..version import VERSION
from .products import FLUX, Product, unit_of


def ascii_text(text: str) -> str:
    """Spells out all but printable ASCII as escapes, since FITS holds nothing else."""
    return "".join(letter if " " <= letter <= "~" else letter.encode("unicode_escape").decode() for letter in text)


def provenance(settings: Settings, notes: list[str], solved: Sequence[FieldSolution] = ()) -> fits.Header:
    """Builds the header cards that say how a product was made.

    Args:
        settings: The run's parset values. Those that can change a product become HISTORY.
        notes: Further lines of HISTORY.
        solved: The solutions of field calibration.
    """
    header = fits.Header()
    header["ORIGIN"] = f"rmdl_task {VERSION}"
    header["RMDLVERS"] = VERSION, "version of rmdl_task"
    leaked = settings.corrects_leakage or any(solution.leakage for solution in solved)
    header["LEAKCORR"] = leaked, "this run removed leakage of I into Q and U"
    header["XYCORR"] = any(solution.mirror for solution in solved), "this run removed a cross-hand phase"
    header["IONOCORR"] = settings.ionosphere is not None, "this run removed the ionosphere's rotation"
    if isinstance(settings.ionosphere, float):
        header["IONO_RM"] = settings.ionosphere, "[rad/m2] the RM that was removed"
    if settings.redshift is not None:
        header["REDSHIFT"] = settings.redshift, "of the products whose names hold _rest"
    if settings.sources:
        header["BKGSUB"] = settings.background, "what was subtracted from each source"
    lines = [
        f"{key} = {text}"
        for key in OPTIONS
        if key not in PRACTICAL_KEYS + PRESENTATION_KEYS and (text := as_text(getattr(settings, key)))
    ]
    for line in (*lines, *notes):
        for part in textwrap.wrap(ascii_text(line), 70, subsequent_indent="  ", break_on_hyphens=False):
            header.add_history(part)
    return header


def field_header(grid: SkyGrid, band: Band, beam: np.ndarray | None, target: str) -> fits.Header:
    """Builds the cards that all images of one run share. `beam` is (3), in degrees, and `target` is the OBJECT."""
    header = grid.header()
    if beam is not None:
        header.update(BMAJ=float(beam[0]), BMIN=float(beam[1]), BPA=float(beam[2]))
    if target:
        header["OBJECT"] = ascii_text(target).replace("'", "`")[:68]
    header["LAMSQ0"] = band.lambda0_sq_m2, "[m2] reference wavelength squared"
    header["REFFREQ"] = band.reference_hz, "[Hz] reference frequency"
    header["POLCCONV"] = "IAU"
    return header


def product_header(
    product: Product, shared: fits.Header, shape: tuple[int, ...], flux_unit: str, phi_step_radm2: float
) -> fits.Header:
    """Builds the header of one map or cube of this `shape`, with the `shared` cards after its own."""
    header = fits.Header({"SIMPLE": True, "BITPIX": 32 if product.is_flags else -32, "NAXIS": len(shape)})
    header.update({f"NAXIS{number}": length for number, length in enumerate(reversed(shape), 1)})
    per_rmsf = (
        product.unit == FLUX and product.name.startswith(("FDF", "amp", "unet_restored")) and "CC" not in product.name
    )
    header["BUNIT"] = unit_of(product.unit, flux_unit), "per RMSF" if per_rmsf else ""
    header["PRODUCT"] = product.name
    if product.axis:
        header.update(
            CTYPE3="FDEP", CUNIT3="rad/m2", CRPIX3=shape[0] // 2 + 1.0, CRVAL3=0.0, CDELT3=float(phi_step_radm2)
        )
    if product.has_standard_bits:
        for flag, meaning in MEANINGS.items():  # a keyword has at most 8 characters
            keys = (f"{start}{flag.value}" for start in ("FLAG", "FLG", "F"))
            header[next(key for key in keys if len(key) <= 8)] = flag.name, meaning
    if product.name == "cnn_class":
        header.update(CLASS1="thin", CLASS2="several thin", CLASS3="thick")
    header.extend(shared)
    header.add_comment(product.meaning)
    return header
