"""A driver that runs query designs without the sampler's loop."""

from zoapmc.queries import Probes


def run_design(design, function):
    """Evaluate each batch that `design` yields with `function`, and return the design's result."""
    outputs = None
    while True:
        try:
            request = design.send(outputs)
        except StopIteration as stop:
            return stop.value
        outputs = function(request.points if isinstance(request, Probes) else request)
