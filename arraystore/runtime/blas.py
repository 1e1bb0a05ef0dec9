"""Holding BLAS to one thread while our own threads run."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any


class _Blas:
    lock = threading.Lock()
    scans = 0
    limiter: Any = None


@cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Our threads already fill the cores, and BLAS on one thread rounds the same way every time."""
    with _Blas.lock:
        if not _Blas.scans:
            _Blas.limiter = _controller().limit(limits=1, user_api="blas")
        _Blas.scans += 1
    try:
        yield
    finally:
        with _Blas.lock:
            _Blas.scans -= 1
            if not _Blas.scans:
                _Blas.limiter.restore_original_limits()


def _after_fork() -> None:
    _Blas.lock = threading.Lock()
    if _Blas.scans:
        _Blas.scans = 0
        _Blas.limiter.restore_original_limits()


os.register_at_fork(after_in_child=_after_fork)
