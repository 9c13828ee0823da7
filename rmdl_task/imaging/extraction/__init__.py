"""The spectra of sources at known positions, separated from their neighbours and their local backgrounds.

`spectra.py` gives the order of the steps. Each works on many sources at once, with the source as the first axis, and
treats every source by itself.
"""
