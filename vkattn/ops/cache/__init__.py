"""`KVCache`."""
