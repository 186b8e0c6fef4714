"""The public operations, one folder each."""
