"""The limits of checks."""

FEWEST = 10
"""The fewest people on whom a check passes judgement."""
