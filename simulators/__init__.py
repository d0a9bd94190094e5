"""The built-in simulators. The engine finds them through the `zoapmc.simulators` entry points."""
