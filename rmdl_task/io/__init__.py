"""Files in and out: cubes, spectra, beams, the Galactic map and the products."""
