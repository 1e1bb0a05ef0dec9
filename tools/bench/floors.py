"""The system calls that some works cannot do without, with no store around them. They bound what tuning can gain."""

import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import _arraystore_kernels as kernels
import numpy as np

from arraystore.storage.refs import REF
from tools.bench.measure import evict, files_under, median_of, preload, timed
from tools.bench.peers.system import BAND_BYTES, THREADS

_PART_BYTES = 1 << 18
_SKEW = 2048  # some processors copy slowly between addresses that are nearly equal modulo 4 KiB
_SEGMENT_BYTES, _VERSION_BYTES = 4096, 1024  # about what a commit of one row writes


def _read_part(fd: int, band: np.ndarray, offset: int, start: int, stop: int) -> None:
    for at in range(start, stop, _PART_BYTES):
        part = band[at : min(at + _PART_BYTES, stop)]
        if os.preadv(fd, [part.data], offset + at) != len(part):
            raise AssertionError("a read came back short")
        kernels.describe_blocks(part, np.array([0, len(part)]), np.empty(1, REF))  # CRC32C, without the GIL


def _read_all(files: list[Path], pool: ThreadPoolExecutor) -> list[np.ndarray]:
    bands = []
    for file in files:
        size = file.stat().st_size
        with file.open("rb", buffering=0) as opened:
            for offset in range(0, size, BAND_BYTES):
                bands.append(band := np.empty(_SKEW + min(BAND_BYTES, size - offset), np.uint8)[_SKEW:])
                cuts = [len(band) * share // THREADS for share in range(THREADS + 1)]
                list(pool.map(partial(_read_part, opened.fileno(), band, offset), cuts, cuts[1:]))
    return bands


def scan(folder: Path, *, cold: bool, repeats: int) -> float:
    """Reading a store's segments into new arrays on all cores, and taking their checksums."""

    def once() -> float:
        (evict if cold else preload)(folder)
        return timed(_read_all, files_under(folder / "segments"), pool)[0]

    with ThreadPoolExecutor(THREADS) as pool:
        return median_of(once, repeats, float("inf"))


def _started(path: Path, size: int) -> int:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    os.write(fd, bytes(size))
    kernels.start_writeback(fd, 0, size)
    return fd


def _sync(fd: int) -> None:
    os.fsync(fd)
    os.close(fd)


def _commit(segments: Path, versions: Path, number: int) -> None:
    temporary = versions / "temporary"
    for fd in (_started(segments / str(number), _SEGMENT_BYTES), _started(temporary, _VERSION_BYTES)):
        _sync(fd)
    _sync(os.open(segments, os.O_RDONLY))
    os.link(temporary, versions / str(number))
    temporary.unlink()
    _sync(os.open(versions, os.O_RDONLY))
    (versions / f"{number}.ok").touch()


def commit(folder: Path, count: int) -> float:
    """The three new files, the link and the four syncs of a commit."""
    segments, versions = folder / "segments", folder / "versions"
    segments.mkdir(parents=True)
    versions.mkdir()
    os.sync()
    return statistics.mean(timed(_commit, segments, versions, number)[0] for number in range(count))
