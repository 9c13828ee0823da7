"""The spectra of sources at known positions, separated from their neighbours and their local backgrounds.

`spectra.py` gives the order of the steps. Each works on many sources at once, with the source as the first axis, and
treats every source by itself.

A *mean* is a weighted mean of the pixels within about a beam. A *place* is one of the fixed offsets from a source at
which a mean is taken, and a *probe* is a place in the ring that gives the background. A *surface* is the polynomial
that is fitted to that background. A *slot* is a Gaussian's index in the model of a source and its neighbours.
"""
