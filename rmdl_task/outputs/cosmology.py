"""From angles on the sky to lengths at a source's redshift."""


def kpc_an_arcsec(redshift: float) -> float:
    """Returns the proper length in kpc that one arcsec spans at this redshift, in the Planck 2018 cosmology."""
    from astropy.cosmology import Planck18

    return float(Planck18.kpc_proper_per_arcmin(redshift).value) / 60
