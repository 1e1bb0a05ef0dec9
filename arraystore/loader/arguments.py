"""Checks of the loader's arguments."""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypedDict, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from arraystore.engine.sources.source import Source
from arraystore.loader.slices import ItemRows
from arraystore.loader.sources import RowSource
from arraystore.loader.windows import Windows
from arraystore.model.dtypes import check_dtype, exact_cast
from arraystore.runtime.errors import InvalidError, UnsupportedError

T = TypeVar("T")

Shuffle = bool | Literal["block"]
Uneven = Literal["pad", "drop", "exact"]
BatchDTypes = DTypeLike | Sequence[DTypeLike | None] | None  # for the first array, or for each
Transform = Callable[..., object]
Lengths = int | Sequence[int]


class LoaderOptions(TypedDict, total=False):
    """The keywords of `Loader`, for classes that pass them on."""

    shuffle: Shuffle
    seed: int | None
    prefetch: int
    drop_last: bool
    indices: ArrayLike | None
    weights: ArrayLike | None
    row_weights: ArrayLike | None
    index_weights: ArrayLike | None
    transform: Transform | None
    dtype: BatchDTypes
    echo: int
    rank: int
    world_size: int
    uneven: Uneven
    block_rows: int | None
    window: Lengths | None
    stride: Lengths | None
    pad: object
    group_by_length: bool


def integer(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InvalidError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def choice(name: str, value: object, options: tuple[T, ...]) -> T:
    value = bool(value) if isinstance(value, np.bool_) else value
    if not isinstance(value, bool | str) or value not in options:
        *others, last = map(repr, options)
        raise InvalidError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")
    return options[options.index(value)]


def _vector(name: str, values: ArrayLike, kinds: str, expected: str) -> np.ndarray:
    try:
        vector = np.asarray(values)
    except ValueError as error:
        raise InvalidError(f"{name} must be {expected}: {error}") from None
    if vector.ndim != 1 or (vector.size and vector.dtype.kind not in kinds):
        raise InvalidError(f"{name} must be {expected}, not {vector.dtype} of shape {vector.shape}")
    return vector


def row_numbers(indices: ArrayLike, rows: int) -> np.ndarray:
    """A private int64 copy, with NumPy's meaning for masks and negative numbers."""
    vector = _vector("indices", indices, "iub", "a vector of row numbers or a boolean mask")
    if vector.dtype == bool:
        if len(vector) != rows:
            raise InvalidError(f"indices is a mask of {len(vector):,} items, but there are {rows:,} rows")
        return np.flatnonzero(vector)
    for index in (int(vector.min()), int(vector.max())) if vector.size else ():
        if not -rows <= index < rows:
            raise InvalidError(f"indices holds {index}, but there are {rows:,} rows")
    vector = vector.astype(np.int64)
    vector[vector < 0] += rows
    return vector


def cumulative_weights(given: Mapping[str, ArrayLike], rows: int, indices: np.ndarray | None) -> np.ndarray:
    """From the one keyword in `given`. Ascending to exactly 1, so that no draw lands on a weight of zero."""
    if len(given) > 1:
        raise InvalidError(f"{' and '.join(given)} exclude each other; give one of them")
    [(name, weights)] = given.items()
    vector = _sample_weights(name, _vector(name, weights, "iufb", "a vector of numbers"), rows, indices)
    vector = vector.astype(np.float64)
    if not (np.isfinite(vector).all() and (vector >= 0).all() and vector.any()):
        raise InvalidError(
            f"{name} must be finite and not negative, and at least one row in use must have a positive weight"
        )
    vector /= vector.max()
    np.cumsum(vector, out=vector)
    vector /= vector[-1]
    return vector


def _sample_weights(name: str, vector: np.ndarray, rows: int, indices: np.ndarray | None) -> np.ndarray:
    """One for each of `indices`, or without them for each row."""
    lengths = {} if name == "index_weights" else {"row": rows}
    if name != "row_weights" and indices is not None:
        lengths["of indices"] = len(indices)
    if not lengths:
        raise InvalidError("index_weights needs indices; for a weight on every row, give row_weights")
    readings = [per for per, length in lengths.items() if length == len(vector)]
    if not readings:
        needed = ", or ".join(f"{length:,} items, one for each {per}" for per, length in lengths.items())
        raise InvalidError(f"{name} needs {needed}, not {len(vector):,}")
    if indices is None or "row" not in readings:
        return vector
    chosen = vector[indices]
    if len(readings) > 1 and not np.array_equal(chosen, vector, equal_nan=True):
        raise InvalidError(
            f"there are {rows:,} rows and as many indices, so weights could belong to either; "
            "give row_weights if weights[i] is for row i, or index_weights if it is for row indices[i]"
        )
    return chosen


def windowed(sources: list[RowSource], window: Lengths | None, stride: Lengths | None) -> list[RowSource]:
    if window is None:
        if stride is not None:
            raise InvalidError("stride is the step from one window to the next, so it needs window")
        return sources
    sides = [integer("window", each, 1) for each in (window if isinstance(window, Sequence) else [window])]
    given = sides if stride is None else stride if isinstance(stride, Sequence) else [stride] * len(sides)
    steps = [integer("stride", each, 1) for each in given]
    if not sides or len(steps) != len(sides):
        raise InvalidError(
            f"window and stride need a length for each of the same axes, not {window} and {stride}"
        )
    dense = [source for source in sources if isinstance(source, Source) and not source.sparse]
    if len(dense) < len(sources):
        raise UnsupportedError("window takes only dense arrays of numbers")
    if len(shapes := {source.shape[: len(sides)] for source in dense}) > 1:
        raise InvalidError(f"the arrays must agree on the window's axes, but they have {sorted(shapes)}")
    return [Windows(source, sides, steps) for source in dense]


def ragged_ones(
    sources: Sequence[RowSource], dtypes: Sequence[np.dtype | None], pad: object, grouped: bool
) -> list[ItemRows]:
    """Raises unless there are some for `pad` and `group_by_length`, and their dtypes hold `pad`."""
    found = []
    for source, dtype in zip(sources, dtypes, strict=True):
        if isinstance(source, ItemRows) and source.is_ragged:
            found.append(source)
            if pad is not None and exact_cast(np.asarray(pad), source.dtype if dtype is None else dtype).ndim:
                raise InvalidError("pad must be one value")
    if not found and (grouped or pad is not None):
        raise InvalidError(f"{'group_by_length' if grouped else 'pad'} is only for ragged arrays")
    return found


def takes_rng(transform: Transform | None, arrays: int) -> bool:
    """Whether it has a parameter `rng` that neither a batch nor `functools.partial` fills."""
    if transform is None or "rng" in getattr(transform, "keywords", ()):
        return False
    try:
        parameters = list(inspect.signature(getattr(transform, "forward", transform)).parameters.values())
    except (TypeError, ValueError):  # some built-ins have no signature
        return False
    return any(
        each.name == "rng"
        and (each.kind is each.KEYWORD_ONLY or (each.kind is each.POSITIONAL_OR_KEYWORD and place >= arrays))
        for place, each in enumerate(parameters)
    )


def batch_dtypes(dtype: BatchDTypes, sources: Sequence[RowSource]) -> list[np.dtype | None]:
    given = list(dtype) if isinstance(dtype, tuple | list) else [dtype] + [None] * (len(sources) - 1)
    if len(given) != len(sources):
        raise InvalidError(
            f"dtype has {len(given)} items for {len(sources)} arrays; None leaves one as it is"
        )
    dtypes = [None if each is None else check_dtype(each) for each in given]
    for source, each in zip(sources, dtypes, strict=True):
        if source.sparse and each is not None and (each.char not in np.typecodes["AllInteger"] + "?fdFD"):
            raise UnsupportedError(f"SciPy has no sparse arrays of dtype {each}; use float32")
        if source.dtype.kind == "T" and each is not None:
            raise UnsupportedError(
                f"texts cannot be converted to {each}; give dtype a tuple with None for them"
            )
        if source.dtype.kind == "c" and each is not None and each.kind != "c":
            raise UnsupportedError(f"dtype {each} would discard imaginary parts; use a transform")
    return dtypes
