"""Compiled loops. Each gives the numbers of a plain version, to which the tests hold it."""
