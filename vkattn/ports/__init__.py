"""Kernels whose designs come from other projects. `vkattn.kernels` names their public functions."""
