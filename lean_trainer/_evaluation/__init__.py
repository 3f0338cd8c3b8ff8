"""Forward passes without training: validation, `evaluate` and `predict`."""
