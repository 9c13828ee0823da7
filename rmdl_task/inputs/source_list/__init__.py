"""The `sources` key: the spectra of listed positions, taken from cubes."""
