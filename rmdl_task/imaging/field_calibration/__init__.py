"""Leakage and the cross-hand phase, solved from the compact sources of the field itself."""
