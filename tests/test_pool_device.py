"""Pooling's sweep through Faraday depth, as it runs on a GPU."""

from dataclasses import replace

import numpy as np
from signals import as_on_a_gpu, component, noise

from rmdl_task.faraday.noise.covariance import ChannelCovariance
from rmdl_task.faraday.telescopes import MGCLS
from rmdl_task.imaging.blocks import Block
from rmdl_task.imaging.noise.pixel_correlation import PixelCorrelation
from rmdl_task.imaging.pooling.cells import Cells, CellSums
from rmdl_task.imaging.pooling.lattice import Lattice
from rmdl_task.imaging.pooling.peaks import _DepthRange
from rmdl_task.imaging.pooling.pooler import Pooler
from rmdl_task.imaging.pooling.scales import SCALES, BlockNoise

SIDE = 24
BAND = replace(MGCLS, covariance=ChannelCovariance((), 1.0))
POOLER = Pooler(BAND, Lattice((2.0, 2.0), PixelCorrelation(np.ones((1, 1)))), 256, 6.0)


def faint_sheet():
    """At an RM of 100, with a blank corner."""
    values = (noise(np.random.default_rng(0), 12, SIDE, SIDE) + component(BAND, [100.0])[..., None]).astype("c8")
    pooled = np.add.outer(np.arange(SIDE), np.arange(SIDE)) > 5
    sums, sigma = CellSums.empty(POOLER.lattice, pooled, 12), np.where(pooled, np.ones_like(values.real), np.nan)
    sums.add(slice(0, SIDE), POOLER.response, values.real, values.imag, sigma)
    return sums


def test_a_gpus_branches_give_the_same():
    def pooled():
        zero = np.zeros((SIDE, SIDE), np.float32)
        return POOLER.measure(faint_sheet(), zero > 0, zero, Block(slice(0, SIDE), slice(0, SIDE)))

    expected = pooled()
    assert abs(np.nanmedian(expected[0]) * BAND.resolution_radm2 - 100) < 3
    with as_on_a_gpu():
        np.testing.assert_allclose(pooled(), expected, rtol=1e-3, atol=1e-4)


def test_the_cubes_stay_on_their_device():
    """Like a GPU, `meta` refuses to mix its tensors with the CPU's."""
    sums = faint_sheet()
    block_noise = BlockNoise(POOLER.lattice, sums.count, sums.count > 0)
    for spectra in Cells.of(sums, POOLER.response, (), "meta").faraday_spectra(POOLER.depths[:8]):
        assert all(_DepthRange(block_noise, *spectra).power(scale).is_meta for scale in SCALES)
