"""The unknown, the measurement and the likelihoods."""
