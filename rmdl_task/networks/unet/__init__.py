"""The U-Net of either preset: its inputs, its use and its training."""
