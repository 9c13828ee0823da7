"""Training steps replayed on a GPU. Needs only numpy, scipy, torch and safetensors."""

import copy

import pytest
import torch

from rmdl_task.networks.training import Schedule, train


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_replayed_training_equals_training_step_by_step():
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 8, bias=False), torch.nn.BatchNorm1d(8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
    plain, x = torch.nn.Sequential(*layers).cuda(), torch.randn(200, 3, device="cuda")
    replayed, examples = copy.deepcopy(plain), [x, x.sum(1, keepdim=True)]

    def loss(network, batch):
        return (network(batch[0]) - batch[1]).square().mean()

    expected = train(plain, loss, examples, examples, Schedule(3, 20, 0.02), 0)
    found = train(replayed, loss, examples, examples, Schedule(3, 20, 0.02), 0, replay=True)
    assert found["validation"] == pytest.approx(expected["validation"], rel=1e-3)
    assert found["validation"][-1] < 0.5 * found["validation"][0]
    torch.testing.assert_close(replayed.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
