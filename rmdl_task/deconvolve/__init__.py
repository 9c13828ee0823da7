"""Deconvolution: the U-Net, the search for components, and their measurement."""
