"""Array readers and writers, the result file and checkpoints."""
