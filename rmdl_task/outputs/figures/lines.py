"""Model curves through the channels of a band that has gaps, or that was joined from bands which overlap."""

import numpy as np

_GAP_STEPS = 3  # a choice: a line passes over a flagged channel or two, and stops at anything wider


def unbroken_runs(freq_hz: np.ndarray, receiver: np.ndarray | None) -> list[np.ndarray]:
    """Returns the channels that each line may join: those of one receiver, with no gap between them.

    Args:
        freq_hz: (channel), ascending.
        receiver: (channel), the number of each channel's band; None for a single band.
    """
    receiver, runs = np.zeros(len(freq_hz)) if receiver is None else receiver, []
    for number in np.unique(receiver):
        steps = np.diff(freq_hz[channels := np.flatnonzero(receiver == number)])
        runs += np.split(channels, 1 + np.flatnonzero(steps > _GAP_STEPS * np.median(steps)) if len(steps) else [])
    return runs


def along(runs: list[np.ndarray], values: np.ndarray) -> np.ndarray:
    """Returns `values` (channel) one run after the other, with a NaN after each, at which matplotlib lifts its pen."""
    return np.concatenate([np.append(values[run], np.nan) for run in runs])
