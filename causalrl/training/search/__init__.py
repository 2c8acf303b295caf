"""The actor-critic search for a policy that trades value against unfairness."""
