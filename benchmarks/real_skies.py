"""What real data hold besides sources and white noise, under default settings: the table of docs/method/real-data.md.

Each case has thin sources that are 5% polarised, unless it says otherwise, and as many empty spectra.
"""

import argparse
import logging
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

import rmdl_task
from rmdl_task.faraday.band import SPEED_OF_LIGHT_M_S
from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.simulate.sources import Sources, observe
from rmdl_task.faraday.telescopes import even_band

WARNINGS = Flag.POOR_FIT | Flag.UNPHYSICAL | Flag.POOR_STOKES_I | Flag.AMBIGUOUS_RM | Flag.BEYOND_RANGE


@dataclass
class Sky:
    """(channel, spectrum) arrays in units of the noise of a channel. The second half of the spectra is empty."""

    rng: np.random.Generator
    freq_hz: np.ndarray  # (channel, 1)
    total: np.ndarray
    signal: np.ndarray
    noise: np.ndarray
    mean_offset: np.ndarray | float = 0.0  # of the true mean RM from that of the first component
    thin: np.ndarray | bool = True

    @property
    def place(self):
        return (self.freq_hz - self.freq_hz.min()) / np.ptp(self.freq_hz)

    def uniform(self, low, high):
        return self.rng.uniform(low, high, self.signal.shape[1])

    def phase(self):
        return np.exp(1j * self.uniform(0, 2 * np.pi))

    def times(self, gain):
        self.total, self.signal = self.total * gain, self.signal * gain


def clean(sky):
    """Nothing else"""


def smoothed(sky):
    """Hanning-smoothed channels"""
    sky.noise = ndimage.convolve1d(sky.noise, np.array([1, 2, 1]) / 6**0.5, 0, mode="wrap")


def spike(sky):
    """One bad voxel of 15 to 1000 sigma"""
    channel = sky.rng.integers(len(sky.noise), size=sky.noise.shape[1])
    sky.noise[channel, np.arange(len(channel))] += 15 * 67 ** sky.uniform(0, 1) * sky.phase()


def leakage(sky):
    """Leakage of 0.3 to 0.6%"""
    sky.signal += sky.total * sky.uniform(0.003, 0.006) * sky.phase()


def burst(sky):
    """A burst a quarter to a half of the band wide, 50% polarised"""
    sky.total /= 10
    sky.times(2 * np.exp(-0.5 * ((sky.place - sky.uniform(0.25, 0.75)) / sky.uniform(0.1, 0.2)) ** 2))


def blends(sky):
    """A third are pairs 0.1 to 1.2 resolutions apart, and the S/N is lower by up to 10"""
    lambda_sq, scale = (SPEED_OF_LIGHT_M_S / sky.freq_hz) ** 2, 10 ** sky.uniform(-1, 0)
    ratio, apart = sky.uniform(0.25, 1) * (sky.uniform(0, 1) < 1 / 3), sky.uniform(0.1, 1.2) * 1.1 / lambda_sq.std()
    sky.signal *= 1 + ratio * sky.phase() * np.exp(2j * apart * lambda_sq)
    sky.times(scale)
    sky.mean_offset, sky.thin = apart * ratio / (1 + ratio), ratio == 0


def cross_hand_phase(sky):
    """A cross-hand phase of up to 30 degrees, and a delay that turns it by up to 10 more"""
    turn = np.radians(sky.uniform(-30, 30) + sky.uniform(-10, 10) * (2 * sky.place - 1))
    sky.signal = sky.signal.real + 1j * sky.signal.imag * np.cos(turn)


def gain_step(sky):
    """A step in gain of 5 to 15% between sub-bands"""
    sky.times(1 + sky.uniform(0.05, 0.15) * (sky.place > sky.uniform(0.3, 0.7)))


def standing_wave(sky):
    """A standing wave of 3 to 8% in the gain"""
    sky.times(1 + sky.uniform(0.03, 0.08) * (sky.phase() * np.exp(2j * np.pi * sky.uniform(2, 5) * sky.place)).real)


def sidelobe(sky):
    """The chromatic sidelobe of a bright source, 10% polarised, at a S/N of 10"""
    pattern = (sky.phase() * np.exp(2j * np.pi * sky.uniform(1, 4) * sky.place)).real * (2 / len(sky.place)) ** 0.5
    sky.total = sky.total + 100 * pattern
    sky.signal = sky.signal + 10 * pattern * sky.phase() * np.exp(
        2j * sky.uniform(-50, 50) * (SPEED_OF_LIGHT_M_S / sky.freq_hz) ** 2
    )


def interference(sky):
    """Five times the stated noise in a tenth of the band"""
    sky.noise *= np.where(np.abs(sky.place - sky.uniform(0.05, 0.95)) < 0.05, 5, 1)


def leakage_rising(sky):
    """Leakage that rises to 1% at the top of the band"""
    sky.signal += sky.total * sky.uniform(0.005, 0.01) * (sky.freq_hz / sky.freq_hz.max()) ** 3 * sky.phase()


def leakage_close(sky):
    """The same, with the source only 0.5 to 1 resolution from RM 0"""
    leakage_rising(sky)


def cross_hand_turned(sky):
    """The same, in feeds at any parallactic angle"""
    feeds = sky.phase()
    sky.signal /= feeds
    cross_hand_phase(sky)
    sky.signal *= feeds


def several(sky):
    """Smoothed channels, a bad voxel, the cross-hand phase and the rising leakage together"""
    for effect in (cross_hand_phase, leakage_rising, smoothed, spike):
        effect(sky)


EFFECTS = [clean, blends, smoothed, spike, burst, leakage, leakage_rising, leakage_close, cross_hand_phase]
EFFECTS += [cross_hand_turned, several, gain_step, standing_wave, sidelobe, interference]


def row(effect, band, count, snr, seed):
    rng, shape = np.random.default_rng(seed), (len(band), 2 * count)
    resolutions = (0.5, 1) if effect is leakage_close else (1, 4)
    rm = rng.choice([-1, 1], count) * rng.uniform(*resolutions, count) * band.resolution_radm2
    parts = (np.ones(count), rm, rng.uniform(0, np.pi, count), np.zeros(count))
    signal = observe(band, Sources(*(torch.tensor(part[None]) for part in parts), torch.full((count,), -0.7))).numpy()
    total = np.repeat((band.freq_hz[:, None] / band.reference_hz) ** -0.7, count, 1) / 0.05
    scale = snr / np.linalg.norm(signal, axis=0)
    total, signal = (np.c_[part * scale, 0 * part] for part in (total, signal))
    sky = Sky(rng, band.freq_hz[:, None], total, signal, rng.standard_normal(shape) + 1j * rng.standard_normal(shape))
    effect(sky)
    data, total = sky.signal + sky.noise, sky.total + rng.standard_normal(shape)
    found = rmdl_task.analyse(band.freq_hz, data.real, data.imag, 1.0, total, stages=["unet", "cnn"], phi_max=500)
    of_sources = {name: values[:count] for name, values in found.items() if values.shape == (2 * count,)}
    offset, thin = (np.broadcast_to(part, 2 * count)[:count] for part in (sky.mean_offset, sky.thin))
    off, silent = (
        np.abs(of_sources["unet_rm_mean"] - rm - offset) / of_sources["unet_rm_mean_err"],
        found["flags"] & WARNINGS == 0,
    )
    shares = [
        (np.abs(of_sources["unet_rm"] - rm) < of_sources["unet_rm_err"])[thin],
        ~(off < 4) & silent[:count],
        ((of_sources["unet_n_components"] != 1) & silent[:count])[thin],
        (~(of_sources["cnn_p_complex"] <= 0.5) & silent[:count])[thin],
        (np.isfinite(found["unet_rm"]) & silent)[count:],
        ~silent[:count],
    ]
    return f"| {effect.__doc__} | " + " | ".join(f"{100 * np.mean(share):.1f}" for share in shares) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="sources a case")
    parser.add_argument("--channels", type=int, default=96, help="from 900 to 1670 MHz")
    parser.add_argument("--snr", type=float, default=200, help="over the band")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| In the data | Within 1 sigma | Over 4 sigma | Split | Called complex | Empty detected | Flagged |")
    print("|---" * 7 + "|")
    for effect in EFFECTS:
        print(row(effect, even_band(900e6, 1670e6, options.channels), options.count, options.snr, options.seed))


if __name__ == "__main__":
    main()
