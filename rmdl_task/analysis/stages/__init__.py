"""The stages. Each is one file in this folder, and one entry in `STAGES`."""

from importlib import import_module

from .stage import Stage

# A stage's module is imported only when it runs, because RM-Tools alone takes a second.
STAGES = {
    "synthesis": "SynthesisStage",
    "rmclean": "RMCleanStage",
    "unet": "UNetStage",
    "cnn": "ClassifierStage",
    "qufit": "QUFitStage",
}


def stage_class(name: str) -> type[Stage]:
    return getattr(import_module(f"{__name__}.{name}"), STAGES[name])
