"""`Lossy`, what a user asks for, and `ErrorBound`, what that promises."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from arraystore.model.lossy_grids import FLOATS, INTEGERS, FloatGrid, Levels, shortened
from arraystore.runtime.errors import InvalidError, UnsupportedError

LossyFormat = Literal[
    "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "int4", "mantissa", "shared-exponent"
]
FORMATS: tuple[LossyFormat, ...] = get_args(LossyFormat)
MAX_COLUMNS = 1 << 14  # every version file lists their ranges

_DEFAULTS: dict[str | None, dict[str, object]] = {
    **{name: {"rounding": "nearest"} for name in FLOATS},
    **{name: {"rounding": "nearest", "per": "array", "range": None} for name in INTEGERS},
    "mantissa": {"rounding": "truncate", "bits": 10},
    "shared-exponent": {"rounding": "nearest", "bits": 16, "block": 64},
    None: {},
}


@dataclass(frozen=True)
class ErrorBound:
    """A stored value differs from the one written by at most `max(absolute, relative * size)`.

    `size` is the written value's magnitude or, if `relative_to` is "block", the greatest finite one written
    with it in its block. With a range for each column, `absolute` has a number for each.
    """

    absolute: float | tuple[float, ...]
    relative: float = 0.0
    relative_to: Literal["value", "block"] = "value"

    def __str__(self) -> str:
        text = f"{np.max(self.absolute):.4g}" + " in the widest column" * isinstance(self.absolute, tuple)
        size = "|x|" if self.relative_to == "value" else "the block's greatest |x|"
        return f"{self.relative:.4g} of {size}, or {text} if that is more" if self.relative else text


@dataclass(frozen=True, repr=False)
class Lossy:
    """An `encoding=` that rounds float32 or float64 values as they are written. The array keeps its dtype.

    Parameters
    ----------
    format
        "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "int4", "mantissa" or
        "shared-exponent". With None, only `threshold` changes values.
    bits
        For "mantissa", how many bits of it to keep (10). For "shared-exponent", 8 or 16 (the default).
    block
        For "shared-exponent", how many cells along the last axis share one (64).
    per
        For "int8" and "int4": one range for the "array" (the default), or one for each "column" of the last axis.
    range
        For "int8" and "int4", (least, greatest), as numbers or as one sequence each. `save` can find it.
    rounding
        "nearest", "stochastic" or, for the float formats, "truncate", which is the default for "mantissa".
    seed
        Of stochastic rounding (0). A cell's random number depends only on this and its coordinates.
    threshold
        Values of smaller magnitude become zero.
    """

    format: LossyFormat | None = None
    _: KW_ONLY
    bits: int | None = None
    block: int | None = None
    per: Literal["array", "column"] | None = None
    range: Any = None
    rounding: Literal["nearest", "stochastic", "truncate"] | None = None
    seed: int | None = None
    threshold: float = 0.0

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in FORMATS:
            raise InvalidError(f"unknown lossy format {self.format!r}; choose from {', '.join(FORMATS)}")
        put = partial(object.__setattr__, self)
        defaults = _DEFAULTS[self.format] | ({"seed": 0} if self.rounding == "stochastic" else {})
        if self.range is not None and "range" in defaults:
            put("range", _checked_range(self.range))
            if isinstance(self.range[0], tuple):
                if self.per == "array":
                    raise InvalidError("per='array' takes a range of two numbers, not one for each column")
                defaults["per"] = "column"
        for name in ("bits", "block", "per", "range", "rounding", "seed"):
            if getattr(self, name) is None:
                put(name, defaults.get(name))
            elif name not in defaults:
                needs = "rounding='stochastic'" if name == "seed" else f"another format than {self.format!r}"
                raise InvalidError(f"{name}= needs {needs}")
        for name, least, most in (("bits", 0, 52), ("block", 2, 1 << 16), ("seed", 0, (1 << 64) - 1)):
            if (value := getattr(self, name)) is not None:
                if (
                    isinstance(value, bool)
                    or not isinstance(value, numbers.Integral)
                    or not least <= int(value) <= most
                ):
                    raise InvalidError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
                put(name, int(value))
        if self.format == "shared-exponent" and self.bits not in (8, 16):
            raise InvalidError(f"shared-exponent blocks have 8 or 16 bits, not {self.bits}")
        if self.per not in (None, "array", "column"):
            raise InvalidError(f"per must be 'array' or 'column', not {self.per!r}")
        roundings = ["nearest", "stochastic"] + ["truncate"] * (self.format in (*FLOATS, "mantissa"))
        if self.format and self.rounding not in roundings:
            raise InvalidError(
                f"unknown rounding {self.rounding!r} for {self.format}; choose from {', '.join(roundings)}"
            )
        if not isinstance(self.threshold, numbers.Real) or not 0 <= float(self.threshold) < math.inf:
            raise InvalidError(f"threshold must be a finite number, at least 0, not {self.threshold!r}")
        put("threshold", float(self.threshold))
        if self.format is None and not self.threshold:
            raise InvalidError("Lossy needs a format, or a threshold above 0")

    def __repr__(self) -> str:
        given = {name: repr(value) for name, value in record(self).items() if name != "format"}
        if self.range and isinstance(self.range[0], tuple) and len(self.range[0]) > 4:
            given["range"] = f"<{len(self.range[0])} columns>"
        parts = [repr(self.format)] * bool(self.format) + [f"{name}={text}" for name, text in given.items()]
        return f"Lossy({', '.join(parts)})"


def record(lossy: Lossy) -> dict[str, object]:
    """The settings that apply, as JSON. `Lossy(**record)` gives them back."""
    found = {field.name: getattr(lossy, field.name) for field in fields(lossy)}
    return {
        name: value for name, value in found.items() if value is not None and (value or name != "threshold")
    }


def option(lossy: Lossy) -> str | Lossy:
    """The shortest `encoding=` that asks for the same."""
    return lossy.format if lossy.format and lossy == Lossy(lossy.format) else lossy


def fitted(lossy: Lossy, shape: tuple[int, ...], dtype: np.dtype) -> Lossy:
    """The settings as an array keeps them: checked against it, and with a range in its dtype."""
    if dtype not in (np.float32, np.float64):
        raise UnsupportedError(
            f"lossy encodings are for float32 and float64, not {dtype}; give dtype='float32'"
        )
    if lossy.format == "mantissa" and (lossy.bits or 0) >= np.finfo(dtype).nmant:
        raise InvalidError(
            f"{dtype} has {np.finfo(dtype).nmant} mantissa bits, so bits={lossy.bits} drops none"
        )
    if lossy.per == "column" and (len(shape) < 2 or not 0 < shape[-1] <= MAX_COLUMNS):
        raise InvalidError(
            f"per='column' needs two or more axes and 1 to {MAX_COLUMNS:,} columns, not shape {shape}; use per='array'"
        )
    if lossy.range is None:
        return lossy
    wanted = np.array(lossy.range)
    if wanted.ndim == 2 and wanted.shape[1] != shape[-1]:
        raise InvalidError(f"range= has {wanted.shape[1]} columns, but the array has {shape[-1]}")
    if np.abs(wanted).max() > (limit := float(np.finfo(dtype).max) / 4):
        raise InvalidError(
            f"{lossy.format} needs a range within {limit:.3g} of zero; use bfloat16 or mantissa"
        )
    return replace(lossy, range=wanted.astype(dtype).tolist())


def levels(lossy: Lossy, dtype: np.dtype) -> Levels:
    return Levels.between(lossy.range[0], lossy.range[1], INTEGERS[str(lossy.format)], dtype)


def float_grid(lossy: Lossy, dtype: np.dtype) -> FloatGrid:
    return FLOATS.get(str(lossy.format)) or shortened(dtype, lossy.bits or 0)


def error_bound(lossy: Lossy, dtype: np.dtype) -> ErrorBound:
    share = 0.5 if lossy.rounding == "nearest" else 1.0  # of a step
    if lossy.format is None:
        return ErrorBound(lossy.threshold)
    if lossy.format in INTEGERS:
        lo, step, hi, _ = levels(lossy, dtype)
        # Levels are themselves rounded to the dtype, and so is the search for them.
        slack = 4 * np.spacing(np.maximum(abs(lo), abs(hi))).astype(np.float64)
        bounds = np.maximum(np.where(lo == hi, 0, share * step.astype(np.float64) + slack), lossy.threshold)
        return ErrorBound(tuple(bounds.tolist()) if isinstance(lossy.range[0], tuple) else float(bounds[0]))
    if lossy.format == "shared-exponent":
        return ErrorBound(lossy.threshold, 2 * share / (2 ** ((lossy.bits or 0) - 1) - 1), "block")
    grid = float_grid(lossy, dtype)
    subnormal = share * 2.0 ** (grid.least_exponent - grid.mantissa)
    return ErrorBound(max(subnormal, lossy.threshold), share * 2.0**-grid.mantissa)


def _checked_range(given: Iterable[ArrayLike]) -> tuple[float | tuple[float, ...], ...]:
    try:
        lo, hi = np.broadcast_arrays(*(np.asarray(each, np.float64) + 0.0 for each in given))
    except (TypeError, ValueError):
        lo = hi = np.array(np.nan)
    if isinstance(given, str) or lo.ndim > 1 or not (np.isfinite(lo) & np.isfinite(hi) & (lo <= hi)).all():
        raise InvalidError(
            f"range must be (least, greatest): finite numbers, or one of each for every column, not {given!r:.200}"
        )
    return (tuple(lo.tolist()), tuple(hi.tolist())) if lo.ndim else (float(lo), float(hi))
