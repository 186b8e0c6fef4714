"""The other implementations that tools/benchmark.py times. Each loads its library in its own process."""
