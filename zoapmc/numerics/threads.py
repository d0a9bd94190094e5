"""How the thread pools of numerical libraries wait for work. Imports none of those libraries."""

import os

_WAIT_SETTINGS = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "0", "OPENBLAS_THREAD_TIMEOUT": "16"}
"""For GNU OpenMP, in spins (300,000 by default); for Intel's and LLVM's, in milliseconds (200); and for
OpenBLAS, as the binary logarithm of clock cycles (26 or more)."""


def limit_busy_waiting() -> None:
    """Make idle threads sleep soon, unless the environment sets a policy. Libraries read it when loaded.

    On a busy machine, a thread that spins at a barrier takes the core from the thread that it waits for.
    Fewer threads would also avoid that, but would make rounding, and so the samples, depend on the load.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        for name, value in _WAIT_SETTINGS.items():
            os.environ.setdefault(name, value)
