"""Simulated test sets with known answers. Needs only numpy, scipy, torch and safetensors."""

from dataclasses import dataclass, replace

import torch

from rmdl_task.faraday.band import FWHM_PER_SIGMA, Band
from rmdl_task.faraday.fitting.explainer import Explainer
from rmdl_task.faraday.fitting.instrument import Instrument
from rmdl_task.faraday.fitting.thin_fit import fit_thin
from rmdl_task.faraday.simulate.sources import PROFILES, Draw, Sources, observe
from rmdl_task.faraday.spectra import Spectra
from rmdl_task.faraday.telescopes import MGCLS
from rmdl_task.faraday.terms.leakage import LEAKAGE_LIMIT
from rmdl_task.networks.cnn import fast

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Case:
    """Fluxes are in units of the noise of the whole band."""

    band: Band
    phi_max: float
    sources: Sources
    signal: torch.Tensor
    data: torch.Tensor

    @classmethod
    def of(cls, band, phi_max, sources, draw, snr=None, signal=None):
        signal = observe(band, sources, draw.generator) if signal is None else signal
        if snr is not None:
            scale = snr / signal.abs().square().mean(0).sqrt()
            signal, sources = signal * scale, replace(sources, flux=sources.flux * scale)
        return cls(band, phi_max, sources, signal, signal + len(band) ** 0.5 * draw.noise(*signal.shape))

    @property
    def snr(self):
        return self.signal.abs().square().mean(0).sqrt()

    def instrument(self, device=CPU):
        """As in a run with the default settings."""
        return Instrument(self.band, self.phi_max, device, leakage_limit=LEAKAGE_LIMIT)

    def spectra(self, device=CPU):
        data = self.data.to(device)
        return Spectra.whiten(
            self.instrument(device).response,
            data.real,
            data.imag,
            torch.full((len(self.band), 1), len(self.band) ** 0.5, device=device),
        )

    def rm_bound(self):
        """Cramer-Rao, for one component of known shape but unknown amplitude and angle."""
        step = 1e-3 * self.band.resolution_radm2
        above, below = (
            observe(self.band, replace(self.sources, rm_radm2=self.sources.rm_radm2 + d)) for d in (step, -step)
        )
        slope = (above - below) / (2 * step)
        overlap = (self.signal.conj() * slope).mean(0).abs().square()
        return (slope.abs().square().mean(0) - overlap / self.snr.square()).rsqrt()


def _mgcls(rm, fwhm, flux_at_856, draw, phi_max):
    count = rm.shape[1]
    index, break_hz = draw.uniform(-3, 0, count), draw.uniform(1e9, 1e10, count)
    flux = flux_at_856 * (MGCLS.reference_hz / 856e6) ** index * (-MGCLS.reference_hz / break_hz).exp()
    sources = Sources(flux, rm, draw.uniform(0, torch.pi, *rm.shape), fwhm / FWHM_PER_SIGMA, index, break_hz=break_hz)
    return Case.of(MGCLS, phi_max, sources, draw)


def table_4(draw, count, rm_max=200, fwhm_max=10, most=1):
    """Table 4 of Gustafsson et al. (2024). Its amplitude is the Gaussian's peak on cells of 1 rad/m2."""
    shape = (most, count)
    fwhm, present = draw.uniform(1, fwhm_max, *shape), torch.arange(most)[:, None] <= draw.integers(most, count)
    flux = draw.uniform(0, 50, *shape) * fwhm * 1.0645 * present
    return _mgcls(draw.uniform(-rm_max, rm_max, *shape), fwhm, flux, draw, max(256, rm_max))


def blend(draw, count, parts, near, far):
    rm = torch.cat([draw.uniform(-150, 50, 1, count), draw.uniform(near, far, parts - 1, count)]).cumsum(0)
    return _mgcls(rm, draw.uniform(1, 10, parts, count), draw.uniform(100, 400, parts, count), draw, 256)


def own_indices(draw, count):
    """Unlike the networks' prior: pairs 22-43 rad/m2 apart whose two parts have different spectral indices."""
    pair = blend(draw, count, 2, 22, 43).sources
    index = draw.uniform(-1.5, -0.3, count)
    parts = [
        Sources(
            *(field[k : k + 1] for field in (pair.flux, pair.rm_radm2, pair.angle_rad, pair.dispersion_radm2)),
            index + 0.6 * k,
        )
        for k in range(2)
    ]
    return Case.of(MGCLS, 256, pair, draw, signal=sum(observe(MGCLS, part) for part in parts))


def single(draw, count, band, phi_max, snr, spread=(0, 0), profile="screen"):
    """One component, whose dispersion times lambda0^2 lies in the range `spread`."""
    shape = (1, count)
    sources = Sources(
        flux=torch.ones(shape),
        rm_radm2=draw.uniform(-0.8 * phi_max, 0.8 * phi_max, *shape),
        angle_rad=draw.uniform(0, torch.pi, *shape),
        dispersion_radm2=draw.uniform(*spread, *shape) / band.lambda0_sq_m2,
        index=draw.uniform(-1.5, 0, count),
        profile=None if profile == "screen" else torch.full(shape, PROFILES.index(profile)),
    )
    return Case.of(band, phi_max, sources, draw, draw.log_uniform(*snr, count))


def mgcls_cases(seed, count):
    draw = Draw(seed, CPU)
    noisy = table_4(draw, 2 * count)
    return {
        "single": noisy,
        "noise-free": replace(noisy, data=noisy.signal),
        "high_rm": table_4(draw, 2 * count, rm_max=512),
        "width": table_4(draw, 2 * count, fwhm_max=50),
        "faint": single(draw, count, MGCLS, 256, (10, 10)),
        "pairs 10-22": blend(draw, count, 2, 10, 22),
        "pairs 22-43": blend(draw, count, 2, 22, 43),
        "triples 30-60": blend(draw, count, 3, 30, 60),
        "unequal indices": own_indices(draw, count),
        **{
            profile: single(draw, count, MGCLS, 128, (30, 100), (0.3, 1.2), profile)
            for profile in PROFILES
            if profile != "thin"
        },
    }


def p_complex(network, instrument, spectra, index=None):
    """As the `cnn` stage gives it by itself, with `index` as `cnn_spectral_index`; and each spectrum's S/N."""
    found = spectra.noise.new_empty(2, len(spectra))
    for part in Explainer(instrument, needs_components=False)(spectra):
        thin = part.thin if index is None else fit_thin(instrument, part.thin.spectra.with_index(index))
        found[:, part.pixel] = torch.stack([fast.classify(network, instrument, thin)[0], thin.snr])
    return found
