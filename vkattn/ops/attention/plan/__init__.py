"""Pure functions from a device's capabilities and a problem to a route, tiles and splits."""
