"""Corrections for leakage, the cross-hand phase, the ionosphere and the Galactic foreground.

Each correction acts only on batches that carry its values.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .batch import Batch
from .results import Results

# The products that are also given in the source's frame, with their errors.
IN_REST_FRAME = (
    "unet_rm_residual",
    "rmclean_rm_residual",
    "pool_rm_residual",
    "unet_rm_dispersion",
    "unet_fwhm",
    "qufit_sigma_rm",
)
_OVER_STOKES_I = ("stokes_i_model", "stokes_i_mean", "frac_pol", "unet_frac_pol", "qufit_p0")


def in_rest_frame(
    products: Mapping[str, np.ndarray], redshift: float | None, names: tuple[str, ...] = IN_REST_FRAME
) -> dict[str, np.ndarray]:
    """Converts Faraday depths and their errors to the source's rest frame.

    The wavelength at the source is shorter by 1 + z, so the same rotation takes (1 + z)^2 times the Faraday depth.

    Args:
        products: Arrays of any shape by name, in rad/m2. Each one's error is under its name with `_err` added.
        redshift: That of the source, or None.
        names: The products to convert. Those that are missing are skipped.

    Returns:
        The converted arrays, named with `_rest` and `_rest_err`. Without a redshift it is empty.
    """
    if redshift is None:
        return {}
    wanted = ((name, suffix) for name in names if name in products for suffix in ("", "_err"))
    return {f"{name}_rest{suffix}": products[name + suffix] * (1 + redshift) ** 2 for name, suffix in wanted}


def for_whole_band(products: Mapping[str, Any], error: float | None) -> dict[str, Any]:
    """Returns the products that change when Stokes I is a single image of the whole band.

    The spectral index was then assumed and not measured, so it becomes NaN. The errors of the values that depend on
    Stokes I grow in quadrature by the relative `error`. If that is None, Stokes I is a cube and nothing changes.
    """
    if error is None:
        return {}
    changed = {name: products[name] * np.nan for name in ("stokes_i_index", "stokes_i_index_err") if name in products}
    wanted = (name for name in _OVER_STOKES_I if f"{name}_err" in products)
    return changed | {f"{name}_err": np.hypot(products[f"{name}_err"], error * products[name]) for name in wanted}


class Correction:
    """A step that acts on the spectra before the stages run, or on their results afterwards."""

    def before(self, batch: Batch) -> Batch:
        """Returns the spectra as detection and every stage will see them."""
        return batch

    def after(self, batch: Batch, results: Results) -> None:
        """Adds products to the results of the stages."""


class LeakageCorrection(Correction):
    """Subtracts a share of the measured Stokes I. A voxel where either is blank cannot be corrected, and is flagged."""

    def before(self, batch: Batch) -> Batch:
        if (share := batch.leakage) is None:
            return batch
        total, sigma_i = (
            np.float32(np.nan) if values is None else values for values in (batch.leaked_i, batch.sigma_i)
        )
        sigma_i = np.where(np.isnan(sigma_i), batch.sigma, sigma_i)
        # Q and U have one rms, so each gets half of the added variance.
        sigma = np.hypot(batch.sigma, np.abs(share) * sigma_i * np.float32(0.5**0.5))
        return replace(
            batch,
            q=batch.q - share.real * total,
            u=batch.u - share.imag * total,
            sigma=sigma,
            leakage=None,
            leaked_i=None,
        )


class CrossHandCorrection(Correction):
    """Undoes a phase between the hands, which has lowered one direction in the Q-U plane by its cosine."""

    def before(self, batch: Batch) -> Batch:
        if (mirror := batch.mirror) is None:
            return batch
        observed, size = batch.q + np.complex64(1j) * batch.u, np.abs(mirror)
        corrected = (observed - mirror * observed.conj()) / (1 - size)
        q, u = np.ascontiguousarray(corrected.real), np.ascontiguousarray(corrected.imag)
        return replace(batch, q=q, u=u, sigma=batch.sigma * mirror_noise_gain(mirror), mirror=None)


def mirror_noise_gain(mirror: np.ndarray) -> np.ndarray:
    """Returns the factor by which `CrossHandCorrection` raises the rms of Q and U together.

    `mirror` is the complex share of the conjugate of Q + iU, in any shape. The factor has the same shape.
    """
    return np.hypot(1, np.abs(mirror)) / (1 - np.abs(mirror))


class IonosphereCorrection(Correction):
    """Divides by Theta, which undoes both the mean rotation and the depolarisation by its change with time."""

    def before(self, batch: Batch) -> Batch:
        if (theta := batch.ionosphere) is None:
            return batch
        with np.errstate(invalid="ignore"):
            turned = (batch.q + np.complex64(1j) * batch.u) / theta
        q, u = np.ascontiguousarray(turned.real), np.ascontiguousarray(turned.imag)
        return replace(batch, q=q, u=u, sigma=batch.sigma / np.abs(theta), ionosphere=None)


class GalacticForeground(Correction):
    """Subtracts the Galactic RM from the RMs and not from the spectra, so observed RMs and angles stay as they are."""

    RMS = (("unet", "unet_rm", "unet_rm_err"), ("rmclean", "phiPeakPIfit_rm2", "dPhiPeakPIfit_rm2"))

    def after(self, batch: Batch, results: Results) -> None:
        if batch.foreground is None:
            return
        results.everywhere.update(galactic_rm=batch.foreground[0], galactic_rm_err=batch.foreground[1])
        (rm, error), products = batch.foreground[:, results.detected], results.at_detections
        for stage, name, error_name in self.RMS:
            if name in products:
                products[f"{stage}_rm_residual"] = products[name] - rm
                products[f"{stage}_rm_residual_err"] = np.hypot(products[error_name], error)


# In the order in which they are applied, which is back along the signal's path.
_CALIBRATION = (LeakageCorrection(), CrossHandCorrection(), IonosphereCorrection())
CORRECTIONS: tuple[Correction, ...] = (*_CALIBRATION, GalacticForeground())


def calibrated(batch: Batch) -> Batch:
    """Removes the leakage, cross-hand phase and ionosphere that a batch carries. A second call changes nothing."""
    for correction in _CALIBRATION:
        batch = correction.before(batch)
    return batch
