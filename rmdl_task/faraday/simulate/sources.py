"""Simulated sources, averaged over each channel by quadrature. It shares no approximation with the fit."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..band import SPEED_OF_LIGHT_M_S, Band
from ..terms import SCREEN, SKY_TERMS

# The terms that are fitted, and two profiles that are not: a one-sided exponential, with its tail on the side of the
# dispersion's sign, and a screen of a few cells within the beam, at Gaussian depths.
PROFILES = (*SKY_TERMS, "skewed", "turbulent")
TURBULENT_CELLS = 12  # few enough for the screen to differ from a Gaussian


@dataclass(frozen=True)
class Sources:
    """The true parameters of simulated sources. Fields are (component, source), but the spectral shape is (source)."""

    flux: Tensor  # at the reference frequency, before Faraday depolarisation
    rm_radm2: Tensor  # the mean depth
    angle_rad: Tensor  # at lambda^2 = 0
    dispersion_radm2: Tensor
    index: Tensor  # or (component, source), for an index each
    curvature: Tensor | None = None  # the coefficient of ln(nu / nu0)^2 in the log spectrum
    break_hz: Tensor | None = None  # of an exponential cut-off
    profile: Tensor | None = None  # its place in PROFILES; a screen if not given


def _envelope(sources: Sources, lambda_sq_m2: Tensor, cells: Tensor) -> Tensor:
    """Each profile's Fourier transform, (component, channel, source)."""
    dispersion = sources.dispersion_radm2[:, None]
    if sources.profile is None:
        return SCREEN.envelope(dispersion, dispersion, lambda_sq_m2)
    spread = 2 * dispersion * lambda_sq_m2
    envelope = (-1j * spread).exp() / (1 - 1j * spread)
    for number, term in enumerate(SKY_TERMS.values()):
        component, source = (sources.profile == number).nonzero().T
        sigma, delta = term.widths(term.with_variance(dispersion[component, :, source].square()))
        envelope[component, :, source] = term.envelope(sigma, delta, lambda_sq_m2.T)
    component, source = (sources.profile == PROFILES.index("turbulent")).nonzero().T
    phase = spread[component, :, source, None] * cells[component, source, None]
    envelope[component, :, source] = torch.complex(phase.cos().mean(-1), phase.sin().mean(-1))
    return envelope


def observe(band: Band, sources: Sources, generator: torch.Generator | None = None) -> Tensor:
    """Computes the noise-free Q + iU of sources, averaged over each channel.

    Args:
        band: The channels.
        sources: The true parameters.
        generator: It draws the cells of turbulent screens.

    Returns:
        Complex (channel, source), in the unit of `sources.flux`.
    """
    like = sources.flux
    cells = like
    if sources.profile is not None:
        cells = torch.randn(*like.shape, TURBULENT_CELLS, generator=generator, device=like.device, dtype=like.dtype)
        cells = (cells - cells.mean(-1, keepdim=True)) / cells.std(-1, keepdim=True, correction=0)
    nodes_hz, weights = band.quadrature(float((sources.rm_radm2.abs() + 2 * sources.dispersion_radm2.abs()).max()))
    total = like.new_zeros(())
    for freq_hz, weight in zip(like.new_tensor(nodes_hz)[..., None], weights.tolist(), strict=True):
        lambda_sq_m2 = (SPEED_OF_LIGHT_M_S / freq_hz) ** 2
        log_freq = (freq_hz / band.reference_hz).log()
        log_size = sources.index[..., None, :] * log_freq
        if sources.curvature is not None:
            log_size = log_size + sources.curvature * log_freq.square()
        if sources.break_hz is not None:
            log_size = log_size - (freq_hz - band.reference_hz) / sources.break_hz
        phase = 2 * (sources.angle_rad[:, None] + sources.rm_radm2[:, None] * lambda_sq_m2)
        parts = torch.complex(phase.cos(), phase.sin()) * (
            sources.flux[:, None] * _envelope(sources, lambda_sq_m2, cells)
        )
        total = total + weight * (log_size.exp() * parts).sum(0)
    return total


class Draw:
    """Seeded random tensors on one device. The last arguments of each method are the result's shape."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(seed)

    def uniform(self, low: float | Tensor, high: float | Tensor, *shape: int) -> Tensor:
        """Values that are uniform from `low` to `high`."""
        return low + (high - low) * torch.rand(shape, generator=self.generator, device=self.device)

    def log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        """Values from `low` to `high` whose logarithm is uniform."""
        return low * (high / low) ** self.uniform(0, 1, *shape)

    def normal(self, *shape: int) -> Tensor:
        """Gaussian values of mean 0 and variance 1."""
        return torch.randn(shape, generator=self.generator, device=self.device)

    def noise(self, *shape: int) -> Tensor:
        """Complex Gaussian values, with unit variance in each part."""
        return torch.complex(self.normal(*shape), self.normal(*shape))

    def chance(self, probability: float, *shape: int) -> Tensor:
        """A mask that is true with this probability."""
        return self.uniform(0, 1, *shape) < probability

    def sign(self, *shape: int) -> Tensor:
        """Values of -1 or 1, which are equally likely."""
        return 2.0 * self.chance(0.5, *shape) - 1

    def choice(self, odds: list[float], *shape: int) -> Tensor:
        """Indices into `odds`, drawn in proportion to its entries."""
        edges = torch.tensor(odds, device=self.device).cumsum(0) / sum(odds)
        return torch.bucketize(self.uniform(0, 1, *shape), edges[:-1])

    def integers(self, high: int, *shape: int) -> Tensor:
        """Whole numbers from 0 to `high` - 1."""
        return torch.randint(high, shape, generator=self.generator, device=self.device)
