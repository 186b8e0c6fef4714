"""Pure functions from a device's capabilities and a problem to a kernel, tiles and splits."""
