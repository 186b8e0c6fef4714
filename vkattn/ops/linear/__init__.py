"""`linear` and `QuantizedWeight`."""
