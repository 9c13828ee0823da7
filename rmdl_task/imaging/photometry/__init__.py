"""Measures of a region of the sky: its intensities, and the mean and the scatter of its RMs."""
