"""From a declared model and data to posterior draws."""
