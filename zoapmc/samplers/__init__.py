"""Samplers: `init` and `step` over an explicit state. They neither print nor write."""
