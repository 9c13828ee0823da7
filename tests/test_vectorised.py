"""The forms that are there for speed give what the plain ones do."""

import numpy as np
import pytest
import torch
from scipy import ndimage, special
from signals import classes, cnn, component, components, observed, whiten
from torch import nn

from rmdl_task.faraday import batched, vectorised
from rmdl_task.faraday.sampling.amplitudes import _ln_far_tail
from rmdl_task.faraday.telescopes import MGCLS, POSSUM
from rmdl_task.imaging.doubts import _box_maximum
from rmdl_task.inputs.cubes.disk_array import DiskArray
from rmdl_task.networks.device import predict
from rmdl_task.networks.layers import HalvingMaximum, as_cells, as_image, convolution, with_context


def uniform(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "asinh"])
def test_functions(name):
    values = torch.logspace(-6, 1.2, 200) * (-1 if name == "expm1" else 1)
    torch.testing.assert_close(getattr(vectorised, name)(values), getattr(torch, name)(values), rtol=3e-6, atol=0)


@pytest.mark.parametrize("cells", [1, 61, 128, 129])
def test_highest_cell_is_the_first_maximum(cells):
    values = (50 * uniform(300, cells)).floor() * torch.logspace(-20, 20, 300)[:, None]
    values[0] = 0
    np.testing.assert_array_equal(vectorised.highest_cell(values), values.numpy().argmax(1))


@pytest.mark.parametrize("axis", [0, -1])
def test_lower_median_leaves_out_nans(axis):
    values = uniform(12, 40).where(torch.linspace(0, 1, 40) > uniform(40, 12).T, torch.nan)
    torch.testing.assert_close(vectorised.lower_median(values, axis), values.nanmedian(axis).values, equal_nan=True)


def test_far_tail_of_a_gaussian():
    deviates = -torch.logspace(np.log10(6), 4, 30, dtype=torch.float64)
    np.testing.assert_allclose(_ln_far_tail(deviates), special.log_ndtr(deviates.numpy()), rtol=0, atol=1e-4)


@pytest.mark.parametrize("band", [MGCLS, POSSUM], ids=["channels", "bins"])
def test_blocks_change_nothing(band, monkeypatch):
    rm = np.linspace(-100, 100, 24)
    signal = component(band, rm) + 0.5 * (np.arange(24) % 2) * component(band, rm + 80)
    data = observed(signal, 50, np.random.default_rng(0))[0]
    expected, p_complex = components(band, data, 256), classes(band, data, 256)[0]
    monkeypatch.setattr(batched, "_CPU_BLOCK_VALUES", 12 * min(len(band), 24))
    for name, values in components(band, data, 256).items():
        np.testing.assert_allclose(values, expected[name], rtol=2e-3, atol=0.02, err_msg=name)
    np.testing.assert_allclose(classes(band, data, 256)[0], p_complex, atol=1e-3)


def test_channels_are_counted_again_after_a_change():
    spectra = whiten(MGCLS, np.ones((len(MGCLS), 3), complex))
    before = spectra.channels.tolist(), spectra.lambda_sq_spread[1].item()
    rejected = torch.arange(len(MGCLS))[:, None] < 5
    spectra.put(torch.tensor([1]), spectra.take(torch.tensor([1])).without_channels(rejected))
    assert (before[0], spectra.channels.tolist()) == ([12, 12, 12], [12, 7, 12])
    assert spectra.lambda_sq_spread[1] < 0.8 * before[1]


@pytest.mark.parametrize("cells", [5, 10])
def test_layers_are_those_of_one_dimension(cells):
    values, layer = uniform(7, cells, 4), convolution(4, 3, 5, 2)
    plain = nn.functional.conv1d(values.mT, layer.weight[:, :, 0], layer.bias, 2, 2)
    torch.testing.assert_close(as_cells(layer(as_image(values))), plain.mT)
    torch.testing.assert_close(as_cells(HalvingMaximum()(as_image(values))), nn.MaxPool1d(3, 2, 1)(values.mT).mT)


@pytest.mark.parametrize("count", [1, 17, 700, 1100])
def test_a_network_in_padded_chunks_gives_the_same(count):
    network, cells, context = cnn().network, uniform(count, 20, 7), uniform(count, 15)
    with torch.no_grad():
        whole = network(with_context(cells, context))
    torch.testing.assert_close(predict(network, cells, context), whole, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("width", [70, 2300])
def test_any_rows_and_columns_are_read_from_disk(width, tmp_path):
    values, rng = np.arange(3 * 20 * width, dtype=">f4").reshape(3, 20, width), np.random.default_rng(0)
    (path := tmp_path / "cube").write_bytes(b"head" + values.tobytes())
    array = DiskArray(path, 4, ">f4", values.shape)
    for _ in range(60):
        index = []
        for length in values.shape:
            start, stop = sorted(rng.choice(length + 1, 2, replace=False).tolist())
            scattered = rng.integers(start, stop, 1 + length // 2)
            forms = slice(None), slice(start, stop), slice(start, stop, 3), scattered, np.sort(scattered)
            index.append(forms[rng.integers(len(forms))])
        places = (np.arange(length)[part] for length, part in zip(values.shape, index, strict=True))
        np.testing.assert_array_equal(array.read(tuple(index)), values[np.ix_(*places)])


@pytest.mark.parametrize("side", [1, 3, 9, 31])
def test_box_maximum(side):
    values = uniform(12, 50).numpy()
    np.testing.assert_array_equal(_box_maximum(values, side), ndimage.maximum_filter(values, side))
