"""Strategies: which query designs the loop runs for a kind of simulator, and when its rounds stop."""
