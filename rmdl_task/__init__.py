"""Faraday deconvolution and complexity classification of radio polarisation spectra."""

from .errors import InputError, RunError
from .task import analyse, register_term, run
from .version import VERSION as __version__

__all__ = ["InputError", "RunError", "__version__", "analyse", "register_term", "run"]
