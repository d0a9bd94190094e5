"""Query accounting, and the back ends that run a simulator."""
