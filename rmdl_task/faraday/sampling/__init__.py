"""QU-fitting: the evidence and the posterior of source models, for many spectra at once.

Unlike the rest of `faraday`, the pixel axis is first here, and the last holds points in parameter space. What is worked
out for one pixel does not depend on the others, down to the rounding.
"""
