"""What every term in the table must do, so that a new one is tested by being named there."""

import numpy as np
import pytest
import torch
from qu_truth import envelope as true_envelope
from signals import CPU, C, whiten

from rmdl_task.faraday.batched import scaled
from rmdl_task.faraday.fitting.instrument import Instrument
from rmdl_task.faraday.telescopes import MGCLS, POSSUM
from rmdl_task.faraday.terms import SCREEN, SKY_TERMS

each_term = pytest.mark.parametrize("term", SKY_TERMS.values(), ids=SKY_TERMS)
VARIANCE = torch.tensor([[0.02]])


def unit_spectra(band):
    return whiten(band, np.ones((len(band), 1), complex))


@each_term
def test_spectrum_is_the_channel_average_of_the_envelope(term):
    model, radm2 = Instrument(MGCLS, 256, CPU).model(term), MGCLS.resolution_radm2
    parameters = model.start(torch.tensor([[3.0]]), VARIANCE, torch.tensor([-1.0]))
    own, spectra = model.runs[0].term_params(parameters), unit_spectra(MGCLS)
    found = torch.complex(*model.shapes(parameters, spectra)[0][0, ..., 0]).numpy() * len(MGCLS) ** 0.5

    hz = MGCLS.freq_hz + np.linspace(-0.5, 0.5, 201)[1::2, None] * MGCLS.width_hz
    lambda_sq, reference = radm2 * (C / hz) ** 2, spectra.reference
    envelope = true_envelope(term.name, *(width.item() for width in term.widths(own)), lambda_sq)
    expected = (envelope * MGCLS.reference_hz / hz * np.exp(6j * (lambda_sq - reference.item()))).mean(0)
    size = term.surviving(own, reference.item(), reference)[0] / term.envelope(*term.widths(own), reference).abs()
    assert np.linalg.norm(found - size.item() * expected) < 0.005 * np.linalg.norm(found)


@each_term
@pytest.mark.parametrize("beside", [(), (SCREEN,)], ids=["alone", "in_a_blend"])
def test_derivatives_match_finite_differences(term, beside):
    model, spectra = Instrument(POSSUM, 500, CPU).model(term, *beside), unit_spectra(POSSUM)
    count = model.count
    parameters = model.start(torch.tensor([[2.0], [-1]])[:count], VARIANCE.expand(count, 1) / 4, torch.tensor([-1.0]))
    amplitude = torch.tensor([[[0.6], [0.8]], [[-0.3], [0.1]]])[:count]

    def total(parameters):
        return scaled(model.shapes(parameters, spectra)[0], amplitude).sum(0)

    shapes, derivatives = model.shapes(parameters, spectra)
    columns = torch.cat(derivatives(amplitude, scaled(shapes, amplitude)))
    for column, step in zip(columns, 5e-4 * torch.eye(len(parameters))[..., None], strict=True):
        numeric = (total(parameters + step) - total(parameters - step)) / 1e-3
        assert (column - numeric).norm() < 0.02 * numeric.norm() + 1e-3


@each_term
def test_derived_values_have_their_gradients_and_the_variance_its_meaning(term):
    own = (term.with_variance(VARIANCE).double() + 0.01).requires_grad_()
    for derived in (term.variance, lambda own: term.surviving(own, 3.0, torch.tensor([3.5]))):
        value, gradient = derived(own)
        torch.testing.assert_close(gradient, torch.autograd.grad(value.sum(), own)[0], rtol=0.03, atol=1e-6)
    lambda_sq = torch.tensor(1e-2, dtype=torch.float64)
    first, second = (term.envelope(*term.widths(own), factor * lambda_sq).abs().log() for factor in (1, 2))
    falling = (second - first) / (-6 * lambda_sq**2)
    assert falling.item() == pytest.approx(term.variance(own)[0].item(), abs=1e-5)
