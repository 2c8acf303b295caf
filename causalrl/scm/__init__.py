"""The node table, the Pyro program, and a noise rule for each type of distribution."""
