"""The step and the loop, and the layers that make them abduction, what-ifs or simulation."""
