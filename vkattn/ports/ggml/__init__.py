"""ggml's Q5_K product and its transposes."""
