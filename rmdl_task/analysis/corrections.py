"""What is known to lie between a source and the data. Each correction acts only on batches that carry its values."""

import numpy as np

from .batch import Batch
from .results import Results


class Correction:
    def before(self, batch: Batch) -> Batch:
        """The spectra as detection and every stage will see them."""
        return batch

    def after(self, batch: Batch, results: Results) -> None:
        """Adds to what the stages found."""


class GalacticForeground(Correction):
    """It is subtracted from the RMs and not from the spectra, so that observed RMs and angles stay as they are."""

    RMS = (("unet", "unet_rm", "unet_rm_err"), ("rmclean", "phiPeakPIfit_rm2", "dPhiPeakPIfit_rm2"))

    def after(self, batch: Batch, results: Results) -> None:
        if batch.foreground is None:
            return
        results.everywhere.update(galactic_rm=batch.foreground[0], galactic_rm_err=batch.foreground[1])
        (rm, error), found = batch.foreground[:, results.detected], results.at_detections
        for stage, name, error_name in self.RMS:
            if name in found:
                found[f"{stage}_rm_residual"] = found[name] - rm
                found[f"{stage}_rm_residual_err"] = np.hypot(found[error_name], error)


CORRECTIONS: tuple[Correction, ...] = (GalacticForeground(),)  # in the order in which they are applied
