"""What the `fast` U-Net sees, and how its output becomes starting points for the fit.

For each possible number of components K, it gives K maps over the window: where the first, the second, ... of them
lies, in order of depth, if there are K. Further maps give the width at each cell, and the odds of each K.
"""

import torch
from torch import Tensor, nn

from ...faraday.fitting.instrument import CELLS_PER_RESOLUTION, WINDOW_CELLS, Instrument
from ...faraday.fitting.measure import MAX_COMPONENTS
from ...faraday.fitting.proposals import POSITIONS, Proposals, Proposer
from ...faraday.fitting.thin_fit import ThinFit
from ..device import predict
from ..features import regime, windows

KIND = "fast U-Net"
ARCHITECTURE = {"inputs": 16, "outputs": POSITIONS + 1 + MAX_COMPONENTS, "widths": [16, 32, 48, 48]}


def network_inputs(instrument: Instrument, thin: ThinFit) -> tuple[Tensor, Tensor]:
    """The inputs for each cell, (spectrum, cell, feature), and for all, (spectrum, feature). They have no units."""
    dirty, residual, rmsf = windows(instrument, thin)
    residual_snr = residual.square().sum(1).amax(0).sqrt().clamp_min(1)
    position = (instrument.cells / 2)[:, None, None].expand(-1, 1, len(residual_snr))
    cells = torch.cat([dirty / thin.snr, residual / residual_snr, rmsf, position], 1)
    context = [(thin.snr / 50).log() / 2, (residual_snr / 10).log() / 2, *regime(instrument, thin)]
    return cells.permute(2, 0, 1), torch.stack(context, 1)


def read_maps(output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Position logits (spectrum, cell, map), dispersion * lambda0^2 (spectrum, cell), count logits (spectrum, K)."""
    return output[..., :POSITIONS], output[..., POSITIONS], output[..., POSITIONS + 1 :].mean(1)


def decode(output: Tensor, centre: Tensor, reference: float) -> Proposals:
    """Reads the network's `output` for windows about the depths `centre` (spectrum). `reference` is lambda0^2."""
    logits, spread, count_logits = read_maps(output)
    best = logits.max(1, keepdim=True).indices
    near = (best + torch.arange(-1, 2, device=output.device)[:, None]).clamp(0, WINDOW_CELLS - 1)
    cell = (logits.gather(1, near).softmax(1) * near).sum(1)
    variance = (spread.gather(1, best[:, 0]).clamp_min(0) / reference).square()
    depth = centre[:, None] + (cell - WINDOW_CELLS // 2) / CELLS_PER_RESOLUTION
    return Proposals(depth.T, variance.T, count_logits.softmax(1).T)


def proposer(network: nn.Module, instrument: Instrument) -> Proposer:
    """Makes the function by which the fit asks the network where the components of some spectra lie.

    Args:
        network: The trained `fast` U-Net.
        instrument: The band and the search range.
    """

    def propose(thin: ThinFit) -> Proposals:
        output = predict(network, *network_inputs(instrument, thin))
        return decode(output, thin.depth, instrument.response.reference)

    return propose
