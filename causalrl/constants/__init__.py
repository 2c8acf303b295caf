"""The numbers that were chosen and not derived: priors, limits of checks and limits of work."""
