"""Compares vkattn with `eager` on a tiny random model of each Transformers architecture."""
