"""Value from the records, without the causal model."""
