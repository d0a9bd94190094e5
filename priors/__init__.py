"""The built-in priors. The engine finds them through the `zoapmc.priors` entry points."""
