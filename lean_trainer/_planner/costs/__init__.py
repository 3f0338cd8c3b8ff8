"""A plan's predicted peak and time."""
