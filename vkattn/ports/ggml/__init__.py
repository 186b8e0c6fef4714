"""The kernels ported from ggml's OpenCL back end, and the steps that join them into a linear layer."""
