"""Sharing a gap among its causes, by asking a policy about histories that mix two worlds."""
