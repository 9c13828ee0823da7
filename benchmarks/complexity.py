"""Accuracy of each test of Faraday complexity, on Table 1 of Brown et al. (2019).

    python benchmarks/complexity.py fast fast_free likelihood rm_tools    # any of them; results are kept in --out
    python benchmarks/complexity.py report                                # the tables, and its Figs. 5 and 6
    python benchmarks/complexity.py calibration                           # `fast` on other bands, and when faint

complexity_paper.py adds the `paper` preset to them. Only `rm_tools`, `report` and `calibration` need more than numpy,
scipy, torch and safetensors.
"""

import argparse
import logging
from pathlib import Path

import cases
import numpy as np
import torch

from rmdl_task.faraday.fitting.instrument import Instrument
from rmdl_task.faraday.fitting.least_squares import minimise
from rmdl_task.faraday.fitting.thin_fit import fit_thin
from rmdl_task.faraday.simulate.sources import Draw
from rmdl_task.faraday.spectra import Spectra
from rmdl_task.faraday.telescopes import POSSUM_EARLY
from rmdl_task.faraday.terms import THIN
from rmdl_task.faraday.terms.leakage import LEAKAGE_LIMIT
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


def default_instrument(device):
    return Instrument(POSSUM_EARLY, 100, device, leakage_limit=LEAKAGE_LIMIT)


def make_method(name, device):
    instrument = default_instrument(device)
    if name == "rm_tools":
        return rm_tools_scores
    if name == "likelihood":
        return lambda spectra, _: {name: likelihood_ratio(instrument, fit_thin(instrument, spectra.with_index(0)))}
    network = load_model(SHIPPED / "cnn.safetensors", fast.KIND, Inception, device).network
    return lambda spectra, _: {name: cases.p_complex(network, instrument, spectra, 0 if name == "fast" else None)[0]}


def table_one_chunks(count, seed):
    draw = Draw(seed, torch.device("cpu"))
    return (paper.table_one(POSSUM_EARLY, CHUNK, draw) for _ in range(count // CHUNK))


def apply(method, tables, device):
    """For each score that the method gives, its values beside the truth."""
    response, parts = default_instrument(device).response, []
    for table in tables:
        data = table.polarisation.to(device).T.contiguous()
        scores = method(Spectra.whiten(response, data.real, data.imag, table.channel_noise[None].to(device)), table)
        truth = {"second": table.second_amplitude, "separation": table.separation_radm2, "noise": table.channel_noise}
        parts.append(truth | scores)
    columns = {key: torch.cat([part[key] for part in parts]).cpu().numpy() for key in parts[0]}
    truth = {key: columns.pop(key) for key in truth}
    return {label: {"score": score, **truth} for label, score in columns.items()}


def keep(results, folder):
    for label, found in results.items():
        np.savez_compressed(folder / f"complexity_{label}.npz", **found)


def error_rates(found):
    """In %: false positives and negatives at a threshold of one half, in all sources and after the paper's cuts."""
    double = found["second"] > 0
    kept = (found["noise"] < 0.2) & (~double | ((found["second"] > 0.1) & (found["separation"] > 2.3)))
    wrong = (found["score"] > 0.5) != double
    kinds = {
        "% FP": ~double,
        "% FN": double,
        "% FP after the cuts": ~double & kept,
        "% FN after the cuts": double & kept,
    }
    return {"% right": 100 * (~wrong).mean()} | {name: 100 * wrong[chosen].mean() for name, chosen in kinds.items()}


def missed(found, false_positive_rate):
    """The % of complex sources under the threshold that gives this rate."""
    score, double = found["score"], found["second"] > 0
    return 100 * (score[double] <= np.quantile(score[~double], 1 - false_positive_rate)).mean()


def print_tables(results):
    print(
        "| Method | Sources | Simple: right, wrong | Complex: "
        "right, wrong | % right | % FP | % FN | After the cuts: % FP | % FN |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    at_equal_rates = []
    for name, found in results.items():
        score, double = found["score"], found["second"] > 0
        if name.startswith(("fast", "paper")):
            wrong = (score > 0.5) != double
            counts = [f"{(~wrong & kind).sum()}, {(wrong & kind).sum()}" for kind in (~double, double)]
            rates = [f"{rate:.2f}" for rate in error_rates(found).values()]
            print(f"| {name} | {len(score)} | {' | '.join(counts + rates)} |")
        rates = [f"{missed(found, rate):.1f}" for rate in (0.003, 0.01, 0.03)]
        at_equal_rates.append(f"| {name} | {len(score)} | {' | '.join(rates)} |")
    print(
        "\n| % of complex sources missed | Sources | At 0.3% FP | At 1% | At 3% |\n|---|---|---|---|---|",
        *at_equal_rates,
        sep="\n",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "methods", nargs="+", choices=["fast", "fast_free", "likelihood", "rm_tools", "report", "calibration"]
    )
    parser.add_argument("--out", type=Path, default=Path("benchmark_out"))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100_000, help="test sources")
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
            count = min(options.count, RM_TOOLS_COUNT) if name == "rm_tools" else options.count
            keep(apply(make_method(name, device), table_one_chunks(count, options.seed), device), options.out)


if __name__ == "__main__":
    main()
