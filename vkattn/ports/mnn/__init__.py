"""MNN's attention kernels, which run as a pipeline of stages."""
