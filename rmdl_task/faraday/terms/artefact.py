"""The term for signals that are known to lie at the instrumental depth, and whose prior is measured.

They are an imaging artefact that all channels share (see `noise/artefact.py`), and the leakage that field calibration
leaves.
"""

from torch import Tensor

from .instrumental import CurrentFit, InstrumentTerm


class Artefact(InstrumentTerm):
    """Detection allows for it in every pixel, so its column is made by `Spectra`."""

    name = "artefact"

    def columns(self, current: CurrentFit) -> Tensor | None:
        return current.spectra.artefact_columns
