"""Fitting source models to spectra, scoring the fits, choosing among them and measuring the winner."""
