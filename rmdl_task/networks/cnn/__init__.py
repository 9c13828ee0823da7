"""Faraday complexity: the inception network, its inputs and its training."""
