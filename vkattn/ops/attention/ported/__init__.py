"""Serves an attention call with the ported kernels, which hold the scores in memory."""
