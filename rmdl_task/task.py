"""The Python interface, which the command and the CASA task also use."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike

    from .parset.options import Settings


def run(parset: str | Path | None = None, **keys: Any) -> dict[str, Path]:
    """Runs the task as `rmdl_task parset key=value ...` would, and returns its files by name.

    Raises `InputError` if the input or the settings are refused.
    """
    from .parset.reader import read_settings

    return run_settings(read_settings(parset, keys))


def run_settings(settings: "Settings") -> dict[str, Path]:
    from .analysis.resolve import check_inputs_named
    from .driver.job import run_job

    check_inputs_named(settings)
    return run_job(settings)


def analyse(
    freq_hz: "ArrayLike",
    q: "ArrayLike",
    u: "ArrayLike",
    noise: "ArrayLike",
    i: "ArrayLike | None" = None,
    i_noise: "ArrayLike | None" = None,
    width_hz: "ArrayLike | None" = None,
    **keys: Any,
) -> "dict[str, np.ndarray]":
    """Runs the stages on arrays whose first axis is the channel, and returns the products by name.

    `noise` is the rms of Q or U: one number, one a channel, or one a voxel. NaN marks a flag. `keys` are parset keys.
    """
    from .driver.arrays import analyse_arrays
    from .parset.reader import read_settings

    settings = read_settings(None, {"galactic_rm": "none", **keys})
    return analyse_arrays(freq_hz, width_hz, {"q": q, "u": u, "noise": noise, "i": i, "i_noise": i_noise}, settings)
