"""Profiles a step, searches for the fastest plan that fits, and tries it."""
