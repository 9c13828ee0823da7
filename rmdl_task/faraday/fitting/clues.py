"""What a fit of the sky tells the instrument terms: its residual, and the channels' scatter."""

from torch import Tensor

from ..batched import channel_power, take
from ..noise.outliers import isolated_outliers
from ..terms.instrumental import Clues
from .competition import Choice
from .scores import channel_scatter
from .thin_fit import ThinFit


def gather_clues(choice: Choice, sky: Tensor, thin: ThinFit, poor: Tensor) -> Clues:
    """From a `sky` (2, channel, pixel) that was fitted with the terms of `choice`, and the `thin` fit with those.

    The scatter is measured afresh in the pixels `poor`, and is that of `choice` in the others.
    """
    plain, scatter = choice.plain, choice.scatter
    residual = plain.data - sky - choice.fitted(sky)[1] if choice.names else plain.data - sky
    if len(poor):
        some, valid = take(residual, poor), take((plain.weight != 0) & ~choice.rejected, poor)
        valid &= ~isolated_outliers(channel_power(some), valid, plain.response.half_width)
        scatter = scatter.index_copy(0, poor, channel_scatter(plain.response.covariance, some, valid))
    scale = scatter.rsqrt()
    thin_residual = thin.fit.residual * (thin.spectra.noise_factor * scale)
    return Clues(plain.with_scatter(scatter), sky * scale, residual * scale, thin_residual, choice.rejected)
