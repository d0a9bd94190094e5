"""Each query's seed, and the global generators that a Python function may draw from."""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def compute_query_seed(job_seed: int, query_index: int) -> int:
    """Return the seed of query `query_index`, in [1, 2³¹ − 1], a range that any language's generator accepts.

    A retry has the same seed as the first attempt.
    """
    digest = hashlib.blake2b(b"%d %d" % (job_seed, query_index), digest_size=8).digest()
    return 1 + int.from_bytes(digest) % (2**31 - 1)


def seed_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and, if it is imported, torch.

    A child process imports torch only if the user's code does.
    """
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


@contextmanager
def preserve_generator_states() -> Iterator[None]:
    """Restore the global generators' states on exit, for the sampler and for zoapmc's caller."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(legacy=False), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])
