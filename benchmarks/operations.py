"""How many torch operations one batch issues, and how often the host would have to wait for a GPU. It needs no GPU.

    python benchmarks/operations.py

The CPU's tensors claim to be a GPU's, so the code takes the branches and the sizes that it would there. The fits of few
pixels are counted as the CUDA graphs that they would be in any batch but the first: one launch a step.
On a GPU each operation is at least one kernel launch, of some microseconds whatever its size, and each wait empties the
queue. This prints the totals for whole recipes, detection included, and the lines that cause most of each.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from polarised_spectra import polarised_spectra
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import rmdl_task
from rmdl_task.analysis.recipe import Recipe
from rmdl_task.driver.plan import make_plan, with_models
from rmdl_task.faraday import replay
from rmdl_task.faraday.simulate.sources import Draw
from rmdl_task.faraday.telescopes import MGCLS, POSSUM
from rmdl_task.inputs.arrays import open_arrays
from rmdl_task.parset.reader import read_settings
from rmdl_task.runtime.tuning import tune_process

# Each is one batch on a CPU too.
BATCHES = ((MGCLS, 10_000, "unet, cnn"), (POSSUM, 800, "unet, cnn"), (MGCLS, 100, "qufit"), (POSSUM, 100, "qufit"))
_PACKAGE = str(Path(rmdl_task.__file__).parent)
# Their result, or its shape, or whether they raise, is needed on the host.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_linalg_check_errors"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "_linalg_eigh", "_linalg_svd"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}


def _line():
    """The innermost line of the package that is running."""
    frame = sys._getframe()
    while frame.f_back and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.removeprefix(_PACKAGE)[1:]}:{frame.f_lineno}"


def _waits(name, arguments, keywords):
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return name in _WAITING or (name == "repeat_interleave" and keywords.get("output_size") is None)


class _Operations(TorchDispatchMode):
    """Counts what would reach the device: compound operations by their parts, and no views."""

    def __init__(self):
        super().__init__()
        self.operations, self.waits = Counter(), Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, operation.overloadpacket.__name__
        with self:
            if (result := operation.decompose(*arguments, **keywords)) is not NotImplemented:
                return result
        if not (operation.is_view or name in _FREE):
            self.operations[_line()] += 1
        if _waits(name, arguments, keywords):
            self.waits[_line()] += 1
        return operation(*arguments, **keywords)

    def recorded(self, work, device):
        """Stands in for a CUDA graph."""

        def launch():
            before = self.operations.copy()
            work()
            self.operations = before
            self.operations[_line()] += 1

        return launch


class _Copies(TorchFunctionMode):
    """Counts copies to the host, which on a CPU are no operations at all."""

    def __init__(self, waits):
        super().__init__()
        self.waits, self._last = waits, None

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (torch.Tensor.cpu, torch.Tensor.tolist):
            self.waits[_line()] += 1
        elif (keywords or {}).get("non_blocking") and (caller := sys._getframe(1)) is not self._last:
            self._last = caller  # all that one call copies so share a wait
            self.waits[_line()] += 1
        return function(*arguments, **keywords or {})


def count(band, spectra, stages):
    """The operations and the waits of one batch of detected spectra with Stokes I, each by line."""
    data = polarised_spectra(band, spectra, Draw(0, torch.device("cpu")))[0].numpy()
    total = 5 * np.abs(data).mean(0) + np.random.default_rng(0).standard_normal(data.shape)
    source = open_arrays(band.freq_hz, band.width_hz, {"q": data.real, "u": data.imag, "noise": 1.0, "i": total})
    keys = {"stages": stages, "device": "cpu", "workers": 1, "galactic_rm": "none"}
    with tempfile.TemporaryDirectory() as scratch:
        setup = with_models(make_plan(read_settings(None, keys), source, Path(scratch))).setups[0]
    counted = _Operations()
    with (
        patch.object(torch.Tensor, "is_cuda", True),
        patch.object(torch.cuda, "current_stream"),
        patch.object(replay, "_recorded", counted.recorded),
    ):
        recipe = Recipe(setup)
        recipe(source.batches[0])  # it builds the tables and records the graphs
        counted.operations.clear()
        with counted, _Copies(counted.waits):
            recipe(source.batches[0])
    replay.forget_graphs()
    return counted.operations, counted.waits


def operations_table():
    yield ["Stages", "Channels", "Spectra", "Operations", "Waits for the device"]
    for band, spectra, stages in BATCHES:
        totals = (f"{lines.total():,}" for lines in count(band, spectra, stages))
        yield [f"`[{stages}]`", len(band), f"{spectra:,}", *totals]


def main():
    torch.set_num_threads(1)
    tune_process()
    for band, spectra, stages in BATCHES:
        for name, lines in zip(("operations", "waits"), count(band, spectra, stages), strict=True):
            print(f"{stages} on {spectra} spectra of {len(band)} channels: {lines.total()} {name}")
            print("".join(f"{number:8} {line}\n" for line, number in lines.most_common(10)))


if __name__ == "__main__":
    main()
