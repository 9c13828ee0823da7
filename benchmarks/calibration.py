"""The `fast` classifier beyond the paper's test: its reliability, and its errors against S/N on several bands."""

import cases
import numpy as np
import torch
from matplotlib.figure import Figure

from rmdl_task.faraday import telescopes
from rmdl_task.faraday.simulate.population import random_instrument, simulate
from rmdl_task.faraday.simulate.sources import Draw, Sources
from rmdl_task.networks.cnn import fast
from rmdl_task.networks.cnn.network import Inception
from rmdl_task.networks.model_file import SHIPPED, load_model

SNRS = (5.5, 7, 10, 20, 50, 200, 1000)


def reliability(network, seed, folder):
    """On random bands that training never saw, with the sources reweighted to the stated prior."""
    rng, draw, parts = np.random.default_rng(seed + 1000), Draw(seed + 1000, cases.CPU), []
    for _ in range(200):
        instrument = random_instrument(rng, cases.CPU)
        truth = simulate(instrument, fast.POPULATION, 500, draw)
        true_class = torch.where(truth.thick, 3, 1 + truth.present[1])
        for rows, thin in truth.as_in_a_run(instrument):
            found = fast.classify(network, instrument, thin)
            parts.append(torch.stack([*found, true_class[rows], thin.snr, fast.complex_prior(thin.snr)]))
    p_complex, called, true_class, snr, prior = torch.cat(parts, 1).numpy()
    is_complex = true_class > 1
    weight = np.where(is_complex, prior / is_complex.mean(), (1 - prior) / (1 - is_complex.mean()))

    figure = Figure((5, 4.6), layout="constrained")
    axes, bins = figure.subplots(), np.minimum(10 * p_complex, 9).astype(int)
    for label, chosen in (
        ("S/N under 15", snr < 15),
        ("15 to 150", (snr >= 15) & (snr < 150)),
        ("over 150", snr >= 150),
    ):
        total, stated, seen = (
            np.bincount(bins[chosen], (weight * value)[chosen], 10) for value in (1, p_complex, is_complex)
        )
        axes.plot((stated / total)[total > 50], (seen / total)[total > 50], "o-", label=label)
        print(f"Mean calibration error, {label}: {np.abs(stated - seen).sum() / total.sum():.3f}")
    axes.axline((0, 0), slope=1, color="grey", lw=0.8)
    axes.set(xlabel="cnn_p_complex", ylabel="Share that is complex", xlim=(0, 1), ylim=(0, 1))
    axes.legend(frameon=False)
    figure.savefig(folder / "reliability.png", dpi=110)

    print("\n| Truth, S/N over 15 | % called thin | several thin | thick |\n|---|---|---|---|")
    for code, name in fast.CLASSES.items():
        chosen = called[(true_class == code) & (snr > 15)]
        print(f"| {name} | {' | '.join(f'{100 * np.mean(chosen == other):.1f}' for other in fast.CLASSES)} |")


def against_snr(network, seed):
    draw, count = Draw(seed, cases.CPU), 4000

    def thin(band, phi_max):
        return lambda snr: cases.single(draw, count, band, phi_max, (snr, snr))

    def pair(snr):
        rm = draw.uniform(-100, 100, count) + torch.tensor([[0], [telescopes.MGCLS.resolution_radm2 / 2]])
        sources = Sources(
            torch.ones(2, count), rm, draw.uniform(0, torch.pi, 2, count), 0 * rm, draw.uniform(-1.5, 0, count)
        )
        return cases.Case.of(telescopes.MGCLS, 256, sources, draw, snr)

    rows = {
        "Thin, MGCLS": thin(telescopes.MGCLS, 256),
        "Thin, POSSUM to 500 rad/m2": thin(telescopes.POSSUM, 500),
        "Thin, POSSUM to 8000 rad/m2": thin(telescopes.POSSUM, 8000),
        "Thin, LOFAR HBA": thin(telescopes.LOFAR_HBA, 100),
        "Thin, VLA S": thin(telescopes.VLA_S, 1500),
        "Equal pair half a resolution apart, MGCLS": pair,
        "FWHM 30 rad/m2, MGCLS": lambda snr: cases.single(draw, count, telescopes.MGCLS, 128, (snr, snr), (0.82, 0.82)),
    }
    print(f"\n| % called complex at S/N | {' | '.join(map(str, SNRS))} |\n|---|{'---|' * len(SNRS)}")
    for name, make in rows.items():
        shares = []
        for case in map(make, SNRS):
            instrument = case.instrument()
            p_complex, snr = cases.p_complex(network, instrument, case.spectra())
            shares.append(100 * (p_complex[snr > case.band.false_alarm_snr(case.phi_max)] > 0.5).float().mean())
        print(f"| {name} | {' | '.join(f'{share:.1f}' for share in shares)} |")


def main(seed, folder):
    network = load_model(SHIPPED / "cnn.safetensors", fast.KIND, Inception, cases.CPU).network
    reliability(network, seed, folder)
    against_snr(network, seed)
