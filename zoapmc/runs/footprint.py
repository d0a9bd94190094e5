"""Estimating the memory for a job's samples and priors, before anything is allocated."""

import math

import torch

from zoapmc.errors import JobError
from zoapmc.jobs.job import Job
from zoapmc.numerics.devices import get_total_memory
from zoapmc.samplers.cost_estimate import BYTES_PER_VALUE
from zoapmc.samplers.sampler import get_default_sample_count
from zoapmc.spec import Shape


def check_memory_requirement(
    job: Job, shapes: dict[str, Shape], output_count: int, device: torch.device
) -> None:
    """Raise JobError if the job exceeds the memory of `device`. `max_memory_gb` limits the surrogate
    separately.
    """
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    priors = [(part.prior, sizes.get(name, 0)) for name, part in job.parts.items() if part.prior]
    size = sum(sizes.values())
    count = job.sampler.samples or get_default_sample_count(
        size, any(prior.is_network for prior, _ in priors)
    )
    required_bytes = sum(prior.bytes_per_element * element_count for prior, element_count in priors)
    required_bytes += BYTES_PER_VALUE * count * (size + output_count * job.sampler.holds_outputs)
    if required_bytes > (total_bytes := get_total_memory(device)):
        raise JobError(
            f"This job needs about {required_bytes / 1e9:,.0f} GB of memory for {count:,} samples of "
            f"{size:,} unknowns{f' and {output_count:,} outputs' * bool(output_count)}, and the "
            f"{device.type} has {total_bytes / 1e9:,.0f} GB. Lower sampler.samples or unknown.shape"
        )
