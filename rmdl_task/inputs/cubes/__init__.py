"""Stokes cubes in any form, opened, checked and measured."""
