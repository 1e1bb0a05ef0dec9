"""Holding BLAS to one thread while our own threads run, and adding a product to a matrix in place."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from threadpoolctl import LibController

_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112  # CBLAS's codes


class _Library(NamedTuple):
    """A loaded BLAS."""

    get_threads: Callable[[], int | None]
    set_threads: Callable[[int], object]


class _Blas:
    lock = threading.Lock()
    holders: ClassVar[set[object]] = set()  # one for each `with` block under way
    libraries: ClassVar[list[_Library]] = []
    limited: ClassVar[list[tuple[_Library, int]]] = []  # each with the thread count to give back
    products: ClassVar[dict[np.dtype, Callable[..., None]]] = {}  # CBLAS's gemm, where one was found
    modules = 0  # how many had been imported at the last look for libraries


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Our threads already fill the cores, and BLAS on one thread rounds the same way every time."""
    holder = object()
    try:
        with _Blas.lock:
            is_first = not _Blas.holders
            _Blas.holders.add(holder)
            if (len(sys.modules) != _Blas.modules and _find_libraries()) or is_first:
                _limit()
        yield
    finally:
        with _Blas.lock:
            _Blas.holders.discard(holder)
            if not _Blas.holders:
                _restore()


def can_add_product(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> bool:
    """Whether the dtypes and strides suit a BLAS that we know how to call. Ask within `one_blas_thread`."""
    if not (a.dtype == b.dtype == c.dtype and c.dtype in _Blas.products and c.flags.writeable):
        return False
    return _order(c) == _AS_IT_IS and bool(_order(a) and _order(b))


def add_product(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """`c += a @ b` with no temporary, which NumPy cannot ask of BLAS."""
    (m, n), k = c.shape, len(b)
    if (a.shape, b.shape) != ((m, k), (k, n)) or not can_add_product(a, b, c):
        raise ValueError("these matrices do not suit BLAS")
    left, right, out = ((each.ctypes.data, max(each.strides) // each.itemsize) for each in (a, b, c))
    _Blas.products[c.dtype](_ROW_MAJOR, _order(a), _order(b), m, n, k, 1, *left, *right, 1, *out)


def _order(matrix: np.ndarray) -> int:
    """0 unless its rows, or its columns, are contiguous and apart."""
    (down, across), (rows, columns), item = matrix.strides, matrix.shape, matrix.itemsize
    if not (matrix.size and matrix.flags.aligned) or down % item or across % item:
        return 0
    if across == item and down >= columns * item:
        return _AS_IT_IS
    return _TRANSPOSED if down == item and across >= rows * item else 0


def _find_products(library: ctypes.CDLL) -> None:
    """Only OpenBLAS with 64-bit integers, as in NumPy's wheels, says by its names how wide its integers are."""
    size, address = ctypes.c_int64, ctypes.c_void_p
    for prefix, (letter, number) in product(("", "scipy_"), (("s", ctypes.c_float), ("d", ctypes.c_double))):
        if hasattr(library, name := f"{prefix}cblas_{letter}gemm64_"):
            types: tuple[Any, ...] = (
                *[ctypes.c_int] * 3,
                *[size] * 3,
                number,
                *[address, size] * 2,
                number,
                address,
                size,
            )
            _Blas.products[np.dtype(number)] = ctypes.CFUNCTYPE(None, *types)((name, library))


def _find_libraries() -> bool:
    """Look again if an import may have loaded a BLAS, as SciPy's does, and say so. A look takes milliseconds."""
    from threadpoolctl import ThreadpoolController

    names = list(sys.modules)
    is_stale = not all(name.startswith("arraystore.") for name in names[_Blas.modules :])
    if is_stale:
        _Blas.libraries = [*map(_library, ThreadpoolController().select(user_api="blas").lib_controllers)]
    _Blas.modules = len(names)
    return is_stale


def _library(found: "LibController") -> _Library:
    # threadpoolctl may ignore all but one thread's changes to OpenBLAS, and any thread may begin or end a scan.
    if found.internal_api == "openblas" and found.threading_layer == "pthreads":
        _find_products(found.dynlib)
        for prefix, suffix in product(("", "scipy_"), ("", "64_", "_64")):
            names = [f"{prefix}openblas_{verb}_num_threads{suffix}" for verb in ("get", "set")]
            if hasattr(found.dynlib, names[0]):
                return _Library(*(getattr(found.dynlib, name) for name in names))
    return _Library(found.get_num_threads, found.set_num_threads)


def _limit() -> None:
    # Not the controller's `limit`, which costs tens of microseconds because it describes every library.
    for library in _Blas.libraries:
        if (threads := library.get_threads() or 1) > 1:
            _Blas.limited.append((library, threads))
            library.set_threads(1)


def _restore() -> None:
    for library, threads in _Blas.limited:
        library.set_threads(threads)
    _Blas.limited.clear()


def _after_fork() -> None:
    _Blas.lock = threading.Lock()
    _Blas.holders.clear()
    _restore()


os.register_at_fork(after_in_child=_after_fork)
