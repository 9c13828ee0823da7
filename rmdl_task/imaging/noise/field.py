"""The whole noise model of a field: its levels, the correlation between its channels, and any artefact at RM 0."""

from dataclasses import replace

import numpy as np

from ...faraday.band import Band
from ...faraday.noise.artefact import measure_artefact
from ...faraday.noise.correlation import measure_correlation, scatter_ratio, with_correlation
from ...faraday.noise.covariance import ChannelCovariance
from .levels import FULL_OF_EMISSION, UnmeasurableNoise, measure_levels, rough_sigma
from .model import NoiseModel
from .samples import MIN_SAMPLES, Samples
from .stokes_i import rms_below_zero

_MIN_INDEPENDENT_BEAMS = 20  # for a channel's rms to about 15%
_SOURCE_I_SIGMA = 3.0
_ARTEFACT_SAMPLES, _ARTEFACT_VOXELS = 4000, 600_000  # the first gives its variance to 2.5%; the second bounds the time
_CORRELATION_VOXELS = 100_000  # more than measuring the correlation takes, to allow for blanks
_LEAST_CHANNELS_FOR_CORRELATION = 32  # with fewer, a field of unrelated blends looks just like correlated noise
_CORRELATION_ERR = 0.02  # 3 sigma of its measurement
_HANNING = (2 / 3, 1 / 6)  # the correlation that the weights 1, 2, 1 give


def measure_noise(
    samples: Samples, band: Band, shape: tuple[int, int], beam_pixels: float, phi_max_radm2: float
) -> NoiseModel:
    """Measures the rms of Q and U by channel and position, and the correlation between channels.

    Sources are told from noise by their Faraday spectra, so correlated channels, and a field that emission fills, need
    a second pass.

    Args:
        samples: Q + iU at the sample pixels. The model is in their unit.
        band: Their channels.
        shape: The image's (y, x).
        beam_pixels: The beam's FWHM.
        phi_max_radm2: The largest depth at which sources are sought.

    Raises:
        UnmeasurableNoise: If there are too few valid pixels, or emission fills the field at most depths.
    """
    valid_samples = np.isfinite(samples.values).any(0).sum()
    beams = valid_samples / (samples.x + samples.y >= 0).sum() * np.prod(np.maximum(1, np.array(shape) / beam_pixels))
    if valid_samples < MIN_SAMPLES or beams < _MIN_INDEPENDENT_BEAMS:
        raise UnmeasurableNoise("the images have too few valid pixels")
    subset = samples.spread(_CORRELATION_VOXELS // len(band))

    def correlation_under(noise: NoiseModel) -> tuple[float, ...]:
        measured = measure_correlation(band, samples.spectra[:, subset], noise.sigma_at(*samples.pixels(subset)), True)
        # Smoothing leaves at most the square of the first lag's correlation at the second. Thick emission leaves more.
        return (
            ()
            if noise.is_filled and len(measured) > 1 and measured[1] > measured[0] ** 2 + _CORRELATION_ERR
            else measured
        )

    def second_pass(correlation: tuple[float, ...]) -> NoiseModel:
        known = replace(band, covariance=ChannelCovariance(correlation))
        return measure_levels(samples, known, shape, phi_max_radm2, correlation_known=True)

    try:
        noise = measure_levels(samples, band, shape, phi_max_radm2)
    except UnmeasurableNoise:
        # Their noise may have passed for sources. Emission that fills the field cancels in the differences.
        if len(band) < _LEAST_CHANNELS_FOR_CORRELATION:
            raise
        correlation = measure_correlation(band, samples.differenced_spectra, rough_sigma(samples), level_known=False)
        # Where emission hides the correlation even there, the usual one is tried, and must be borne out.
        noise = second_pass(correlation or _HANNING)
    else:
        if not (correlation := correlation_under(noise)):
            return second_pass(()) if noise.is_filled else noise
        noise = second_pass(correlation)
    if not (correlation := correlation_under(noise) or correlation):
        raise UnmeasurableNoise(FULL_OF_EMISSION)
    return replace(noise, covariance=ChannelCovariance(correlation))


def stated_noise(samples: Samples, band: Band, sigma: np.ndarray) -> NoiseModel:
    """Builds the model for a given rms that is the same all over the field.

    Args:
        samples: Q + iU at the sample pixels, on which the correlation between channels is measured.
        band: Their channels.
        sigma: (channel): the rms of Q or U, in the unit of the samples.
    """
    covariance = with_correlation(band, samples.spectra, sigma[:, None]).covariance
    return NoiseModel(sigma, np.zeros_like(sigma), covariance=covariance)


def true_over_stated(samples: Samples, band: Band, stated: NoiseModel) -> float:
    """Measures the ratio of the true rms to a stated one. It is 1 if the samples cannot tell.

    Args:
        samples: Q + iU at the sample pixels.
        band: Their channels.
        stated: The model from `stated_noise`.
    """
    return scatter_ratio(replace(band, covariance=stated.covariance), samples.spectra, stated.channel[:, None])


def artefact_samples(samples: Samples) -> np.ndarray:
    """Returns the indices into `samples.spectra` on which `with_artefact` works."""
    return samples.spread(min(_ARTEFACT_SAMPLES, _ARTEFACT_VOXELS // len(samples.values)))


def with_artefact(noise: NoiseModel, samples: Samples, band: Band, stokes_i: np.ndarray | None) -> NoiseModel:
    """Adds to a measured model the imaging artefact that all channels share, if the samples show one.

    Args:
        noise: The model from `measure_noise`.
        samples: Q + iU at the sample pixels.
        band: Their channels.
        stokes_i: (channel, sample) at the `artefact_samples`, in the unit of Q and U; or None. Its sources are left
            out.
    """
    subset, good = artefact_samples(samples), noise.channel > 0
    sigma = noise.sigma_at(*samples.pixels(subset))[good]
    band = replace(Band.of(band.freq_hz[good], band.width_hz[good], noise.channel[good]), covariance=noise.covariance)
    empty = np.ones(len(subset), bool)
    if stokes_i is not None:
        snr = np.nanmean(stokes_i[good] / sigma, 0) * len(band) ** 0.5
        # Stokes I has artefacts too, but those are as often negative.
        empty = ~(snr > _SOURCE_I_SIGMA * rms_below_zero(snr))
    values, differences = (part[good][:, subset] for part in (samples.spectra, samples.differenced_spectra))
    covariance = measure_artefact(band, values, differences, sigma, empty)
    if not covariance.artefact:
        return noise
    # The measured rms may hold some of the artefact, which steps between channels do not.
    share = min(scatter_ratio(replace(band, covariance=covariance), values, sigma), 1)
    covariance = measure_artefact(band, values, differences, sigma * share, empty)
    return replace(noise, channel=noise.channel * np.float32(share), covariance=covariance)
