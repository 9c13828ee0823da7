"""Spectra a second through detection, the fit and both networks. Needs only numpy, scipy, torch and safetensors.

    python benchmarks/gpu.py [--device cuda] [--batch 20000 1000000]

Every spectrum has a source, and a third hold two components. The time includes the copies to the device and back.
A batch of POSSUM has a quarter as many spectra.
"""

import argparse
import statistics
import time

import torch
from polarised_spectra import polarised_spectra

from rmdl_task.faraday.fitting.explainer import Explainer
from rmdl_task.faraday.fitting.explanation import all_components
from rmdl_task.faraday.fitting.instrument import Instrument
from rmdl_task.faraday.fitting.thin_fit import beyond_range
from rmdl_task.faraday.simulate.sources import Draw
from rmdl_task.faraday.spectra import Spectra
from rmdl_task.faraday.telescopes import MGCLS, POSSUM
from rmdl_task.faraday.terms.leakage import LEAKAGE_LIMIT
from rmdl_task.networks.cnn import fast as cnn
from rmdl_task.networks.cnn.network import Inception
from rmdl_task.networks.device import choose_device, use_full_precision
from rmdl_task.networks.model_file import SHIPPED, load_model
from rmdl_task.networks.unet import proposals
from rmdl_task.networks.unet.network import UNet
from rmdl_task.networks.unet.proposals import proposer


def clock(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def matrix_rate_gflops(device):
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=device)
    matrix @ matrix
    began = clock(device)
    for _ in range(5):
        matrix @ matrix
    return 10 * size**3 / (clock(device) - began) / 1e9


@torch.inference_mode()
def measure(band, count, device, repeats):
    unet = load_model(SHIPPED / "unet.safetensors", proposals.KIND, UNet, device).network
    classifier = load_model(SHIPPED / "cnn.safetensors", cnn.KIND, Inception, device).network
    instrument, draw, rounds = Instrument(band, 256, device, leakage_limit=LEAKAGE_LIMIT), Draw(0, device), []
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    for _ in range(repeats + 1):
        data, rm = polarised_spectra(band, count, draw)
        q, u = data.real.cpu().contiguous(), data.imag.cpu().contiguous()
        times = [clock(device)]
        spectra = Spectra.whiten(
            instrument.response, q.to(device), u.to(device), torch.ones(len(band), 1, device=device)
        )
        instrument.search.peak(spectra.data, spectra.weight).snr.cpu()
        times.append(clock(device))
        parts = list(Explainer(instrument, proposer(unet, instrument))(spectra))
        for part in parts:
            beyond_range(instrument, part.thin).cpu()
        found = {name: values.to("cpu", non_blocking=True) for name, values in vars(all_components(parts)).items()}
        times.append(clock(device))
        for part in parts:
            cnn.classify(classifier, instrument, part.thin)[0].cpu()
        times.append(clock(device))
        rounds.append(torch.tensor(times, dtype=torch.float64).diff().tolist())
    stages = [1e6 * statistics.median(stage) / count for stage in zip(*rounds[1:], strict=True)]
    right = 100 * ((found["rm"][0] - rm.cpu()).abs() < 10).float().mean()
    peak = f"{torch.cuda.max_memory_allocated(device) / 1e9:.1f}" if device.type == "cuda" else ""
    cells = [
        len(band),
        f"{count:,}",
        f"{1e6 / sum(stages):,.0f}",
        *(f"{us:.3g}" for us in stages),
        f"{right:.1f}",
        peak,
    ]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--batch", type=int, nargs="+", help="spectra at once with 12 channels")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    device = choose_device(options.device)
    torch.set_num_threads(1)
    use_full_precision()
    batches = options.batch or ((20_000, 200_000, 2_000_000) if device.type == "cuda" else (10_000,))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "one CPU core"
    print(f"{name}, torch {torch.__version__}: float32 matrix products at {matrix_rate_gflops(device):,.0f} GFLOP/s\n")
    print(
        "| Channels | Batch | Spectra/s | Detection, us | Fits and U-Net, us | CNN, us | % of RMs "
        "right | GPU memory, GB |"
    )
    print("|---" * 8 + "|")
    for band, share in ((MGCLS, 1), (POSSUM, 4)):
        for batch in batches:
            measure(band, batch // share, device, options.repeats)


if __name__ == "__main__":
    main()
