"""QU-fitting: the evidence and the posterior of source models, for many spectra at once.

The terms, the likelihood and the optimiser are those of `fitting`. In the sampler's own arrays the pixel axis is
first, and the last holds points in parameter space.
"""
