"""Accuracy of each test of Faraday complexity, on Table 1 of Brown et al. (2019).

    python benchmarks/complexity.py fast fast_free paper likelihood rm_tools    # any of them; results are kept in --out
    python benchmarks/complexity.py report                                      # the tables, and its Figs. 5 and 6
    python benchmarks/complexity.py calibration                                 # `fast` on other bands, and when faint

Only `rm_tools`, `report` and `calibration` need more than numpy, scipy, torch and safetensors.
"""

import argparse
import json
import logging
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from rmdl_task.faraday.fitting.instrument import Instrument
from rmdl_task.faraday.fitting.least_squares import minimise
from rmdl_task.faraday.fitting.thin_fit import fit_thin
from rmdl_task.faraday.models import THIN
from rmdl_task.faraday.response import Response
from rmdl_task.faraday.simulate.sources import Draw
from rmdl_task.faraday.spectra import Spectra
from rmdl_task.faraday.telescopes import POSSUM_EARLY
from rmdl_task.networks.cnn import fast, paper
from rmdl_task.networks.cnn.network import Inception
from rmdl_task.networks.device import choose_device
from rmdl_task.networks.model_file import SHIPPED, load_model

CHUNK = 500
RM_TOOLS_COUNT = 4000  # sigma_add takes tens of milliseconds a source


def rm_tools_scores(spectra, table):
    from rmdl_task.analysis.rm_tools.complexity import second_moment_radm2, sigma_add
    from rmdl_task.analysis.rm_tools.hogbom import Loop
    from rmdl_task.analysis.rm_tools.rmclean import rmclean
    from rmdl_task.analysis.rm_tools.synthesis import Synthesis, Weighted

    data = table.polarisation.T.cpu().numpy()
    sigma, synthesis = np.broadcast_to(table.channel_noise.cpu().numpy(), data.shape), Synthesis(POSSUM_EARLY, 100, 0.5)
    cleaned = rmclean(
        synthesis,
        Weighted.of(data.real, data.imag, sigma),
        spectra.noise.cpu().numpy(),
        Loop(3, 0.1, 1000),
        every_depth=True,
    )
    peaks = np.stack([cleaned.maps[name] for name in ("ampPeakPIfitEff", "polAngle0Fit_deg", "phiPeakPIfit_rm2")], 1)
    return {
        "sigma_add": torch.tensor(
            [sigma_add(POSSUM_EARLY.freq_hz, data[:, n], sigma[:, n], *peak) for n, peak in enumerate(peaks)]
        ),
        "second moment": torch.tensor([second_moment_radm2(synthesis.depths_radm2, row) for row in cleaned.components]),
    }


def likelihood_ratio(instrument, first):
    """How far chi^2 falls with a second thin component, from the better of two starts."""
    (depth, index), model = first.fit.parameters, instrument.model(THIN, THIN)
    starts = torch.stack([depth, first.leftover.depth, index]), torch.stack([depth - 0.1, depth + 0.1, index])
    return first.fit.cost - torch.stack([minimise(model, first.spectra, start).cost for start in starts]).amin(0)


def make_method(name, options, device):
    instrument = Instrument(POSSUM_EARLY, 100, device)

    def flat(spectra):
        return fit_thin(instrument, spectra.with_index(0))

    if name == "rm_tools":
        return rm_tools_scores
    if name == "likelihood":
        return lambda spectra, _: {name: likelihood_ratio(instrument, flat(spectra))}
    if name == "paper":
        recipe, began = paper.ClassifierTraining(options.width, options.epochs), time.monotonic()
        model = paper.train_paper(POSSUM_EARLY, recipe, options.seed + 1, device, options.out / "cnn.checkpoint")
        notes = {**asdict(recipe), "minutes": (time.monotonic() - began) / 60, "history": model.card["history"]}
        (options.out / "complexity_paper.json").write_text(json.dumps(notes))
        operator = paper.make_operator(POSSUM_EARLY, device)
        return lambda spectra, _: {name: paper.classify(model.network, operator, spectra)[0]}
    network = load_model(SHIPPED / "cnn.safetensors", fast.KIND, Inception, device).network
    return lambda spectra, _: {
        name: fast.classify(network, instrument, flat(spectra) if name == "fast" else fit_thin(instrument, spectra))[0]
    }


def run_method(name, options, device):
    method, draw, parts = make_method(name, options, device), Draw(options.seed, torch.device("cpu")), []
    for _ in range((min(options.count, RM_TOOLS_COUNT) if name == "rm_tools" else options.count) // CHUNK):
        table = paper.table_one(POSSUM_EARLY, CHUNK, draw)
        data = table.polarisation.T.contiguous().to(device)
        scores = method(
            Spectra.whiten(
                Response.of(POSSUM_EARLY, device), data.real, data.imag, table.channel_noise[None].to(device)
            ),
            table,
        )
        parts.append(
            {
                "second": table.second_amplitude,
                "separation": table.separation_radm2,
                "noise": table.channel_noise,
                **scores,
            }
        )
    columns = {key: torch.cat([part[key].cpu() for part in parts]).numpy() for key in parts[0]}
    truth = {key: columns.pop(key) for key in ("second", "separation", "noise")}
    for label, score in columns.items():
        np.savez_compressed(options.out / f"complexity_{label}.npz", score=score, **truth)


def print_tables(results):
    print(
        "| Method | Sources | Simple: right, wrong | Complex: "
        "right, wrong | % right | % FP | % FN | After the cuts: % FP | % FN |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    at_equal_rates = []
    for name, found in results.items():
        score, double = found["score"], found["second"] > 0
        kept = (found["noise"] < 0.2) & (~double | ((found["second"] > 0.1) & (found["separation"] > 2.3)))
        if name.startswith(("fast", "paper")):
            wrong = (score > 0.5) != double
            counts = [f"{(~wrong & kind).sum()}, {(wrong & kind).sum()}" for kind in (~double, double)]
            rates = [100 * wrong[chosen].mean() for chosen in (~double, double, ~double & kept, double & kept)]
            print(
                f"| {name} | {len(score)} | {' | '.join(counts)} | {100 * (~wrong).mean():.1f} | "
                f"{' | '.join(f'{rate:.2f}' for rate in rates)} |"
            )
        missed = [100 * (score[double] <= np.quantile(score[~double], 1 - rate)).mean() for rate in (0.003, 0.01, 0.03)]
        at_equal_rates.append(f"| {name} | {len(score)} | {' | '.join(f'{rate:.1f}' for rate in missed)} |")
    print(
        "\n| % of complex sources missed | Sources | At 0.3% FP | At 1% | At 3% |\n|---|---|---|---|---|",
        *at_equal_rates,
        sep="\n",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "methods", nargs="+", choices=["fast", "fast_free", "paper", "likelihood", "rm_tools", "report", "calibration"]
    )
    parser.add_argument("--out", type=Path, default=Path("benchmark_out"))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100_000, help="test sources")
    parser.add_argument("--width", type=int, default=paper.ClassifierTraining.width, help="of `paper`")
    parser.add_argument("--epochs", type=int, default=paper.ClassifierTraining.epochs, help="of `paper`")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    options.out.mkdir(parents=True, exist_ok=True)
    device = choose_device(options.device)
    for name in options.methods:
        if name == "report":
            import complexity_figures

            results = {
                path.stem.removeprefix("complexity_"): dict(np.load(path))
                for path in sorted(options.out.glob("complexity_*.npz"))
            }
            print_tables(results)
            complexity_figures.draw_paper_figures(
                {key: results[key] for key in ("paper", "fast") if key in results}, options.out
            )
        elif name == "calibration":
            import calibration

            calibration.main(options.seed, options.out)
        else:
            run_method(name, options, device)


if __name__ == "__main__":
    main()
