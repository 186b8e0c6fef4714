"""Scalar functions, traced from Python into programs that shaders run with no shader compiler."""
