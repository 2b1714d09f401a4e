"""Free-energy features from declared Bayesian networks."""
