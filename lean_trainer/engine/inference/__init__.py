"""Forward passes without training."""
