"""The stages of a chain. Each is linear or pointwise."""
