"""Optimizers, and the place and format of weights and optimizer state."""
