"""Using a policy on new rows.

A `Stepper` answers for a visit, given the last one's memory, and for whole histories. `step` and
`decide` only differ in how they read the visit and store the memory. Each `Request` first passes
the policy's `Gate`, which refuses lost histories and values outside the `TrainingRange`.
"""
