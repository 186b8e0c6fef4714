"""The benchmark behind `vkattn bench`. docs/performance.md describes its method."""
