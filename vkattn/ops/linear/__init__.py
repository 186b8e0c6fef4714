"""Launchers of the kernels behind `linear`."""
