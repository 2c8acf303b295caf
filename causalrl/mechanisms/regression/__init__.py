"""The regression behind the default mechanism."""
