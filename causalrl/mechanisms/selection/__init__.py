"""Choosing a default mechanism's form from a node's rows.

`choice` settles the family and the `inputs`, and notes any `changes` that an action fixes. The
terms are then chosen in `forward`, by one rule: a term is kept if its `evidence`, a Bayes factor,
reaches the threshold that its `candidates` set. Each step takes a `Fit` and gives another.
`screening` only shortens the list of candidates, and `curves` only offers a leaner start.
"""
