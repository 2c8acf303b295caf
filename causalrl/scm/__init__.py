"""The graph, the mechanisms, and a noise rule for each type of distribution."""
