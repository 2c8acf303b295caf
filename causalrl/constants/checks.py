"""The limits of checks."""

MIN_CHECKED_PEOPLE = 10
"""The fewest people on whom a check passes judgement."""
