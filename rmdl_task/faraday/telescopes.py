"""Well-known bands, for the demo, the benchmarks and the tests."""

import numpy as np

from .band import Band


def even_band(low_hz: float, high_hz: float, channels: int) -> Band:
    """Makes a band of adjacent channels with equal widths and equal noise.

    Args:
        low_hz, high_hz: The outer edges of the band.
        channels: Their number.
    """
    width_hz = (high_hz - low_hz) / channels
    return Band.of(low_hz + width_hz * (np.arange(channels) + 0.5), width_hz)


_MGCLS_LOW_MHZ = [908.037, 952.342, 996.646, 1043.459, 1092.779, 1144.607]
_MGCLS_HIGH_MHZ = [1317.229, 1381.178, 1448.053, 1519.943, 1593.924, 1656.201]
_MGCLS_WIDTHS_MHZ = [44.305, 44.305, 44.305, 49.320, 49.320, 54.336, 63.531, 64.367, 69.383, 74.398, 73.563, 50.992]

MGCLS = Band.of(1e6 * np.array(_MGCLS_LOW_MHZ + _MGCLS_HIGH_MHZ), 1e6 * np.array(_MGCLS_WIDTHS_MHZ))
POSSUM = even_band(799.49e6, 1087.49e6, 288)
POSSUM_EARLY = Band.of(1e6 * np.r_[700.5:1300, 1500.5:1800], 1e6)
LOFAR_HBA = even_band(120e6, 168e6, 480)
VLA_S = even_band(2e9, 4e9, 16)
