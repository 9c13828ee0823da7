"""A run: plan it, analyse its tiles, and publish the products."""
