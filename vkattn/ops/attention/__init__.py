"""`attention` and `merge_states`."""
