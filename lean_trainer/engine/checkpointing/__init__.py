"""The engine's share of a checkpoint."""
