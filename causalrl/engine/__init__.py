"""Running a model: the step, its layers, simulation, and the two Pyro programs."""
