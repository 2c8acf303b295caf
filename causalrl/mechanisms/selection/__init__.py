"""Choosing the default regression's terms."""
