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
_CORRELATION_VOXELS = 100_000  # more than its measurement takes, to allow for blanks
_CHANNELS_TO_TELL = 32  # with fewer, a field of unrelated blends looks just like correlated noise
_CORRELATION_ERR = 0.02  # 3 sigma of its measurement
_HANNING = (2 / 3, 1 / 6)  # the correlation that the weights 1, 2, 1 give


def measure_noise(
    samples: Samples, band: Band, shape: tuple[int, int], beam_pixels: float, phi_max_radm2: float
) -> NoiseModel:
    """Measures the rms of Q and U by channel and position, and the correlation between channels.

    Sources are told from noise by their Faraday spectra, out to `phi_max_radm2`, so correlated channels, and a field
    that emission fills, need a second pass. `shape` is the image's (y, x), and `beam_pixels` its beam's FWHM. Raises
    `UnmeasurableNoise`.
    """
    seen = np.isfinite(samples.values).any(0).sum()
    beams = seen / (samples.x + samples.y >= 0).sum() * np.prod(np.maximum(1, np.array(shape) / beam_pixels))
    if seen < MIN_SAMPLES or beams < _MIN_INDEPENDENT_BEAMS:
        raise UnmeasurableNoise("the images have too few valid pixels")
    some = samples.spread(_CORRELATION_VOXELS // len(band))

    def correlation_under(noise: NoiseModel) -> tuple[float, ...]:
        found = measure_correlation(band, samples.spectra[:, some], noise.sigma_at(*samples.pixels(some)), True)
        # Smoothing leaves at most the square of the first lag's correlation at the second. Thick emission leaves more.
        return () if noise.is_filled and len(found) > 1 and found[1] > found[0] ** 2 + _CORRELATION_ERR else found

    def second_pass(correlation: tuple[float, ...]) -> NoiseModel:
        known = replace(band, covariance=ChannelCovariance(correlation))
        return measure_levels(samples, known, shape, phi_max_radm2, correlation_known=True)

    try:
        noise = measure_levels(samples, band, shape, phi_max_radm2)
    except UnmeasurableNoise:
        # Their noise may have passed for sources. Emission that fills the field cancels in the differences.
        if len(band) < _CHANNELS_TO_TELL:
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
    """The model for a given rms (channel), the same all over the field, with the correlation that the samples show."""
    covariance = with_correlation(band, samples.spectra, sigma[:, None]).covariance
    return NoiseModel(sigma, np.zeros_like(sigma), covariance=covariance)


def true_over_stated(samples: Samples, band: Band, stated: NoiseModel) -> float:
    """The rms that the samples show over that of a `stated_noise`; 1 if they cannot tell."""
    return scatter_ratio(replace(band, covariance=stated.covariance), samples.spectra, stated.channel[:, None])


def artefact_samples(samples: Samples) -> np.ndarray:
    """The places in `samples.spectra` on which `with_artefact` works."""
    return samples.spread(min(_ARTEFACT_SAMPLES, _ARTEFACT_VOXELS // len(samples.values)))


def with_artefact(noise: NoiseModel, samples: Samples, band: Band, stokes_i: np.ndarray | None) -> NoiseModel:
    """Adds to a measured model the imaging artefact that all channels share, if the samples show one.

    `stokes_i` (channel, sample) is at the `artefact_samples`, in the unit of Q and U. Its sources are left out.
    """
    some, good = artefact_samples(samples), noise.channel > 0
    sigma = noise.sigma_at(*samples.pixels(some))[good]
    band = replace(Band.of(band.freq_hz[good], band.width_hz[good], noise.channel[good]), covariance=noise.covariance)
    empty = np.ones(len(some), bool)
    if stokes_i is not None:
        snr = np.nanmean(stokes_i[good] / sigma, 0) * len(band) ** 0.5
        # Stokes I has artefacts too, but those are as often negative.
        empty = ~(snr > _SOURCE_I_SIGMA * rms_below_zero(snr))
    values, differences = (part[good][:, some] for part in (samples.spectra, samples.differenced_spectra))
    covariance = measure_artefact(band, values, differences, sigma, empty)
    if not covariance.artefact:
        return noise
    # The measured rms may hold some of the artefact, which steps between channels do not.
    share = min(scatter_ratio(replace(band, covariance=covariance), values, sigma), 1)
    covariance = measure_artefact(band, values, differences, sigma * share, empty)
    return replace(noise, channel=noise.channel * np.float32(share), covariance=covariance)
