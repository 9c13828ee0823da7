"""Faraday rotation on arrays: bands, operators, sources, fits and noise. No files, no settings."""
