"""The sources on which speed is measured."""

import torch

from rmdl_task.faraday.simulate.sources import Sources, observe


def polarised_spectra(band, count, draw):
    """(channel, spectrum) in units of one channel's noise, at S/N 12 to 96 and a third with two components; and RMs."""
    resolution = band.resolution_radm2
    rm, flux = resolution * draw.uniform(-2, 2, count), draw.log_uniform(12, 96, count) / len(band) ** 0.5
    sources = Sources(
        flux=torch.stack([flux, 0.4 * flux * draw.chance(1 / 3, count)]),
        rm_radm2=torch.stack([rm, rm + 1.6 * resolution]),
        angle_rad=draw.uniform(0, torch.pi, 2, count),
        dispersion_radm2=torch.stack([draw.uniform(0, 0.2, count) / band.lambda0_sq_m2, 0 * rm]),
        index=torch.full_like(rm, -0.7),
    )
    return observe(band, sources) + draw.noise(len(band), count), rm
