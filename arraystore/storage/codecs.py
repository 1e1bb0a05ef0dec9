"""Block codecs: our own entropy codec, or a compressor from numcodecs after optional delta and shuffle filters."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import _arraystore_kernels as kernels
import numpy as np

from arraystore.runtime.errors import CorruptionError, InvalidError, UnsupportedError
from arraystore.storage import entropy
from arraystore.storage.disk.files import Bytes
from arraystore.storage.entropy import Part, Parts

if TYPE_CHECKING:
    import numcodecs.abc

Spec = str | dict[str, Any] | None
"""A `codec=` option as JSON: "auto", None, or the compressor, its settings and the filters."""
SPEC_KEYS = ("compressor", "settings", "shuffle", "delta", "width")

# The allow-list: a name gives its number in a codec id, its numcodecs class and its default settings.
COMPRESSORS: dict[str, tuple[int, str, dict[str, object]]] = {
    "lz4": (1, "LZ4", {}),
    "zstd": (2, "Zstd", {"level": 1}),
    "blosc": (3, "Blosc", {}),
    "gzip": (4, "GZip", {}),
}
NUMBERS = {name: number for name, (number, _, _) in COMPRESSORS.items()} | {entropy.NAME: entropy.ID}
_NAMES = {number: name for name, number in NUMBERS.items()}
_SHUFFLE, _DELTA = 0x10, 0x20
_DELTA_WIDTHS = (1, 2, 4, 8)

_TRIAL_BYTES = 128 << 10  # of each sample page
_FAIRLY_SMALL = 0.75  # of the size; numcodecs is called a page at a time, and must save more than our codec
_ZSTD_TIME = 1.1  # it decodes several times more slowly than the others, so its bytes count for more


@dataclass(frozen=True)
class Codec:
    """Delta, then shuffle, then the compressor. The filters work on items of `width` bytes.

    The entropy codec takes no filters, and cuts blocks into `parts`.
    """

    compressor: str
    shuffle: bool = False
    delta: bool = False
    width: int = 1
    settings: tuple[tuple[str, object], ...] = ()
    parts: Parts = ()

    def __post_init__(self) -> None:
        if self.compressor not in NUMBERS:
            raise InvalidError(f"unknown compressor {self.compressor!r}; use {', '.join(NUMBERS)}")
        if self.compressor == entropy.NAME and (self.shuffle or self.delta or self.settings):
            raise InvalidError("the entropy codec chooses its own filters and settings; name it alone")
        widths = _DELTA_WIDTHS if self.delta else range(1, 256)
        if isinstance(self.width, bool) or self.width not in widths:
            raise InvalidError(
                f"cannot filter items of {self.width} bytes; shuffle takes 1 to 255 and delta 1, 2, 4 or 8"
            )

    @property
    def id(self) -> int:
        """The number in `Ref.codec`: all that decoding needs."""
        filters = _SHUFFLE * self.shuffle | _DELTA * self.delta
        return NUMBERS[self.compressor] | filters | (self.width << 8 if filters else 0)

    def encode_blocks(self, data: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The blocks `data[bounds[i]:bounds[i + 1]]`, and their new bounds. One that does not shrink is copied."""
        if self.compressor == entropy.NAME:
            return entropy.encode(data, bounds, self.parts)
        stored = []
        for start, stop in pairwise(bounds.tolist()):
            block = data[start:stop]
            packed = np.frombuffer(self.encode(block), np.uint8) if len(block) else block
            stored.append(packed if len(packed) < len(block) else block)
        return np.concatenate(stored), np.cumsum([0, *map(len, stored)], dtype=np.int64)

    def encode(self, block: Bytes) -> bytes:
        """One block. The entropy codec gives it back as it is, unless it shrinks."""
        data = np.frombuffer(block, np.uint8)
        if self.compressor == entropy.NAME:
            return entropy.encode(data, np.array([0, len(data)], np.int64), self.parts)[0].tobytes()
        if self.delta:
            data = data.copy()
            kernels.delta_bytes(data, self.width, False)
        if self.shuffle:
            source, data = data, np.empty_like(data)
            kernels.shuffle_bytes(source, data, self.width, False)
        elif self.compressor == "blosc" and self.width in _DELTA_WIDTHS and len(data) % self.width == 0:
            data = data.view(f"u{self.width}")  # Blosc's own shuffle takes its width from the array
        return bytes(_compressor(self.compressor, self.settings).encode(data))

    def decode(self, stored: Bytes, out: np.ndarray) -> None:
        """Fill `out`, a uint8 array, exactly."""
        target = np.empty_like(out) if self.shuffle else out
        try:
            _decompress(self.compressor, np.frombuffer(stored, np.uint8), target)
        except (RuntimeError, ValueError, IndexError, zlib.error) as error:
            raise CorruptionError(f"its {self.compressor} data cannot be decoded ({error})") from None
        if self.shuffle:
            kernels.shuffle_bytes(target, out, self.width, True)
        if self.delta:
            kernels.delta_bytes(out, self.width, True)


LONG_BLOCK = 256 << 10
LONG_ZSTD = Codec("zstd", settings=(("level", 3),))  # level 1 misses most of such a block's distant repeats


@lru_cache(maxsize=256)
def codec_of(number: int) -> Codec:
    """The codec with this id, with default settings."""
    try:
        codec = Codec(_NAMES[number & 0xF], bool(number & _SHUFFLE), bool(number & _DELTA), number >> 8 or 1)
        if codec.id == number:
            return codec
    except (KeyError, InvalidError):
        pass
    raise CorruptionError(f"its codec {number:#06x} is not one that this release knows")


@lru_cache(maxsize=64)
def _compressor(name: str, settings: tuple[tuple[str, object], ...]) -> "numcodecs.abc.Codec":
    import numcodecs

    _, kind, defaults = COMPRESSORS[name]
    try:
        compressor = getattr(numcodecs, kind)(**(defaults | dict(settings)))
        compressor.encode(bytes(64))  # most settings are checked only when they are used
    except (TypeError, ValueError, RuntimeError, OverflowError, zlib.error) as error:
        raise UnsupportedError(
            f"numcodecs {numcodecs.__version__} refuses the {name} settings {dict(settings)!r:.200} ({error}); "
            "upgrade it, or save the array with another codec"
        ) from None
    return compressor


def _decompress(name: str, stored: np.ndarray, out: np.ndarray) -> None:
    if name == entropy.NAME:
        kernels.entropy_decode(stored, out)
    elif name == "gzip":  # numcodecs would inflate without a limit
        inflater = zlib.decompressobj(wbits=31)
        data = inflater.decompress(stored.data, len(out) + 1)
        if len(data) != len(out) or not inflater.eof:
            raise ValueError(f"it does not hold {len(out)} bytes")
        out[:] = np.frombuffer(data, np.uint8)
    elif _declared_size(name, stored) == len(out):
        _compressor(name, ()).decode(stored, out)
    else:  # numcodecs would leave the end of a larger buffer untouched
        raise ValueError(f"it does not hold {len(out)} bytes")


def _declared_size(name: str, stored: np.ndarray) -> int | None:
    head = stored[:18].tobytes()
    if name == "lz4":
        return int.from_bytes(head[:4], "little")
    if name == "blosc":
        whole = len(head) >= 16 and int.from_bytes(head[12:16], "little") == len(stored)
        return int.from_bytes(head[4:8], "little") if whole else None
    flags = head[4]  # a Zstandard frame header, RFC 8878 section 3.1.1.1
    single_segment = flags >> 5 & 1
    start = 6 - single_segment + (0, 1, 2, 4)[flags & 3]
    width = (single_segment, 2, 4, 8)[flags >> 6]
    return int.from_bytes(head[start : start + width], "little") + (256 if width == 2 else 0)


def parse_codec(option: object) -> Spec:
    """Check a `codec=` option and give it the form in which it is stored. A stored form is accepted too."""
    if isinstance(option, dict):
        return _checked(option)
    if isinstance(option, str):
        option = option.strip().lower()
        if option in ("auto", "none"):
            return "auto" if option == "auto" else None
        option = [name.strip() for name in option.split("+")]
    elif option is None:
        return None
    steps = [_step(step) for step in (option if isinstance(option, list | tuple) else [option])]
    names = [name for name, _ in steps]
    filters = names[:-1]
    if (
        not names
        or names[-1] not in NUMBERS
        or filters not in ([], ["shuffle"], ["delta"], ["delta", "shuffle"])
    ):
        raise InvalidError(
            f"unknown codec {'+'.join(names)!r}; use 'auto', 'none', 'entropy', or one of {', '.join(COMPRESSORS)}, "
            "optionally after 'shuffle+', 'delta+' or 'delta+shuffle+'"
        )
    widths = {_filter_width(name, settings) for name, settings in steps[:-1] if settings}
    if len(widths) > 1:
        raise InvalidError("the Delta and Shuffle filters must have the same item size")
    return _checked(
        {
            "compressor": names[-1],
            "settings": steps[-1][1],
            "shuffle": "shuffle" in filters,
            "delta": "delta" in filters,
            "width": widths.pop() if widths else None,
        }
    )


def stored_codec(spec: Any) -> Spec:
    """Check the form of a stored option. Its settings wait for a write, so no read depends on numcodecs taking them."""
    if spec is None or spec == "auto":
        return spec
    kinds = {"settings": dict, "shuffle": bool, "delta": bool, "width": int | None}
    if not all(isinstance(spec[key], kind) for key, kind in kinds.items()):
        raise InvalidError(f"bad codec {spec!r:.200}")
    hash(_explicit(spec, 1))  # settings are single values
    return spec


def _step(step: object) -> tuple[str, dict[str, Any]]:
    if isinstance(step, str):
        return step, {}
    if isinstance(step, type) or not hasattr(step, "get_config"):
        raise UnsupportedError(f"codec must be a name, None or a numcodecs codec, not {step!r}")
    given = step.get_config().items()
    # NumPy's scalars become Python's, so that JSON can hold them.
    settings = {name: value.item() if isinstance(value, np.generic) else value for name, value in given}
    return str(settings.pop("id")), settings


def _filter_width(name: str, settings: dict[str, Any]) -> int:
    if name == "shuffle":
        return int(settings["elementsize"])
    if np.dtype(settings["astype"]) != np.dtype(settings["dtype"]):
        raise InvalidError("a Delta filter with astype= can lose values; leave astype out")
    return np.dtype(settings["dtype"]).itemsize


def _checked(spec: dict[str, Any]) -> dict[str, Any]:
    try:
        _explicit(spec, 1).encode(bytes(64))
    except InvalidError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError, OverflowError, zlib.error) as error:
        raise InvalidError(f"cannot use the codec {spec!r}: {error}") from None
    return spec


def _explicit(spec: dict[str, Any], width: int) -> Codec:
    if spec["width"] is not None:
        width = spec["width"]
    elif spec["delta"]:
        width = math.gcd(width, 8)
    settings = tuple(sorted(spec["settings"].items()))
    return Codec(spec["compressor"], spec["shuffle"], spec["delta"], width, settings)


def describe_codec(spec: Spec) -> str:
    """The name of a stored option, such as "shuffle+lz4"."""
    if not isinstance(spec, dict):
        return spec or "none"
    return "+".join([*(name for name in ("delta", "shuffle") if spec[name]), spec["compressor"]])


def choose_codec(
    spec: Spec, sample: Sequence[Bytes], width: int, cuts: Sequence[Parts] = (), *, sparingly: bool = False
) -> Codec | None:
    """The codec for a tile, given a few of its pages, the width of their items, and ways to cut them into fields.

    "auto" falls back on the entropy codec, which passes over noise cheaply and judges each page for itself.
    `sparingly`, it uses no codec that leaves more than three quarters.
    """
    if spec is None:
        return None
    width = width if 1 <= width <= 255 else 1
    if isinstance(spec, dict) and spec["compressor"] != entropy.NAME:
        return _explicit(spec, width)
    own = [Codec(entropy.NAME, parts=parts) for parts in cuts or [(Part(entropy.item_fields(width)),)]]
    pages = [page for page in sample if len(page)]
    if not pages or (spec != "auto" and len(own) == 1):
        return own[0]
    shares = {codec: share_left(codec, pages) for codec in own}
    best = min(shares, key=shares.__getitem__)
    if spec != "auto":
        return best

    # The others win only by long repeats. LZ4 skips through noise almost for free, and finds most of them.
    lz4, to_beat = Codec("lz4"), min(shares[best], _FAIRLY_SMALL)
    costs = {lz4: share_left(lz4, pages)}
    others = [Codec("zstd")] if costs[lz4] < 0.9 else []
    if shares[best] < _FAIRLY_SMALL:
        others += [Codec("zstd", width > 1, True, math.gcd(width, 8))]
        others += [Codec("zstd", True, width=width)] if width > 1 else []
    if width == 1 and len(pages[0]) == LONG_BLOCK:
        others += [LONG_ZSTD]
    elif width == 1 and others and (period := _period(pages[len(pages) // 2])) > 4:
        others += [Codec("zstd", True, width=period)]
    # One page turns most of them away.
    middle = [pages[len(pages) // 2]]
    bar = share_left(best, middle) if others else 0
    for codec in others:
        if costs[lz4] < 1.5 * to_beat or share_left(codec, middle) < bar:
            costs[codec] = share_left(codec, pages) * _ZSTD_TIME
    other = min(costs, key=costs.__getitem__)
    if costs[other] < to_beat:
        return other
    return None if sparingly and shares[best] > _FAIRLY_SMALL else best


def _period(page: Bytes) -> int:
    """The distance at which many bytes repeat, as they do in texts of one length and pattern. 0 if there is none."""
    data = np.frombuffer(page, np.uint8)[:1024]
    if len(data) < 1024:
        return 0
    same = (np.lib.stride_tricks.sliding_window_view(data, 960)[1:] == data[:960]).mean(axis=1)
    return int((same > 0.95 * same.max()).argmax()) + 1 if same.max() > 0.3 else 0


def share_left(codec: Codec, sample: Sequence[Bytes]) -> float:
    """Of the bytes of these pages."""
    pages = [np.frombuffer(page, np.uint8)[:_TRIAL_BYTES] for page in sample]
    bounds = np.cumsum([0, *map(len, pages)], dtype=np.int64)
    return len(codec.encode_blocks(np.concatenate(pages), bounds)[0]) / int(bounds[-1]) if bounds[-1] else 1
