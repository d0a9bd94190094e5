"""The sampling methods, which `zoapmc.inference.table` lists. None makes a query."""
