"""What the channels see of a Faraday component, in closed form.

Depths are in units of the band's resolution, and lambda^2 in its inverse, so nothing here depends on the telescope.
Within a channel the phase is linear in lambda^2, so the average is a short series of spherical Bessel functions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .band import SPEED_OF_LIGHT_M_S, TYPICAL_INDEX, Band
from .batched import PerPixel, power, times
from .noise.covariance import INDEPENDENT, ChannelCovariance
from .vectorised import cos_sin, exp

_SMALLEST_TURN_RAD = 0.02  # below it float32 cannot form j1(x) / x
_MAX_LOG_SIZE = 18.0  # keeps depolarised channels clear of denormal numbers, which are slow
_VARIANCE_DEPTHS = 256  # at which the variance of correlated noise is tabled; it changes smoothly with depth
# Hanning smoothing leaves almost no noise at the highest depths, but a measured correlation cannot show how little.
_LEAST_DEPTH_VARIANCE = 0.5
_NODE = 0.6**0.5  # of three-point Gauss-Legendre quadrature


@dataclass(frozen=True)
class Response(PerPixel):
    """What the channels of a band see of a Faraday component.

    Tensors are (channel, 1), and lambda^2 is in inverse resolutions. A tilt is the relative change of the signal from a
    channel's middle to its edge.
    """

    resolution_radm2: float
    reference: float  # lambda0^2
    offset: Tensor  # of the channel's middle from lambda0^2
    half_width: Tensor  # in lambda^2
    log_freq: Tensor  # the mean of ln(nu / nu0)
    log_depolarisation: Tensor  # the mean of -2 (lambda^4 - lambda0^4)
    tilt: Tensor
    tilt_per_index: Tensor
    tilt_per_variance: Tensor
    bend: Tensor | None  # the second-order term of the same expansion, for a typical source
    covariance: ChannelCovariance
    neighbour_correlation: Tensor | None = None  # (lag, channel): of the noise with that `lag` places up
    variance_by_depth: tuple[float, Tensor] | None = None  # a step, and a table from depth 0: see `depth_variance`
    instrumental_depth: float = 0.0  # of leakage and artefacts, which removing the ionosphere moves from 0
    leakage_limit: float = 0.0  # the largest share of Stokes I that may be leakage
    mirror_limit: float = 0.0  # the largest share of a source that its mirror image may have
    calibrated_apart: tuple[Tensor, ...] = ()  # the channels of each band that has its own calibration

    @classmethod
    def of(cls, band: Band, device: torch.device) -> "Response":
        """Computes the response of channels that are each flat in frequency.

        Args:
            band: The channels.
            device: Where the tensors are kept.
        """
        reference = band.lambda0_sq_m2 * band.resolution_radm2
        short, long = (edge * band.resolution_radm2 for edge in band.lambda_sq_edges_m2)
        middle, half = (short + long) / 2, (long - short) / 2
        freq_hz, weights = band.quadrature(0)
        mean_lambda4 = weights @ (reference * (band.reference_hz / freq_hz) ** 2) ** 2
        # Being flat in frequency weights lambda^2 by its power -3/2.
        steepness = 1.5 + TYPICAL_INDEX / 2
        columns = [
            middle - reference,
            half,
            weights @ np.log(freq_hz / band.reference_hz),
            -2 * (mean_lambda4 - reference**2),
            -1.5 * half / middle,
            -0.5 * half / middle,
            -4 * half * middle,
            steepness * (steepness + 1) * (half / middle) ** 2 / 3,
        ]
        offset, half_width, log_freq, log_depolarisation, tilt, per_index, per_variance, bend = torch.tensor(
            np.array(columns), dtype=torch.float32, device=device
        )[..., None]
        shapes = (offset, half_width, log_freq, log_depolarisation, tilt, per_index, per_variance, bend)
        response = cls(band.resolution_radm2, reference, *shapes, band.covariance)
        return response._with_variances(band) if band.covariance.correlation else response

    @classmethod
    def monochromatic(cls, lambda_sq: Tensor, reference: float) -> "Response":
        """The response of channels without width at `lambda_sq` (channel, pixel)."""
        zero, log_freq = torch.zeros_like(lambda_sq), -0.5 * (lambda_sq / reference).log()
        log_depolarisation = -2 * (lambda_sq - reference) * (lambda_sq + reference)
        shapes = (lambda_sq - reference, zero, log_freq, log_depolarisation, zero, zero, zero)
        return cls(1.0, reference, *shapes, None, INDEPENDENT)

    def _with_variances(self, band: Band) -> "Response":
        lags = enumerate(band.covariance.correlation, 1)
        shared = np.array([np.r_[rho * band.neighbours(lag), np.zeros(lag)] for lag, rho in lags])
        response = replace(self, neighbour_correlation=self.offset.new_tensor(shared))
        step = 4 * band.half_sensitivity_radm2 / band.resolution_radm2 / _VARIANCE_DEPTHS
        depths = step * torch.arange(_VARIANCE_DEPTHS, device=self.offset.device)
        shape = self.template(depths, self.offset.new_tensor(band.inverse_variance[:, None] ** 0.5))
        return replace(response, variance_by_depth=(step, response.variance_along(shape)))

    def variance_along(self, spectra: Tensor) -> Tensor:
        """(..., pixel): the noise variance along spectra (..., 2, channel, pixel), over that of white noise."""
        if self.neighbour_correlation is None:
            return torch.ones_like(spectra[..., 0, 0, :])
        shared = sum(
            2 * rho[:-lag] @ (spectra[..., lag:, :] * spectra[..., :-lag, :]).sum(-3)
            for lag, rho in enumerate(self.neighbour_correlation, 1)
        )
        return (1 + shared / power(spectra).clamp_min(1e-20)).clamp_min(_LEAST_DEPTH_VARIANCE)

    def before_depolarisation(self) -> Self:
        """The same, but a Gaussian in depth is 1 at lambda^2 = 0 and not at lambda0^2."""
        return replace(self, log_depolarisation=self.log_depolarisation - 2 * self.reference**2)

    def mapped(self, change: Callable[..., Tensor], *others: Self) -> Self:
        """The same response, since all pixels share it."""
        return self

    @property
    def freq_hz(self) -> Tensor:
        """(channel, 1): the frequency at each channel's middle in lambda^2."""
        return SPEED_OF_LIGHT_M_S * ((self.offset + self.reference) / self.resolution_radm2).rsqrt()

    def instrumental(self, shape: Tensor) -> Tensor:
        """A real `shape` (channel, pixel) as a complex spectrum at the instrumental depth."""
        phase = 2 * self.instrumental_depth * self.offset
        return torch.stack([shape * phase.cos(), shape * phase.sin()])

    @property
    def variance_at_zero(self) -> float | Tensor:
        """`depth_variance` at depth 0, where artefacts and leakage lie."""
        return 1.0 if self.variance_by_depth is None else self.variance_by_depth[1][0]

    def depth_variance(self, depth: Tensor) -> Tensor:
        """The noise variance of the Faraday spectrum at `depth` (resolutions), over that for independent channels."""
        if self.variance_by_depth is None:
            return torch.ones_like(depth)
        step, table = self.variance_by_depth
        place = (depth.abs() / step).nan_to_num(0.0).clamp_max(len(table) - 1.001)
        return torch.lerp(table[place.long()], table[place.long() + 1], place.frac())

    def _from_origin(self, depth: Tensor, log_size: Tensor) -> tuple[Tensor, Tensor]:
        """The depth and the log of the modulus as the channels see them, which binning changes."""
        return depth, log_size

    def log_screen(self, variance: Tensor) -> Tensor:
        """The log of what a Gaussian in depth passes in each channel. `variance` broadcasts against the channels."""
        # The mean of an exponential over a channel is above the exponential of its mean.
        fall = self.tilt_per_variance * variance
        return torch.addcmul(self.log_depolarisation * variance, fall, fall.clamp_min(-2), value=1 / 6)

    def _centre_and_bessel(
        self, depth: Tensor, variance: Tensor | None, index: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The signal at each channel's middle, its tilt, and j0, j1 and j1 / x of the turn x to the edge."""
        index = index[:, None]
        depth, log_size = self._from_origin(depth[:, None], self.log_freq * index)
        depth, tilt = 2 * depth, torch.addcmul(self.tilt, self.tilt_per_index, index)
        if variance is not None:
            log_size = log_size + self.log_screen(variance[:, None])
            tilt = torch.addcmul(tilt, self.tilt_per_variance, variance[:, None])
        size = exp(log_size.clamp(-_MAX_LOG_SIZE, _MAX_LOG_SIZE)) * weight
        centre = torch.stack(cos_sin(depth * self.offset), 1) * size[:, None]

        turn = depth * self.half_width
        safe = turn.abs().clamp_min(_SMALLEST_TURN_RAD)
        cos, sin = cos_sin(safe)
        j0 = sin / safe
        j1_over_turn = (j0 - cos) / safe.square()
        return centre, tilt, j0, j1_over_turn * turn, j1_over_turn

    def _thin_factor(self, j0: Tensor, j1_over_turn: Tensor) -> Tensor:
        """The real part of a channel's average over its middle value."""
        return j0 if self.bend is None else torch.addcmul(j0, self.bend, j0.sub(j1_over_turn, alpha=3))

    def gaussians(
        self, depth: Tensor, variance: Tensor | None, index: Tensor, weight: Tensor
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        """Computes the channel-averaged spectra of Gaussians in depth, normalised to 1 at lambda0^2.

        Args:
            depth: Their centres, (component, pixel), in resolutions.
            variance: (component, pixel), in resolutions squared; or None for thin components.
            index: The spectral index, (component, pixel), or (1, pixel) for a common one.
            weight: (channel, pixel), by which the spectra are multiplied.

        Returns:
            The spectra, and a function that gives their derivatives by depth. Both are (component, 2, channel, pixel).
        """
        centre, tilt, j0, j1, j1_over_turn = self._centre_and_bessel(depth, variance, index, weight)
        real, imag = self._thin_factor(j0, j1_over_turn), tilt * j1

        def slope() -> Tensor:
            slope_real = torch.addcmul(-2 * self.half_width * j1, self.offset, imag, value=-2)
            return times(centre, slope_real, 2 * self.offset * real)

        return times(centre, real, imag), slope

    def sampled(self, depth: Tensor, index: Tensor, weight: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """For thin spectra times a smooth envelope, which is taken as a parabola within each channel.

        The arguments are those of `gaussians`.

        Returns:
            Three values of lambda^2 in each channel, (3, 1, channel, pixel or 1); and a function from the real or
            complex envelope at those, (3, component, channel, pixel), to the spectra.
        """
        centre, tilt, j0, j1, j1_over_turn = self._centre_and_bessel(depth, None, index, weight)
        j2, real, imag = 3 * j1_over_turn - j0, self._thin_factor(j0, j1_over_turn), tilt * j1
        by_level = torch.complex(real, imag)
        by_slope = torch.complex(tilt * j0.sub(j2, alpha=2) / (6 * _NODE), j1 / (2 * _NODE))
        by_bend = torch.complex(real.sub(j2, alpha=2) * (5 / 18), imag * (5 / 18))
        thin = torch.complex(*centre.unbind(1))

        def average(envelope: Tensor) -> Tensor:
            short, middle, long = envelope
            bend = (short + long).sub(middle, alpha=2)
            spectra = (middle * by_level + (long - short) * by_slope + bend * by_bend) * thin
            return torch.stack([spectra.real, spectra.imag], 1)

        middle, step = self.offset + self.reference, _NODE * self.half_width
        return torch.stack([middle - step, middle, middle + step])[:, None], average

    def template(self, depth: Tensor, weight: Tensor) -> Tensor:
        """Computes the spectra (2, channel, pixel) of thin sources with the typical index, which are 1 at lambda0^2.

        Args:
            depth: (pixel), in resolutions.
            weight: (channel, pixel or 1), by which the spectra are multiplied.
        """
        return self.gaussians(depth[None], None, depth.new_full((1, 1), TYPICAL_INDEX), weight)[0][0]
