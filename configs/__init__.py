"""Example jobs and training recipes."""
