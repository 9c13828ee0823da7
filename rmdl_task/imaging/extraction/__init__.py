"""The spectra of compact sources at known positions, less their local backgrounds."""
