"""Whole layers, made of the other operations."""
