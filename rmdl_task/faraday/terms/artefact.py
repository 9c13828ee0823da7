"""What is known to lie at the instrumental depth, with a prior that is measured.

That is an imaging artefact that all channels share (see `noise/artefact.py`), and what field calibration leaves of the
leakage.
"""

from torch import Tensor

from .instrumental import Clues, InstrumentTerm


class Artefact(InstrumentTerm):
    """Detection allows for it in every pixel, so its column is made by `Spectra`."""

    name = "artefact"

    def columns(self, clues: Clues) -> Tensor | None:
        return clues.spectra.artefact_columns
