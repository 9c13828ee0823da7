"""Faint extended emission, from the Faraday spectra of neighbouring pixels. Maps are (y, x), and come last."""
