"""The latest fit of the sky, in the form from which instrument terms make their columns."""

from torch import Tensor

from ..batched import channel_power, take
from ..noise.outliers import isolated_outliers
from ..terms.instrumental import CurrentFit
from .competition import TermChoice
from .scores import channel_scatter
from .thin_fit import ThinFit


def current_fit(choice: TermChoice, sky: Tensor, thin: ThinFit, poor: Tensor) -> CurrentFit:
    """Gathers the sky, the residuals and the channels' scatter of the latest fit.

    Args:
        choice: The terms with which the sky was fitted.
        sky: (2, channel, pixel): the sum of the fitted components, whitened as `choice.plain` are.
        thin: The fit of one thin component with the same terms.
        poor: The pixels in which the scatter is measured afresh. The others keep that of `choice`.
    """
    plain, scatter = choice.plain, choice.scatter
    residual = plain.data - sky - choice.fitted(sky)[1] if choice.names else plain.data - sky
    if len(poor):
        poor_residual, valid = take(residual, poor), take((plain.weight != 0) & ~choice.rejected, poor)
        valid &= ~isolated_outliers(channel_power(poor_residual), valid, plain.response.half_width)
        scatter = scatter.index_copy(0, poor, channel_scatter(plain.response.covariance, poor_residual, valid))
    scale = scatter.rsqrt()
    thin_residual = thin.fit.residual * (thin.spectra.noise_factor * scale)
    return CurrentFit(plain.with_scatter(scatter), sky * scale, residual * scale, thin_residual, choice.rejected)
