"""From a table to a validated cohort."""
