"""What both networks share: the device, the training loop and model files."""
