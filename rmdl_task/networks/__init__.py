"""Both networks, and what they share: the device, training, and model files."""
