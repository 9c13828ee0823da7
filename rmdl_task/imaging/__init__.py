"""Estimators on images: arrays in, arrays out. Cubes are (channel, y, x), with NaN for flagged voxels."""
