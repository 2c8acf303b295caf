"""The default mechanism, its choice of terms, and giving every node a mechanism."""
