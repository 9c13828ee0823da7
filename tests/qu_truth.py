"""Draws from QU-fitting's priors, and evidences by brute force, written without the product's own models."""

import numpy as np
from scipy import special
from signals import C

import rmdl_task


def envelope(term, sigma, delta, lambda_sq):
    if term == "internal":
        depth = 2 * (sigma * lambda_sq) ** 2 - 2j * delta * lambda_sq
        return np.exp(-1j * delta * lambda_sq) * -np.expm1(-depth) / depth
    if term == "slab":
        return np.sinc(delta * lambda_sq / np.pi)
    return np.exp(-2 * (sigma * lambda_sq) ** 2) if term == "screen" else 1


def prior_draws(model, count, phi_max, max_width, rng):
    """Each parameter as (component, draw)."""
    ranges = {
        "p0": (0, 1),
        "angle": (0, 180),
        "rm": (-phi_max, phi_max),
        "sigma": (0, max_width),
        "delta": (0, max_width),
    }
    return {name: rng.uniform(*ends, (model.count("+") + 1, count)) for name, ends in ranges.items()}


def fraction(model, drawn, band, samples=4):
    """(channel, draw): (Q + iU) / I, averaged over each channel for a source of index -0.7."""
    total = 0
    for node, weight in zip(*np.polynomial.legendre.leggauss(samples), strict=True):
        hz = band.freq_hz + node * band.width_hz / 2
        lambda_sq, share = (C / hz[:, None]) ** 2, weight / 2 * (hz / band.freq_hz)[:, None] ** -0.7
        for k, term in enumerate(model.split("+")):
            wave = np.exp(2j * (np.radians(drawn["angle"][k]) + drawn["rm"][k] * lambda_sq))
            total += share * drawn["p0"][k] * wave * envelope(term, drawn["sigma"][k], drawn["delta"][k], lambda_sq)
    return total


def stokes_i(band, snr):
    """(channel, 1): of index -0.7, with this S/N against a noise of 1 in each channel."""
    shape = (band.freq_hz[:, None] / band.reference_hz) ** -0.7
    return snr * shape / np.linalg.norm(shape)


def ln_evidence(data, signals):
    """(spectrum): the likelihood ratio of `data` (channel, spectrum), averaged over `signals` (channel, draw)."""
    ln_ratio = (data.conj().T @ signals).real - (abs(signals) ** 2).sum(0) / 2
    return special.logsumexp(ln_ratio, 1) - np.log(signals.shape[1])


def ln_evidence_on_grid(band, data, total, term, rms, widths, phi_max, max_width):
    """For one bright component that lies well within these even grids. Its amplitude is integrated in closed form."""
    rms, zero = rms[None], 0 * rms[None]
    waves = total * fraction("thin", {"p0": zero + 1, "angle": zero, "rm": rms, "sigma": zero, "delta": zero}, band)
    shapes = envelope(term, widths, widths, band.lambda_sq_m2[:, None]) * np.ones((len(band), len(widths)))
    match, norm = abs((data[:, None] * waves.conj()).T @ shapes), (abs(waves) ** 2).T @ shapes**2
    cell = (
        (rms[0, 1] - rms[0, 0])
        / (2 * phi_max)
        * (1 / len(widths) if term == "thin" else (widths[1] - widths[0]) / max_width)
    )
    snr_sq = match**2 / norm
    within = special.log_ndtr((1 - match / norm) * norm**0.5)  # p0 ends at 1
    return special.logsumexp(snr_sq / 2 + np.log(special.i0e(snr_sq / 4) * (np.pi / 2 / norm) ** 0.5 * cell) + within)


def fitted(band, data, total, models, **keys):
    """The products for data with a noise of 1. The table is shaped (spectrum, model)."""
    keys = {"stages": ["qufit"], "threshold": 0, "leakage_limit": 0, "qufit_models": list(models), **keys}
    i = None if total is None else np.broadcast_to(total, data.shape)
    found = rmdl_task.analyse(
        band.freq_hz, data.real, data.imag, 1.0, i, None if i is None else 1e-3, band.width_hz, **keys
    )
    return found | {"qufit": found["qufit"].reshape(data.shape[1], len(models))}


def covered(rows, drawn):
    """For each parameter, whether its intervals in `rows` hold the truth. Components are in ascending RM."""
    found, order = {}, drawn["rm"].argsort(0)
    for name, values in drawn.items():
        for k, truth in enumerate(np.take_along_axis(values, order, 0), 1):
            low, high = rows[f"{name}_{k}_lo"], rows[f"{name}_{k}_hi"]
            inside = (truth - low) % 180 < high - low if name == "angle" else (low < truth) & (truth < high)
            found.setdefault(name, []).extend(inside[np.isfinite(low)])
    return {name: np.array(inside) for name, inside in found.items() if len(inside)}
