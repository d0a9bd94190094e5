"""The job schema, batch files, fingerprints and the bundled examples."""
