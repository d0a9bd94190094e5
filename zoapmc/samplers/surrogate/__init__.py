"""The default sampler: propose queries, evaluate, refit and select, sample, validate, and repeat."""
