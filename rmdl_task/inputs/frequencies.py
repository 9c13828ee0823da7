"""What any list of channel frequencies must be."""

import numpy as np

from ..errors import InputError
from ..faraday.band import MAX_CHANNELS

RADIO_HZ = (1e6, 3e12)


def check_frequencies(freq_hz: np.ndarray, origin: str) -> None:
    """Refuses frequencies that are repeated, too many, or not in Hz; `origin` names them in the message."""
    wrong = ~((freq_hz >= RADIO_HZ[0]) & (freq_hz <= RADIO_HZ[1]))
    if wrong.any():
        raise InputError(
            f"{origin} gives a frequency of {freq_hz[wrong][0]:g}, which is not a radio frequency in Hz. "
            "Give frequencies in Hz."
        )
    ordered = np.sort(freq_hz)
    if (repeated := np.diff(ordered) <= 1e-9 * ordered[1:]).any():
        raise InputError(
            f"{origin} gives the frequency {ordered[1:][repeated][0]:.10g} Hz twice. Each channel must appear once."
        )
    if len(freq_hz) > MAX_CHANNELS:
        raise InputError(f"{origin} has {len(freq_hz)} channels; the limit is {MAX_CHANNELS}. Average some together.")
