"""The checks that a verdict must pass. `context.py` lists them, and says how to add one."""
