"""How much memory and how many threads this process may use."""

import os
import re
import resource
import sys
from collections.abc import Callable, Iterator

from arraystore.runtime import ranks
from arraystore.runtime.errors import InvalidError

MIN_MEMORY = 1 << 20
MAX_MEMORY = 1 << 45  # the pool takes its address space at once

_GROUPS, _CGROUP_ROOT = "/proc/self/cgroup", "/sys/fs/cgroup"
_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", 1):
    _UNITS |= {_letter: 1000**_power, f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power}


def parse_bytes(size: int | float | str) -> int:
    """Bytes in a number, or in text such as "64MB" (10^6 bytes each) or "2 GiB" (2^30)."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?(?:e\+?\d\d?)?)\s*([a-z]*)\s*", str(size).lower())
    if not match or match[2] not in _UNITS:
        raise InvalidError(f"{size!r} is not a size; give bytes, or text such as '512MB' or '2GiB'")
    return int(float(match[1]) * _UNITS[match[2]])


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 1000 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def checked_memory(size: int | float | str) -> int:
    memory = parse_bytes(size)
    if memory < MIN_MEMORY:
        raise InvalidError(f"a memory budget of {size!r} is too small; the least is 1MiB")
    if memory > MAX_MEMORY:
        raise InvalidError(f"a memory budget of {size!r} is too large; the most is 32TiB")
    return memory


def checked_threads(threads: int | str) -> int:
    if not str(threads).strip().isdecimal() or int(threads) < 1:
        raise InvalidError(f"threads must be a positive whole number, not {threads!r}")
    return int(threads)


def default_memory() -> int:
    """A quarter of what the process may use, divided among local ranks and loader workers."""
    if memory := _setting("ARRAYSTORE_MEMORY", checked_memory):
        return memory
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_container_limits()]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        limits.append(address_space)
    return max(min(limits) // 4 // _sharers(), MIN_MEMORY)


def default_threads() -> int:
    if threads := _setting("ARRAYSTORE_THREADS", checked_threads):
        return threads
    own, shared = _cores()
    return max(min(own, min([shared, *_container_cores()]) // _sharers()), 1)


def _setting(name: str, check: Callable[[str], int]) -> int | None:
    try:
        return check(text) if (text := os.environ.get(name)) else None
    except InvalidError as error:
        raise InvalidError(f"environment variable {name}: {error}") from None


def _sharers() -> int:
    """Processes of the same training job on this machine."""
    return ranks.local_ranks() * (ranks.loader_workers() or 1)


def _cores() -> tuple[int, int]:
    """Those that this process may run on, and those that the local ranks have between them.

    SLURM and MPI often bind each rank to cores of its own, and those must not be divided again.
    """
    if sys.platform != "linux":
        return os.cpu_count() or 1, os.cpu_count() or 1
    own = os.sched_getaffinity(0)
    try:
        return len(own), len(own | os.sched_getaffinity(os.getppid()))
    except OSError:  # the launcher has just ended
        return len(own), len(own)


def _container_limits(groups: str = _GROUPS, root: str = _CGROUP_ROOT) -> list[int]:
    """Memory limits, in bytes. Above `memory.high` a process is not killed, but it is slowed to a crawl."""
    texts = [
        ranks.system_text(os.path.join(folder, name)).strip()
        for folder in _control_groups("memory", groups, root)
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
    ]
    return [int(text) for text in texts if text.isdecimal()]


def _container_cores(groups: str = _GROUPS, root: str = _CGROUP_ROOT) -> list[int]:
    """Quotas of processor time, in cores, rounded up. Without a quota the file says "max" or -1."""
    quotas = []
    for folder in _control_groups("cpu", groups, root):
        files = (os.path.join(folder, name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        if match := re.fullmatch(r"\s*(\d+)\s+([1-9]\d*)\s*", " ".join(map(ranks.system_text, files))):
            quotas.append(-(-int(match[1]) // int(match[2])))
    return quotas


def _control_groups(controller: str, groups: str, root: str) -> Iterator[str]:
    """The folders of this process's control group (v1 or v2) and of those above it, whose limits apply too."""
    for line in ranks.system_text(groups).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        names = [name for name in path.split("/") if name]
        # Version 1 mounts a hierarchy under its controllers' joined names, or under each, or both.
        for mount in dict.fromkeys([controllers, controller]) if controllers else [""]:
            yield from (os.path.join(root, mount, *names[:depth]) for depth in range(len(names), -1, -1))
