"""Query designs, which choose the points to query."""
