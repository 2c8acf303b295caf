"""What a model is: its graph, its table of nodes, and their mechanisms and equations.

Read the modules in the order in which a model is built:

1. `graph` and `specification` hold what the user declares, before any data are seen.
2. `table` joins that with the data's schema into a table of `nodes`, each with its `spaces.Space`.
   The table is the interface: code that has a model asks its nodes, and not the schema.
3. A `mechanism` gives a node's distribution. With its parameters and its `noise` rule it is an
   `equation`. `bound` is a mechanism's quicker way to its numbers, `handlers` runs its Pyro
   function, and `weights` gives its networks a draw.
4. `model.Model` is the table with its equations, and `model.Draws` adds values of the parameters
   and of the `copula`. `summaries` are nodes that the package adds, to remember the past.
5. `records` lays a cohort out for fitting, and `admissible` checks that the model could give it.

`causalrl.engine` runs a model forward in time.
"""
