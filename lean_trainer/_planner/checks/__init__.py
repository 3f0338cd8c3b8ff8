"""Checks that the user's step may be split or run twice."""
