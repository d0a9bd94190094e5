"""Linear algebra, bases, devices and Monte Carlo. Independent of jobs and simulators."""
