"""Attention for any Vulkan GPU."""
