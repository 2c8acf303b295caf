"""Fitted Q-iteration, and the policies that act on Q values."""
