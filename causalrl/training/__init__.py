"""Searching for a policy: the default, budgets, capacity, confidence and trees."""
