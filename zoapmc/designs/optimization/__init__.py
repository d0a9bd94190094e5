"""The search for the posterior's modes by true queries: optimisers, and one multi-start scheme."""
