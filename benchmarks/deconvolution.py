"""Accuracy of each deconvolver on simulated MGCLS spectra.

    python benchmarks/deconvolution.py rmclean greedy fast adapted    # any of them; results are kept in --out
    python benchmarks/deconvolution.py report                         # the table and the paper's Figs. 5-8
    python benchmarks/deconvolution.py bands                          # `fast` from LOFAR to VLA S band

deconvolution_paper.py adds the `paper` preset to them. Only `rmclean` and `report` need more than numpy, scipy, torch
and safetensors.
"""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path

import cases
import numpy as np
import torch
from scipy.stats import spearmanr

from rmdl_task.faraday import telescopes
from rmdl_task.faraday.band import FWHM_PER_SIGMA, depth_axis_radm2
from rmdl_task.faraday.fitting.explainer import Explainer
from rmdl_task.faraday.fitting.explanation import all_components
from rmdl_task.faraday.fitting.thin_fit import fit_thin
from rmdl_task.faraday.simulate.sources import Draw, Sources, observe
from rmdl_task.networks.device import choose_device
from rmdl_task.networks.model_file import SHIPPED, load_model
from rmdl_task.networks.unet import proposals, training
from rmdl_task.networks.unet.cubes import model_spectrum
from rmdl_task.networks.unet.network import UNet
from rmdl_task.networks.unet.proposals import proposer

HALF_RMSF = 21.5
EXAMPLES = 8  # spectra of each case kept for the figures


def as_arrays(found, spectrum):
    return {name: value.cpu().numpy() for name, value in {**vars(found), "spectrum": spectrum[:EXAMPLES]}.items()}


def rmclean_method(case):
    from rmdl_task.analysis.rm_tools.hogbom import Loop
    from rmdl_task.analysis.rm_tools.rmclean import rmclean
    from rmdl_task.analysis.rm_tools.synthesis import Synthesis, Weighted

    data = case.data.numpy()
    spectra = Weighted.of(data.real, data.imag, np.ones(data.shape, np.float32))
    cleaned = rmclean(
        Synthesis(case.band, case.phi_max, 1), spectra, np.ones(data.shape[1]), Loop(3, 0.1, 1000), every_depth=True
    )
    names = {"rm": "phiPeakPIfit_rm2", "rm_err": "dPhiPeakPIfit_rm2", "pol_int": "ampPeakPIfitEff"}
    names |= {"pol_angle": "polAngle0Fit_deg", "pol_angle_err": "dPolAngle0Fit_deg"}
    return {name: cleaned.maps[key][None] for name, key in names.items()} | {"spectrum": cleaned.components[:EXAMPLES]}


def model_channels(found, band):
    """Q + iU of the first few models, with the spectral index that a Faraday spectrum cannot hold."""
    rm, sigma, flux, angle = (
        torch.tensor(found[name][:, :EXAMPLES]).nan_to_num(0) for name in ("rm", "fwhm", "pol_int", "pol_angle")
    )
    sigma = sigma / FWHM_PER_SIGMA * torch.tensor(found["sigma"][:, :EXAMPLES] + found["delta"][:, :EXAMPLES] > 0)
    flux = flux * (2 * (sigma * band.lambda0_sq_m2) ** 2).exp()
    return observe(
        band, Sources(flux, rm, angle.deg2rad(), sigma, torch.tensor(found["index"][0, :EXAMPLES]))
    ).T.numpy()


def fitting_method(network_for, device):
    def method(case):
        instrument = case.instrument(device)
        first = fit_thin(instrument, case.spectra(device))
        network = network_for(instrument, first)
        found = all_components(Explainer(instrument, network and proposer(network, instrument))(case.spectra(device)))
        depths = torch.tensor(depth_axis_radm2(case.phi_max, case.phi_max / 256), dtype=torch.float32, device=device)
        arrays = as_arrays(found, model_spectrum(found.take(slice(EXAMPLES)), depths, case.band.lambda0_sq_m2))
        return arrays | {"channels": model_channels(arrays, case.band)}

    return method


def percent(hits):
    return 100 * float(np.mean(hits))


def truth_of(case):
    sources = case.sources
    dispersion = sources.dispersion_radm2.abs().numpy()
    surviving = np.exp(-2 * (dispersion * case.band.lambda0_sq_m2) ** 2)
    values = (
        sources.rm_radm2.numpy(),
        np.degrees(sources.angle_rad.numpy()),
        FWHM_PER_SIGMA * dispersion,
        sources.flux.numpy() * surviving,
    )
    return dict(zip(("rm", "pol_angle", "fwhm", "pol_int"), values, strict=True))


def offset(found, case, name):
    difference = found[name][0] - truth_of(case)[name][0]
    return (difference + 90) % 180 - 90 if name == "pol_angle" else difference


def coverage(found, case, name, chosen=slice(None)):
    return (
        percent((np.abs(offset(found, case, name)) < found[f"{name}_err"][0])[chosen])
        if f"{name}_err" in found
        else None
    )


def scatter_over_bound(found, case, chosen=slice(None)):
    return float(
        np.median((np.nan_to_num(np.abs(offset(found, case, "rm")), nan=np.inf) / case.rm_bound().numpy())[chosen])
        / 0.6745
    )


def resolved(found, case):
    true = np.sort(case.sources.rm_radm2.numpy(), 0)
    right_count = np.isfinite(found["rm"]).sum(0) == len(true)
    return percent(right_count & (np.abs(np.sort(found["rm"], 0)[: len(true)] - true).max(0) < 5))


def paper_scores(found, sets):
    """The tests of Gustafsson et al. (2024), in its sections 5.1 and 6.2."""
    high_rm = sets["high_rm"]
    hit, rm = np.abs(offset(found["high_rm"], high_rm, "rm")) < HALF_RMSF, np.abs(truth_of(high_rm)["rm"][0])
    rows = {"% found to 512": percent(hit), "% found to 200": percent(hit[rm < 200])}
    rows["% found beyond 400"] = percent(hit[rm > 400])
    for name, words in (("single", ""), ("noise-free", ", noise-free")):
        case, clear = sets[name], sets[name].snr.numpy() > 8
        rows[f"RM scatter / bound{words}"] = scatter_over_bound(found[name], case, clear)
        if "pol_int" in found[name]:
            ratio = found[name]["pol_int"][0] / truth_of(case)["pol_int"][0]
            rows[f"Measured / true intensity{words}"] = float(np.nanmedian(ratio[clear]))
    for name, words in (("single", "1-10"), ("noise-free", "1-10, noise-free"), ("width", "1-50")):
        if "fwhm" in found[name]:
            clear = sets[name].snr.numpy() > 8
            measured, true = found[name]["fwhm"][0, clear], truth_of(sets[name])["fwhm"][0, clear]
            rows[f"FWHM {words}: bias"] = float(np.nanmedian(measured - true))
            rows[f"FWHM {words}: rank correlation"] = float(spearmanr(measured, true, nan_policy="omit").statistic)
    if "chi2" in found["single"]:
        rows["Median reduced chi^2"] = float(np.nanmedian(found["single"]["chi2"]))
    return rows


def true_spectrum_chi2(case):
    """The median reduced chi^2 of the true Faraday spectra, which hold no spectral index. One screen has 5 unknowns."""
    flat = replace(case.sources, index=0 * case.sources.index, break_hz=None)
    chi2 = (case.data - observe(case.band, flat)).abs().square().mean(0)
    return float(chi2.median()) / (2 * len(case.band) - 5)


def score(found, sets):
    single, wide, faint = sets["single"], sets["width"], sets["faint"]
    clear, clear_wide = single.snr.numpy() > 8, wide.snr.numpy() > 8
    rows = paper_scores(found, sets) | {
        "% of RMs within 1 sigma": coverage(found["single"], single, "rm", clear),
        "% of angles within 1 sigma": coverage(found["single"], single, "pol_angle", clear),
        "Measured / true intensity at S/N 10": float(
            np.nanmedian(found["faint"]["pol_int"][0] / truth_of(faint)["pol_int"][0])
        ),
        "% of intensities within 1 sigma": coverage(found["faint"], faint, "pol_int"),
    }
    if "fwhm" not in found["single"]:
        return rows
    width_offset = offset(found["width"], wide, "fwhm")[clear_wide]
    rows |= {
        "Median FWHM error, rad/m2": float(np.median(np.abs(width_offset))),
        "% of FWHMs 1-50 within 1 sigma": coverage(found["width"], wide, "fwhm", clear_wide),
        "% of FWHMs 1-10 within 1 sigma": coverage(found["single"], single, "fwhm", clear),
        "% of single sources split": percent(np.isfinite(found["single"]["rm"][1])[clear]),
    }
    rows |= {
        f"% of {name} resolved": resolved(found[name], sets[name])
        for name in ("pairs 10-22", "pairs 22-43", "triples 30-60", "unequal indices")
    }
    for name in ("screen", "slab", "skewed", "turbulent"):
        true = truth_of(sets[name])
        rows[f"{name}: median error of the mean RM, rad/m2"] = float(
            np.median(np.abs(found[name]["rm_mean"] - true["rm"][0]))
        )
        rows[f"{name}: measured / true dispersion"] = float(
            np.median(found[name]["rm_dispersion"] * FWHM_PER_SIGMA / true["fwhm"][0])
        )
    # A skewed profile's tail is depolarised. What is left of it turns the angle at this rate in the band.
    tail, rm = sets["skewed"].sources.dispersion_radm2[0].numpy(), sets["skewed"].sources.rm_radm2[0].numpy()
    surviving_rm = rm - tail + tail / (1 + (2 * tail * single.band.lambda0_sq_m2) ** 2)
    rows["skewed: error against the mean of what survives"] = float(
        np.median(np.abs(found["skewed"]["rm_mean"] - surviving_rm))
    )
    return rows


def print_table(title, columns):
    rows = dict.fromkeys(row for column in columns.values() for row in column)
    print(f"| {title} | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for row in rows:
        values = [column.get(row) for column in columns.values()]
        print(f"| {row} | {' | '.join('' if value is None else f'{value:.3g}' for value in values)} |")


def keep(label, found, sets, folder):
    """Prints a method's scores on all the cases, and writes what `report` needs."""
    path, scores = folder / f"deconvolution_{label}.json", score(found, sets)
    path.write_text(json.dumps({"scores": scores}, indent=1))
    kept = {
        f"{case}/{key}": each[key][0] if key in ("rm", "fwhm") else each[key]
        for case, each in found.items()
        for key in ("rm", "fwhm", "spectrum", "channels")
        if key in each
    }
    np.savez_compressed(path.with_suffix(".npz"), **kept)
    print_table("", {label: scores})


def other_bands(method, options):
    bands = {
        "LOFAR HBA, 480": telescopes.LOFAR_HBA,
        "POSSUM, 288": telescopes.POSSUM,
        "MeerKAT L, 4096": telescopes.even_band(856e6, 1712e6, 4096),
        "VLA L, 8": telescopes.even_band(1e9, 2e9, 8),
        "VLA S, 16": telescopes.VLA_S,
    }
    columns = {}
    for name, band in bands.items():
        draw, reach = Draw(options.seed, cases.CPU), min(band.half_sensitivity_radm2, 20 * band.resolution_radm2)
        count = min(options.count, 2**23 // len(band))
        thin, thick = (
            cases.single(draw, count, band, reach, (8, 200)),
            cases.single(draw, count, band, reach, (20, 200), (0, 0.8)),
        )
        found, found_thick = method(thin), method(thick)
        columns[name] = {
            "RM scatter / Cramer-Rao bound": scatter_over_bound(found, thin),
            **{f"% of {key} within 1 sigma": coverage(found, thin, key) for key in ("rm", "pol_angle", "pol_int")},
            "% of fwhm within 1 sigma, thick sources": coverage(found_thick, thick, "fwhm"),
            "% split": percent(np.isfinite(found["rm"][1])),
        }
    print_table("Band, channels", columns)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="+", choices=["rmclean", "greedy", "fast", "adapted", "report", "bands"])
    parser.add_argument("--out", type=Path, default=Path("benchmark_out"))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=4000, help="spectra in each case")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    options.out.mkdir(parents=True, exist_ok=True)
    device, sets = choose_device(options.device), cases.mgcls_cases(options.seed, options.count)

    def shipped():
        return load_model(SHIPPED / "unet.safetensors", proposals.KIND, UNet, device)

    def adapted(instrument, first):
        """Adapted afresh to each case that holds blends, which is where a better proposal could help."""
        blended = (first.leftover.snr > 4).float().mean() > 0.3
        return (training.adapt(shipped(), instrument, first, options.seed) if blended else shipped()).network

    networks = {"greedy": lambda *_: None, "fast": lambda *_: shipped().network, "adapted": adapted}
    for name in options.methods:
        if name == "bands":
            other_bands(fitting_method(networks["fast"], device), options)
        elif name == "report":
            import deconvolution_figures

            results = {
                path.stem.removeprefix("deconvolution_"): path
                for path in sorted(options.out.glob("deconvolution_*.json"))
            }
            print_table("", {label: json.loads(path.read_text())["scores"] for label, path in results.items()})
            print(f"\nMedian reduced chi^2 of the true Faraday spectra: {true_spectrum_chi2(sets['single']):.3g}")
            deconvolution_figures.draw(
                {label: np.load(path.with_suffix(".npz")) for label, path in results.items()}, sets, options.out
            )
        else:
            method = rmclean_method if name == "rmclean" else fitting_method(networks[name], device)
            keep(name, {case_name: method(case) for case_name, case in sets.items()}, sets, options.out)


if __name__ == "__main__":
    main()
