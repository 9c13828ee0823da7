"""The sources of spectra, and the other files that a run reads."""
