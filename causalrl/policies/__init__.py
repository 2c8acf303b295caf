"""The policy protocol, fair states, fitted Q-iteration and baselines."""
