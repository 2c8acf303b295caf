"""What was not recorded: latent nodes and missing cells.

A trait is a latent node that never changes, and one machinery serves both kinds. `paths` gives the
density of a person's latent values: it sums the discrete states out (`chains`), and expands what
is left about a point (`stencil`) into a normal (`gaussian`). `newton` finds that point.

The rest of the package asks three things.

- **Smoothing for the likelihood**: `marginal.Marginal` integrates the latent nodes out, by
  particles from that normal. Where those are poor, `inference.correction` runs a sampler.
- **Smoothing for abduction**: `imputation.Smoother` draws all unknowns, given the whole record. It
  takes latent nodes from `Marginal.sample`, and makes `moves` on a `blanket` for the rest.
- **Filtering**, given the past alone, for a policy or a forecast: `filtering.Filter`.
"""
