"""Choosing the device, and batch sizes that fit it."""

import os
from pathlib import Path

import psutil
import torch

from zoapmc.errors import JobError

CGROUP_MEMBERSHIP_FILE, CGROUP_DIRECTORY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def choose_device(name: str | None) -> torch.device:
    """Return the device called `name`. The default is CUDA, if available."""
    raise_mmap_threshold()
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(str(name))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise JobError(f"Unknown device '{name}'; choose cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise JobError(f"Device '{name}' is not available: PyTorch sees {torch.cuda.device_count()} GPUs")
    return device


def raise_mmap_threshold() -> None:
    """Raise glibc's mmap threshold, by freeing one large block, so that it reuses smaller ones.

    Otherwise it returns each step's arrays to the kernel and page-faults them in again, which doubles the
    time.
    """
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")


def get_total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return min([int(psutil.virtual_memory().total), *_read_cgroup_limits()])


def _read_cgroup_limits() -> list[int]:
    """Return this process's memory limits in cgroups v1 or v2, as set by Docker or Slurm."""
    files: list[Path] = []
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if CGROUP_MEMBERSHIP_FILE.exists() else ():
        _, controller, path = line.split(":", 2)
        name, group = "memory.limit_in_bytes" if controller else "memory.max", Path(path.lstrip("/"))
        files += [CGROUP_DIRECTORY / controller / level / name for level in (group, *group.parents)]
    limits = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(limit) for limit in limits if limit.isdigit()]


def compute_chunk_rows(width: int, device: torch.device) -> int:
    """Return how many rows of `width` numbers fill a CPU's cache, or keep a GPU busy."""
    return max(1, (1 << 25 if device.type == "cuda" else 1 << 19) // max(width, 1))
