"""How much memory and how many threads this process may use."""

import os
import re
import resource
import sys
from collections.abc import Callable

from arraystore.errors import InvalidError

MIN_MEMORY = 1 << 20
MAX_MEMORY = 1 << 45  # the pool takes its address space at once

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
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(cores // _sharers(), 1)


def _setting(name: str, check: Callable[[str], int]) -> int | None:
    try:
        return check(text) if (text := os.environ.get(name)) else None
    except InvalidError as error:
        raise InvalidError(f"environment variable {name}: {error}") from None


def _sharers() -> int:
    """Processes of the same training job on this machine."""
    ranks = max(int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1)
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    return ranks * (worker.num_workers if worker else 1)


def _container_limits(groups: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> list[int]:
    """The memory limits of this process's control group (v1 or v2) and of those above it."""
    files = []
    for line in _text(groups).splitlines():
        _, controllers, path = line.split(":", 2)
        names = [name for name in path.split("/") if name]
        for depth in range(len(names), -1, -1):
            if not controllers:
                files.append(os.path.join(root, *names[:depth], "memory.max"))
            elif "memory" in controllers.split(","):
                files.append(os.path.join(root, "memory", *names[:depth], "memory.limit_in_bytes"))
    texts = [_text(file).strip() for file in files]
    return [int(text) for text in texts if text.isdecimal()]


def _text(path: str) -> str:
    if not os.access(path, os.R_OK):
        return ""
    with open(path) as file:
        return file.read()
