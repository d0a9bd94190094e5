"""ZO-APMC as published."""
