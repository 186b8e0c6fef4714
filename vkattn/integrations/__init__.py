"""Adapters for other libraries. Importing vkattn imports none of them."""
