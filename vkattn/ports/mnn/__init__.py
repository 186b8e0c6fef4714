"""MNN's attention kernels, and the three pipelines that are made of them."""
