"""The state that a step can reach: finding it, and putting it back."""
