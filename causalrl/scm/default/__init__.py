"""The default mechanisms: one flexible regression, adapted to each type of column."""
