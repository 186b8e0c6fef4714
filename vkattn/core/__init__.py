"""What every operation is built from: tensors, argument checks, launches, splitting and choosing a kernel."""
