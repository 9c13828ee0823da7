"""The stages, on spectra and on maps. Each is one file in this folder, and one entry in `STAGES`."""

from importlib import import_module
from typing import Any

# A stage's module is imported only when it runs, because RM-Tools alone takes a second.
STAGES = {
    "synthesis": "SynthesisStage",
    "rmclean": "RMCleanStage",
    "unet": "UNetStage",
    "cnn": "ClassifierStage",
    "qufit": "QUFitStage",
    "pool": "PoolStage",
}


def stage_class(name: str) -> type[Any]:
    """A `Stage` or a `MapStage`."""
    return getattr(import_module(f"{__name__}.{name}"), STAGES[name])
