"""What a policy is, what it reads, and how a run asks it."""
