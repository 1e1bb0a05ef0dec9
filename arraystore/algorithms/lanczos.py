"""The leading eigenvectors of a positive semidefinite matrix, by block Lanczos with thick restarts.

Vectors are rows here, and the matrix's trace is at most 1. The basis is kept orthogonal to rounding, so each step's
image has parts only along the last two blocks or, after a restart, along the Ritz vectors that were kept.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_ROUNDING = 1e-11  # of the largest value: no residual can be told from rounding below this
_NOISE = 1e-17  # of the largest value
_BLOCKS = 6  # in the basis, besides three vectors for each that is wanted
_TEMPORARIES = 6  # of a block's size
_CHUNK_NUMBERS = 1 << 15
_PASSES = 4


class Eigen(NamedTuple):
    values: np.ndarray  # falling
    vectors: np.ndarray
    steps: int
    converged: bool


def vectors_held(count: int, block: int) -> int:
    return 4 * count + (_BLOCKS + _TEMPORARIES) * block


def leading(
    times: Callable[[np.ndarray], np.ndarray],
    length: int,
    count: int,
    block: int,
    *,
    rng: np.random.Generator,
    tolerance: float,
    most_steps: int,
    eager: bool,
) -> Eigen:
    """Each step calls `times` on a block. `most_steps` blocks must hold `count` vectors.

    If `eager`, steps cost so much that convergence is tested after each, and not only when the basis is full.
    """
    room = min(3 * count + _BLOCKS * block, length)
    basis, projected = np.empty((room, length)), np.zeros((room, room))
    fresh = _orthonormal(rng.standard_normal((min(block, length), length)), basis[:0])
    near = size = 0
    for step in range(1, most_steps + 1):
        start, size = size, size + len(fresh)
        basis[start:size] = fresh
        image = times(fresh)
        projected[start:size, near:size] = parts = image @ basis[near:size].T
        image -= parts @ basis[near:size]
        fresh = _following(image[: length - size], basis[:size], projected.diagonal().max(), rng)
        near, is_full = start, size + len(fresh) > room or size == length
        if size < count or not (eager or is_full or step == most_steps):
            continue
        values, rotation = np.linalg.eigh(projected[:size, :size])
        values, rotation = values[::-1], rotation.T[::-1].copy()
        residuals = np.linalg.norm(rotation[:count, start:] @ (image @ fresh.T), axis=1)
        converged = bool((residuals <= np.maximum(tolerance * values[:count], _ROUNDING * values[0])).all())
        if converged or size == length or step == most_steps:
            break
        if is_full:
            kept = min(count + (room - count) * 2 // 5, room - block)
            for first in range(0, length, width := max(_CHUNK_NUMBERS // kept, 1)):
                basis[:kept, first : first + width] = rotation[:kept] @ basis[:size, first : first + width]
            projected[:] = 0
            projected[range(kept), range(kept)] = values[:kept]
            near, size = 0, kept
    return Eigen(values[:count], rotation[:count] @ basis[:size], step, converged or size == length)


def may_lack_copies(values: np.ndarray, block: int, tolerance: float) -> bool:
    """A block finds only as many copies of a repeated value as it has vectors. More would displace lesser values."""
    slack = np.maximum(tolerance * values, _ROUNDING * values[0])
    firsts, lasts = slice(max(len(values) - block, 0)), slice(block - 1, -1)
    is_repeated = values[firsts] - values[lasts] <= slack[firsts]
    return bool((is_repeated & (values[lasts] - values[-1] > slack[lasts])).any())


def _following(image: np.ndarray, basis: np.ndarray, largest: float, rng: np.random.Generator) -> np.ndarray:
    """The next block. Where the image has too few directions, noise below its rounding supplies the others."""
    fresh, triangle = np.linalg.qr(image.T)
    if (np.abs(triangle.diagonal()) <= _ROUNDING * largest).any():
        noise = rng.standard_normal(image.shape) * (_NOISE * largest or 1)
        fresh = np.linalg.qr((image + noise).T)[0]
    return _orthonormal(fresh.T, basis)


def _orthonormal(vectors: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Orthonormal to each other and to the basis. A pass that cancels much of them is repeated."""
    for _ in range(_PASSES):
        vectors = vectors - (vectors @ basis.T) @ basis
        if np.abs((gram := vectors @ vectors.T) - np.eye(len(gram))).sum() < 1 / 2:
            return np.linalg.inv(np.linalg.cholesky(gram)) @ vectors
        vectors = np.linalg.qr(vectors.T)[0].T
    return vectors
