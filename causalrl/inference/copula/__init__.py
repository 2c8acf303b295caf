"""The Gaussian copula that joins the noises of a step's states."""
