"""Running a policy in a model."""
