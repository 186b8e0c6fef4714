"""ncnn's multi-head attention shaders, and the steps between them."""
