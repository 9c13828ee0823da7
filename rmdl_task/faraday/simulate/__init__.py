"""Simulated sources and observations, for training, injection and the demo."""
