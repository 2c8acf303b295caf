"""Abduction, action and prediction."""
