"""Measuring and limiting memory."""
