"""Pure functions from a device's capabilities and a problem to kernels, tiles and splits."""
