"""What was not recorded: latent nodes, and the imputation of missing cells."""
