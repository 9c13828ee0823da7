"""The prior of the `fast` networks: random bands, and noisy sources of every kind seen through them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..band import TYPICAL_INDEX, Band
from ..batched import PerPixel, channel_power, power, take, where
from ..fitting.competition import LinearisedSky, TermChoice, choose_terms
from ..fitting.current_fit import current_fit
from ..fitting.instrument import Instrument
from ..fitting.thin_fit import ThinFit, fit_thin
from ..noise.covariance import ChannelCovariance
from ..noise.outliers import misfit_sigma, outlier_chi2
from ..spectra import STATED_INDEX_SPREAD, USUAL_INDEX_SCATTER, Spectra
from ..stokes_i import INDEX_MISMATCH
from ..terms import INSTRUMENT_TERMS
from ..terms.leakage import LEAKAGE_LIMIT
from .sources import PROFILES, Draw, Sources, observe
from .systematics import channel_noise, ripple, with_burst, with_leakage, with_spikes

MAX_SPREAD = 0.05  # an index prior narrower than this counts as stated by the user, and gets no curvature
_FAULTY_SIGMA = 2.0  # of the chi^2 that the true sky leaves; under it hardly any term would be accepted
FREQUENCY_RATIOS = (1.1, 4.0)  # from one narrow receiver to 1-4 GHz
TRAINED_CHANNELS = (6, 300)  # narrower channels than that look no different to the networks


@dataclass(frozen=True)
class Population:
    """The mixture of sources on which one network is trained."""

    count_odds: tuple[float, ...]  # of 1, 2, ... components
    thick_chance: float  # that a source has a thick component
    slight_width: float  # the largest dispersion times lambda0^2 of the other components
    snr_range: tuple[float, float]
    unresolved_chance: float = 0.0  # that neighbours are too close for a fit to part them
    known_index_chance: float = 0.0


@dataclass(frozen=True)
class Simulation(PerPixel):
    """Simulated noisy spectra, with the true components of each."""

    spectra: Spectra
    sky: Tensor  # (2, channel, source): their signal, without the instrument's faults
    present: Tensor  # (component, source), as are the next two
    depth: Tensor  # in units of the resolution
    dispersion: Tensor
    thick: Tensor  # (source)

    def as_in_a_run(self, instrument: Instrument) -> list[tuple[Tensor, ThinFit]]:
        """Fits each source with a thin component and its instrument terms, as a run would.

        The terms are chosen beside the true sky, which spares the search that a run makes for it.

        Returns:
            Groups of sources: their places in this simulation, and their thin fits with the terms integrated out.
        """
        plain, thin = self.spectra, fit_thin(instrument, self.spectra)
        residual = plain.data - self.sky
        faulty = misfit_sigma(power(residual), 2 * plain.channels) > _FAULTY_SIGMA
        faulty |= channel_power(residual).amax(0) > outlier_chi2(len(instrument.band))
        parts = [(rows := where(~faulty), thin.take(rows))]
        if len(rows := where(faulty)):
            faulty_thin, no_terms = thin.take(rows), TermChoice.none(plain.take(rows))
            current = current_fit(
                no_terms, take(self.sky, rows), faulty_thin, torch.arange(len(rows), device=rows.device)
            )
            zero = torch.zeros_like(faulty_thin.depth[None])
            sky = LinearisedSky(current.sky[None], faulty_thin.depth[None], zero, zero == 0, zero)
            choice = choose_terms(list(INSTRUMENT_TERMS.values()), no_terms.plain, current, sky)
            parts.append((rows, fit_thin(instrument, choice.applied())))
        return [part for part in parts if len(part[0])]


def _random_covariance(rng: np.random.Generator, channels: int) -> ChannelCovariance:
    """A fifth of the bands are smoothed with three taps, up to Hanning's, and an eighth have an artefact."""
    side = min(0.5, rng.uniform(0.03, 0.8)) * (channels >= 16 and rng.random() < 0.25)
    correlation = tuple(float(lag / (1 + 2 * side**2)) for lag in (2 * side, side**2)) if side else ()
    return ChannelCovariance(correlation, float(0.4 * 15 ** rng.random() * (rng.random() < 0.125)), -rng.random())


def random_instrument(rng: np.random.Generator, device: torch.device) -> Instrument:
    """Draws a band with a random span, channel count, gaps, noise pattern and search range.

    Args:
        rng: The source of random numbers.
        device: Where the instrument's tensors are kept.
    """

    def log_uniform(low: float, high: float) -> float:
        return float(low * (high / low) ** rng.random())

    ratio = (
        1 + log_uniform(FREQUENCY_RATIOS[0] - 1, FREQUENCY_RATIOS[1] - 1)
        if rng.random() < 0.4
        else rng.uniform(1.3, 2.7)
    )
    channels = round(log_uniform(8, 20) if rng.random() < 0.3 else log_uniform(*TRAINED_CHANNELS))
    channels = max(channels, round(8 * (ratio - 1)))
    edges_hz = 1e9 * (np.geomspace if rng.random() < 0.3 else np.linspace)(1, ratio, channels + 1)
    kept = np.ones(channels, bool)
    for _ in range(rng.integers(0, 4)):
        first = rng.integers(1, channels)
        trial = kept.copy()
        trial[first : first + round(rng.uniform(0.02, 0.25) * channels)] = False
        kept = trial if trial.sum() >= max(TRAINED_CHANNELS[0], channels / 2) else kept
    freq_hz = ((edges_hz[1:] + edges_hz[:-1]) / 2)[kept]
    unevenness = rng.uniform(0, 0.5) * (rng.random() < 0.6)
    noise = np.exp(unevenness * (rng.standard_normal(len(freq_hz)) + 2 * rng.standard_normal() * np.log(freq_hz / 1e9)))
    band = replace(Band.of(freq_hz, np.diff(edges_hz)[kept], noise), covariance=_random_covariance(rng, len(freq_hz)))
    widest = max(6.0, min(200.0, 2 * band.half_sensitivity_radm2 / band.resolution_radm2))
    return Instrument(band, log_uniform(3, widest) * band.resolution_radm2, device, leakage_limit=LEAKAGE_LIMIT)


def _depths(instrument: Instrument, population: Population, centre: Tensor, present: Tensor, draw: Draw) -> Tensor:
    shape = present.shape
    kind = draw.choice([0.6, 0.3, 0.1], *shape)
    steps = torch.where(kind == 0, draw.uniform(0.1, 1.5, *shape), draw.uniform(1, 3.5, *shape))
    steps = torch.where(kind == 2, draw.uniform(1, max(2, instrument.max_depth), *shape), steps)
    steps = torch.where(draw.chance(population.unresolved_chance, *shape), draw.uniform(0.01, 0.4, *shape), steps)
    depth = (steps * present).cumsum(0)
    depth = centre + draw.sign(shape[1]) * (depth - (depth[0] + depth[-1]) / 2)
    return depth.clamp(-instrument.max_depth - 0.5, instrument.max_depth + 0.5)


def _index_and_prior(spectra: Spectra, population: Population, draw: Draw, observed: bool) -> tuple[Tensor, Tensor]:
    """The true polarised index, and what is known of it: nothing, the index of Stokes I, or a stated one."""
    count = len(spectra)
    mean, spread = spectra.index_prior
    if not observed:
        known = draw.chance(0.5, count)
        mean = torch.where(known, TYPICAL_INDEX + 0.7 * draw.normal(count), mean)
        spread = torch.where(known, (draw.log_uniform(0.02, 1.2, count).square() + INDEX_MISMATCH**2).sqrt(), spread)
        common = draw.chance(population.known_index_chance, count)
        mean = torch.where(common, draw.uniform(-1.5, 0.5, count), mean)
        spread = torch.where(common, draw.log_uniform(0.7 * STATED_INDEX_SPREAD, MAX_SPREAD, count), spread)
    scatter = USUAL_INDEX_SCATTER * spread * torch.where(draw.chance(0.15, count), 2.2, 1.0)
    return mean + scatter * draw.normal(count), torch.stack([mean, spread])


def _channel_sigma(band: Band, count: int, draw: Draw) -> Tensor:
    """The band's noise, with a stretch of channels lost in some pixels."""
    channels = len(band)
    lost = draw.chance(0.25, count) * draw.uniform(0, min(0.5 * channels, channels - TRAINED_CHANNELS[0]), count)
    position = (torch.arange(channels, device=draw.device)[:, None] - draw.integers(channels, count)) % channels
    sigma = torch.tensor(band.inverse_variance**-0.5, device=draw.device).float()[:, None]
    return torch.where(position < lost.floor(), torch.inf, sigma)


def simulate(
    instrument: Instrument, population: Population, count: int, draw: Draw, like: ThinFit | None = None
) -> Simulation:
    """Draws sources from the prior, and observes them with noise and instrumental faults.

    Args:
        instrument: The band and the search range.
        population: The mixture of sources.
        count: How many spectra to make.
        draw: The source of random numbers.
        like: Observed spectra, whose S/N, depths, flags and indices the sources then take.
    """
    band, response = instrument.band, instrument.response
    shape = (len(population.count_odds), count)
    slot = torch.arange(shape[0], device=draw.device)[:, None]
    components = 1 + draw.choice(list(population.count_odds), count)
    present = slot < components
    if like is None:
        zeros = torch.zeros(len(band), count, device=draw.device)
        empty = Spectra.whiten(response, zeros, zeros, _channel_sigma(band, count, draw))
        # Half are drawn towards depth 0, where real sources gather and wide channels lose least.
        centre = instrument.max_depth * draw.uniform(-1, 1, count) * draw.uniform(0, 2, count).clamp_max(1)
        snr = draw.log_uniform(*population.snr_range, count)
    else:
        rows = draw.integers(len(like.spectra), count)
        empty = like.spectra.take(rows)
        centre = take(like.depth, rows) + 0.3 * draw.normal(count)
        snr = (take(like.snr, rows) * (0.3 * draw.normal(count)).exp()).clamp(*population.snr_range)
    index, index_prior = _index_and_prior(empty, population, draw, observed=like is not None)
    empty = replace(empty, index_prior=index_prior, common=None, inflation=None, scatter=None, gain_error=None)
    if like is None:
        empty, index = with_burst(band, empty, index, draw)
    # A third of the blends are like a core and a lobe.
    index = index + draw.chance(0.3, count) * (slot > 0) * 0.7 * draw.normal(*shape)

    has_thick = draw.chance(population.thick_chance, count)
    thick = has_thick & ((slot == draw.integers(60, count) % components) | draw.chance(0.15, *shape))
    shortest = float(band.lambda_sq_m2.min() / band.lambda0_sq_m2)
    spread = torch.where(
        thick,
        draw.uniform(0.25, min(2.2, 1.3 / shortest), *shape) * draw.uniform(0.6, 1, *shape),
        draw.uniform(-0.3, 1, *shape).clamp_min(0) * population.slight_width,
    )
    # Thick components are brightened to stay visible at the top of the band.
    flux = (
        draw.uniform(0.03, 1, *shape)
        * draw.uniform(0.5, 1, *shape)
        / (-2 * (spread * (1 + shortest) / 2) ** 2).exp().clamp_min(0.1)
    )
    odds = {"screen": 0.5, "slab": 0.2, "internal": 0.1, "skewed": 0.08, "turbulent": 0.12}
    profile = torch.where(
        thick, draw.choice([odds.get(name, 0) for name in PROFILES], *shape), PROFILES.index("screen")
    )
    depth, dispersion = _depths(instrument, population, centre, present, draw), spread / response.reference
    sources = Sources(
        flux=flux * present,
        rm_radm2=depth * band.resolution_radm2,
        angle_rad=draw.uniform(0, torch.pi, *shape),
        dispersion_radm2=dispersion * band.resolution_radm2 * draw.sign(*shape),
        index=index,
        curvature=(draw.chance(0.15, count) & (index_prior[1] > MAX_SPREAD)) * (0.2 * draw.normal(count) - 0.2),
        profile=profile,
    )
    sky, gain = observe(band, sources, draw.generator) * empty.weight, ripple(band, snr, draw)
    sky = sky * snr / (sky * gain).abs().square().sum(0).sqrt().clamp_min(1e-12)
    # The noise is never known exactly, and is sometimes understated.
    true_noise = (0.02 * draw.normal(count)).exp() * (1 + draw.chance(0.1, count) * draw.uniform(0, 0.3, count))
    data = with_spikes(sky * gain + true_noise * channel_noise(band, empty, draw), draw) * (empty.weight != 0)
    spectra = replace(empty, data=torch.stack([data.real, data.imag]))
    if like is None and bool(draw.chance(0.1)):
        spectra = with_leakage(spectra, snr, (depth.abs() + ~present).amin(0), draw)
    return Simulation(spectra, torch.stack([sky.real, sky.imag]), present, depth, dispersion, has_thick)
