"""The layers of a transformer that lie around attention and `linear`, and a whole attention layer."""
