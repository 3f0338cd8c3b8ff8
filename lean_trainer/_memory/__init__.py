"""Sizes, meters and host memory."""
