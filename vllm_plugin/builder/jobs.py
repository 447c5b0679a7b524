"""How many compilers may run at once."""

import os
import re
from pathlib import Path

from .errors import BuildError

BYTES_PER_JOB = 2 << 30

# /proc/meminfo shows the host's memory inside a container, so the cgroup's limit counts too.
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_memory() -> int:
    (kib,) = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    return min([int(kib) << 10, *(int(limit) for limit in limits if limit != "max")])


def job_count() -> int:
    """The least of the cores, the jobs that fit in memory and MAX_JOBS."""
    jobs = min(len(os.sched_getaffinity(0)), max(1, available_memory() // BYTES_PER_JOB))
    if text := os.environ.get("MAX_JOBS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise BuildError(f"MAX_JOBS is {text!r}; it must be a whole number, 1 or more")
        return min(jobs, int(text))
    return jobs
