"""The Python interface, which the command and the CASA task also use."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    import numpy as np
    from numpy.typing import ArrayLike
    from torch import Tensor

    from .parset.options import Settings


def run(parset: str | Path | None = None, **keys: Any) -> dict[str, Path]:
    """Runs the task as `rmdl_task parset key=value ...` would, and returns its files.

    Args:
        parset: The path of a parset, if any.
        **keys: Parset keys, which overrule it. Values are text as in a parset, or numbers, booleans, paths or lists.

    Returns:
        The path of each product, by its name without the prefix or `.fits`.

    Raises:
        InputError: If the input or the settings are refused.
        RunError: If an input changes during the run.
    """
    from .parset.reader import read_settings

    return run_settings(read_settings(parset, keys))


def run_settings(settings: "Settings") -> dict[str, Path]:
    """Runs the task with settings that have been read, and returns its files as `run` does."""
    from .runtime.tuning import importing

    with importing():
        from .driver.job import run_job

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
    """Runs the stages on arrays in memory. It writes nothing but a model that it is asked to train.

    Args:
        freq_hz: The channels' centres in Hz, in any order.
        q, u: Stokes Q and U in any one unit, shaped (channel, ...). NaN marks a flag.
        noise: The rms of Q or U: one number, one a channel, or one a voxel.
        i: Stokes I, shaped like `q`.
        i_noise: Its rms, given like `noise`, which is its default.
        width_hz: The channels' widths in Hz; inferred from the centres if not given.
        **keys: Parset keys of the search, the networks and QU-fitting. `galactic_rm`, `leakage_q` and `leakage_u` may
            be numbers, and `ionosphere` a number or a file. By default `galactic_rm` is none and `workers` is 1.

    Returns:
        The products by name, each shaped like one channel; cubes have the depths `phi` (rad/m2) as a further first
        axis. `lambda0_sq` is the reference wavelength squared (m2), and in `unet_components` and `qufit`, `x` counts
        the flattened pixels.

    Raises:
        InputError: If the arrays or the settings are refused.
    """
    import numpy as np

    from .driver.process import process_in_memory
    from .errors import InputError
    from .inputs.arrays import calibrated_arrays, open_arrays
    from .parset.reader import read_settings
    from .parset.values import MAP_STAGES, map_stages

    settings = read_settings(None, {"galactic_rm": "none", "workers": 1, **keys})
    if map_stages(settings.stages) or settings.apertures or settings.smooth_beam:
        names = f"{', '.join(MAP_STAGES)}, apertures and smooth_beam"
        raise InputError(f"{names} need images with a beam. Write FITS cubes, and call run.")
    arrays = {"q": q, "u": u, "noise": noise, "i": i, "i_noise": i_noise}
    source = open_arrays(freq_hz, width_hz, {name: values for name, values in arrays.items() if values is not None})
    if settings.corrects_leakage or settings.ionosphere is not None:
        source = calibrated_arrays(source, settings)
    setup, products = process_in_memory(settings, source)
    components = products.pop("components")
    tables = {"qufit": products.pop("qufit")} if setup.qufit else {}
    return {
        "phi": setup.depths_radm2,
        "lambda0_sq": np.array(setup.band.lambda0_sq_m2),
        **{name: values.T.reshape((*values.shape[1:], *np.shape(q)[1:])) for name, values in products.items()},
        **({"unet_components": components} if "unet" in setup.stages else {}),
        **tables,
    }


def register_term(
    name: str, envelope: "Callable[[Tensor, Tensor, Tensor], Tensor]", widths: "Sequence[str]" = ("sigma",)
) -> None:
    """Adds a term that `qufit_models` can name, alone or in sums, in later calls of `run` and `analyse`.

    Args:
        name: Lower-case letters, digits and _. A term that was registered under it before is replaced.
        envelope: From torch tensors `sigma`, `delta` and `lambda_sq`, which broadcast, to the real or complex factor D
            in p0 exp(2i (angle + RM lambda^2)) D. It must tend to 1 for small widths, and depend only on their
            products with `lambda_sq`.
        widths: Which of `sigma` and `delta` it has. Each gets a uniform prior from 0 to `qufit_max_width`.

    Raises:
        InputError: If the name, the widths or the envelope are refused.
    """
    from .analysis.qu_fitting.choices import register

    register(name, envelope, widths)
