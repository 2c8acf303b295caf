"""The regression's compiled loops."""
