"""Between the `qufit` stage and the sampler: its settings, its spectra, its run on a batch, and its table."""
