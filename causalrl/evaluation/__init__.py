"""Unfairness, value, model checks and sensitivity."""
