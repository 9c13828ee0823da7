"""An imaging artefact that all channels share. Its prior is measured on empty sky: see `noise/artefact.py`."""

from torch import Tensor

from .instrumental import Clues, InstrumentTerm


class Artefact(InstrumentTerm):
    """Detection allows for it in every pixel, so its column is made by `Spectra`."""

    name = "artefact"

    def columns(self, clues: Clues) -> Tensor | None:
        return clues.spectra.artefact_columns
