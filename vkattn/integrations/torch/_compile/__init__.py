"""The back end of `torch.compile`. docs/architecture.md follows a graph through these modules."""
