"""Bridges to other libraries. Import the one you need: `gymnasium`, `d3rlpy` or `pycfrl`."""
