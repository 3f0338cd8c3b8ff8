"""A loader's batches, and the way back to its position."""
