"""Builds GLSL into SPIR-V, and reads what a compiled shader needs."""
