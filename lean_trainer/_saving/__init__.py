"""Checkpoints, and the files that `save` writes."""
