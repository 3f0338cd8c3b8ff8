"""The walk that finds a step's state, and the snapshots that put it back."""
