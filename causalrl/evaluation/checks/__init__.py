"""The checks that a verdict must pass."""
