"""What was not recorded: latent nodes and missing cells.

The rest of the package asks three things about them. A latent state that changes would be one more
answer to each, with a step axis on its values.

- **Filtering**, given the past alone, for a policy: `particles.trait_particles` starts weighted
  particles, and the fair state adds each visit's log density to their weights.
- **Smoothing for the likelihood**: `Objective.smooth` gives weighted particles whose weights sum to
  each person's marginal likelihood. `quadrature.objectives` picks the method for each block.
- **Smoothing for abduction**: `imputation.Smoother` draws all unknowns, given the whole record. It
  takes latent nodes from `Marginal.sample`, and updates missing cells by `moves` on a `blanket`.
"""
