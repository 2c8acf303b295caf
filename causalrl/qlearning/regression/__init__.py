"""The regressions by which a Q function is learnt."""
