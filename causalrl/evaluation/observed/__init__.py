"""Plain estimates from the records, which use no causal model."""
