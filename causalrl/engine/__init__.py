"""Running a model: the step, its layers, simulation, and the two Pyro programs.

`worlds.Worlds` holds people's values at one step, in the factual world and in others. `step` moves
them on, and `layers` say what was observed, where noise comes from, what is set and who decides.
Counterfactuals, `simulation` and the `generative_program` are that one step under other layers. The
`flat_program` reads the records instead, and `sites` holds what the two programs share.
"""
