"""A component's profile in Faraday depth, known by how it depolarises. QU-fitting needs no more of a term than this."""

from abc import ABC, abstractmethod

from torch import Tensor

WIDTHS = ("sigma", "delta")
OPAQUE = 30.0  # an envelope stops falling at e^-30, which keeps its square clear of denormal numbers: they are slow
TINY = 1e-12  # stands in for a width of 0 where that would divide


class Profile(ABC):
    name: str
    sampled: tuple[str, ...] = ()  # those of `WIDTHS` that its envelope depends on
    # Whether it lies within 3 sigma + delta / 2 of its centre, so that few nodes can stand in for many channels.
    compact = True

    @abstractmethod
    def envelope(self, sigma: Tensor, delta: Tensor, lambda_sq: Tensor) -> Tensor:
        """The exact factor D by which the profile depolarises at each lambda^2. Any consistent units will do."""

    def extent(self, sigma: Tensor, delta: Tensor) -> Tensor:
        """How far in depth it reaches from its centre."""
        return 3 * sigma + delta * (0.5 if self.compact else 2.0)
