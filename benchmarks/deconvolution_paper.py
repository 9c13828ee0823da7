"""Trains the U-Net of Gustafsson et al. (2024), and scores it on that paper's tests as it learns.

    python benchmarks/deconvolution_paper.py paper                # at full size; deconvolution.py reports it too
    python benchmarks/deconvolution_paper.py paper_16 --width 16
    python benchmarks/deconvolution_paper.py paper_512 --rm_max 512 --sources 1 --phi_step 2    # for its Fig. 8
    python benchmarks/deconvolution_paper.py report

The observation that it trains on is simulated, from the paper's Table 4. It needs only numpy, scipy, torch and
safetensors.
"""

import cases
import deconvolution
import torch
from deconvolution import EXAMPLES, paper_scores
from training_course import Course, print_courses, read_options

from rmdl_task.faraday.band import depth_axis_radm2
from rmdl_task.faraday.fitting.instrument import Instrument
from rmdl_task.faraday.operator import FaradayOperator
from rmdl_task.faraday.simulate.sources import Draw
from rmdl_task.faraday.telescopes import MGCLS
from rmdl_task.networks.device import choose_device
from rmdl_task.networks.model_file import save_model
from rmdl_task.networks.unet import paper, paper_training
from rmdl_task.networks.unet.cubes import restored_size

TYPICAL_PEAK = 100.0  # of Table 4's dirty spectra, in units of the noise


class OneScale(FaradayOperator):
    """Divides all spectra by one number, so that the network sees how bright each is."""

    def network_input(self, polarisation, weight):
        dirty = self.dirty(polarisation, weight)
        return dirty / TYPICAL_PEAK, torch.full_like(dirty.real[:, :1], TYPICAL_PEAK)


def make_operator(phi_max, options, device):
    kind, lambda0_sq_m2 = OneScale if options.one_scale else FaradayOperator, MGCLS.lambda0_sq_m2 * options.mean_phases
    return kind(MGCLS, depth_axis_radm2(max(256, phi_max), options.phi_step), device, lambda0_sq_m2)


def other_read_outs(model, depths, step):
    """The paper's two: its sections 5.2 and 5.1. `model` has the phases of the reference wavelength."""
    size = model.abs()
    height, cell = size.max(1, keepdim=True)
    restored = restored_size(model, step, torch.full_like(height[:, 0], MGCLS.resolution_radm2))
    peak_cell = restored.argmax(1, keepdim=True).clamp(1, len(depths) - 2)
    left, middle, right = (restored.gather(1, peak_cell + side) for side in (-1, 0, 1))
    restored_rm = depths[peak_cell] + step * ((left - right) / (left - 2 * middle + right) / 2).clamp(-1, 1)
    low, distance = size < height / 2, depths - depths[cell]
    above, below = (torch.where(low & (side * distance > 0), side * distance, 1e4).amin(1) for side in (1, -1))
    return {
        "highest cell": {"rm": depths[cell].T, "fwhm": (above + below - step)[None]},
        "restored peak": {"rm": restored_rm.T, "pol_int": middle.T},
    }


def deconvolve(network, case, options, device):
    """The preset's components, and the other ways to read the same dense spectra."""
    operator, spectra = make_operator(case.phi_max, options, device), case.spectra(device)
    depths = spectra.noise.new_tensor(operator.depths_radm2)
    dense = paper.dense_spectrum(network, operator, spectra) * (-2j * depths * operator.lambda0_sq_m2).exp()
    plain, instrument = FaradayOperator(MGCLS, operator.depths_radm2, device), Instrument(MGCLS, case.phi_max, device)
    model = dense * (2j * depths * MGCLS.lambda0_sq_m2).exp()
    found = deconvolution.as_arrays(paper.read_components(dense, plain, instrument, spectra), model[:EXAMPLES])
    return {"preset": found} | {
        name: {key: values.cpu().numpy() for key, values in read.items()}
        for name, read in other_read_outs(model, depths, options.phi_step).items()
    }


def more_options(parser):
    parser.add_argument("--rm_max", type=float, default=200, help="of the observation; Fig. 8 has 512")
    parser.add_argument("--sources", type=int, default=3, help="the most in one of its spectra; Fig. 8 has 1")
    parser.add_argument("--phi_step", type=float, default=1)
    parser.add_argument("--one_scale", action="store_true", help="do not divide each spectrum by its own peak")
    parser.add_argument("--mean_phases", action="store_true", help="refer phases to the mean lambda^2, not to 0")


def main():
    designs = [paper_training.UNetTraining, paper_training.Method]
    options, design, method = read_options(__doc__, designs, count=4000, more=more_options)
    if options.label == "report":
        print_courses("unet", options.out)
        return
    device, sets = choose_device(options.device), cases.mgcls_cases(options.seed, options.count)
    tests = {name: sets[name] for name in ("single", "high_rm", "width", "noise-free")}

    def score(network):
        found = {name: deconvolve(network, case, options, device) for name, case in tests.items()}
        return {
            row if way == "preset" else f"{row} ({way})": value
            for way in found["single"]
            for row, value in paper_scores({name: each[way] for name, each in found.items()}, tests).items()
        }

    observed = cases.table_4(Draw(options.seed + 1, cases.CPU), design.observed, options.rm_max, most=options.sources)
    operator, path = make_operator(observed.phi_max, options, device), options.out / f"unet_{options.label}.safetensors"
    course, checkpoint = Course("unet", options, device, score), path.with_suffix(".checkpoint")
    model = paper_training.train_paper(
        operator, observed.spectra(device), design, options.seed, checkpoint, method, course
    )
    save_model(path, model)
    found = {name: deconvolve(model.network, case, options, device)["preset"] for name, case in sets.items()}
    deconvolution.keep(options.label, found, sets, options.out)


if __name__ == "__main__":
    main()
