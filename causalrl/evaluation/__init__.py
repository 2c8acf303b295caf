"""Measuring a policy: its unfairness and its value."""
