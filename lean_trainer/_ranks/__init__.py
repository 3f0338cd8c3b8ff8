"""What several ranks make of one training: their data, their gradients and their weights."""
