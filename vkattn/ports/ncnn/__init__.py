"""ncnn's cross-attention kernels."""
