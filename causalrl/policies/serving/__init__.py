"""Using a policy on new rows."""
