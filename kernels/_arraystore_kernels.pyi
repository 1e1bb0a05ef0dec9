"""The types of the C++ kernels. Each group names the file, under kernels/, that defines and explains it.

Every buffer must be C-contiguous. A kernel writes its results into the arrays that it is given, or returns
them as `bytes` for `np.frombuffer` if their length is not known beforehand.
"""

from mmap import mmap
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

# An array of any dtype is taken as its bytes.
_WritableBytes: TypeAlias = NDArray[np.generic] | bytearray | memoryview | mmap
_Bytes: TypeAlias = _WritableBytes | bytes
_I32: TypeAlias = NDArray[np.int32] | memoryview
_I64: TypeAlias = NDArray[np.int64] | memoryview
_U16: TypeAlias = NDArray[np.uint16] | memoryview
_U32: TypeAlias = NDArray[np.uint32] | memoryview
_U64: TypeAlias = NDArray[np.uint64] | memoryview
_F64: TypeAlias = NDArray[np.float64] | memoryview
_Keys: TypeAlias = _I32 | _I64
# C++ structs, such as block references, as a structured array, as rows of their fields, or as bytes.
_Records: TypeAlias = _Bytes

# Blocks in memory: the pool's arena, a buffer for those that it had no room for, their starts, their references.
_Held: TypeAlias = tuple[_Bytes, _Bytes, _I64, _Records]
# The references of the pages that a selection needs, and a task for each.
_Located: TypeAlias = tuple[bytes, bytes]
# Tiles, their bounds, pages, tasks and the packed selection.
_Batch = TypeVar("_Batch", bound=tuple[_Held, _I64, _Held, _Records, _I64])
# The fields of Columns in algorithms/sgd.cpp.
_Columns: TypeAlias = tuple[_F64, _F64, _F64, _I64, int, float, _F64]
# The fields of Rows in formats/text.cpp.
_ParsedRows: TypeAlias = tuple[bytes, bytes, bytes, bytes, bytes, bytes, bytes, bytes]

# module.cpp
class Malformed(ValueError): ...

def best_isa() -> int: ...
def use_isa(isa: int) -> None: ...

# storage/checksum.cpp
def crc32c(data: _Bytes) -> int: ...
def describe_blocks(data: _Bytes, bounds: _I64, refs: _Records) -> None: ...
def first_damaged(refs: _Records, buffer: _Bytes, offsets: _I64) -> int: ...

# storage/entropy/
def entropy_encode(data: _Bytes, bounds: _I64, parts: _I64, out: _WritableBytes, ends: _I64) -> None: ...
def entropy_decode(stored: _Bytes, out: _WritableBytes) -> None: ...
def decode_blocks(refs: _Records, buffer: _WritableBytes, offsets: _I64) -> list[tuple[int, str]]: ...
def entropy_parts(stored: _Bytes, size: int) -> bytes: ...

# storage/fileio.cpp
def read_ranges(path: bytes, refs: _Records, buffer: _WritableBytes, offsets: _I64) -> tuple[int, int]: ...
def advise_ranges(path: bytes, refs: _Records) -> None: ...
def start_writeback(fd: int, start: int, length: int) -> None: ...
def survey_refs(refs: _Records) -> tuple[bool, bool, int, int]: ...

# storage/filters.cpp
def shuffle_bytes(source: _Bytes, target: _WritableBytes, width: int, undo: bool) -> None: ...
def delta_bytes(data: _WritableBytes, width: int, undo: bool) -> None: ...

# storage/pool.cpp
def pool_find(
    table: _I32, slots: _Records, refs: _Records, ids: _I64, starts: _I64, now: int, swept: bool
) -> int: ...
def pool_place(
    table: _I32,
    slots: _Records,
    free: _I64,
    gaps: _Records,
    cursor: _I64,
    refs: _Records,
    ids: _I64,
    starts: _I64,
    now: int,
    swept: bool,
) -> tuple[int, int]: ...
def pool_absent(table: _I32, slots: _Records, refs: _Records) -> bytes: ...
def pool_index(table: _I32, slots: _Records) -> None: ...
def pool_settle(slots: _Records, ids: _I64, state: int) -> None: ...
def pool_release(slots: _Records, ids: _I64) -> None: ...
def prefer_huge_pages(arena: _WritableBytes) -> None: ...  # only on Linux

# tiles/statistics.cpp
def survey_zones(
    values: _Bytes,
    item: int,
    cols: int,
    by_column: bool,
    zone_rows: int,
    order: _I64,
    least: _WritableBytes,
    greatest: _WritableBytes,
    nans: _U32,
    scores: NDArray[np.float32],
) -> None: ...

# tiles/columns/encode.cpp
def survey_columns(
    matrix: _Bytes, cols: int, number: int, columns: _U32, surveys: _Records, codes: _U16
) -> bytes: ...
def write_columns(
    matrix: _Bytes,
    cols: int,
    number: int,
    columns: _U32,
    groups: _Records,
    codes: _U16,
    examples: _U32,
    page_rows: int,
    bounds: _I64,
) -> tuple[bytes, bytes]: ...

# tiles/dense/dictionary.cpp
def index_values(bytes: _Bytes, item: int, limit: int, codes: _U16) -> bytes: ...

# tiles/dense/frame.cpp
def integer_range(bytes: _Bytes, number: int) -> tuple[int, int] | None: ...
def narrow(bytes: _Bytes, number: int, base: _Bytes, width: int, out: _WritableBytes) -> None: ...

# tiles/scaled/lists.cpp
def list_scaled(given: _Bytes, cols: int, most: int) -> bytes | None: ...

# tiles/scaled/encode.cpp
def write_scaled(
    matrix: _Bytes, cols: int, number: int, disk: float, look_up: float, most_bytes: float
) -> tuple[bytes, bytes] | None: ...

# tiles/dense/packed.cpp
def pack_bits(
    values: _I64, bases: _I64, bits: _Bytes, delta: bool, page_rows: int, bounds: _I64
) -> bytes: ...

# tiles/dense/toc_encode.cpp
def encode_toc(
    matrix: _Bytes, item: int, cols: int, page_rows: int, page_cols: int
) -> tuple[bytes, bytes, bytes] | None: ...

# tiles/sparse/alto.cpp
def encode_alto(
    coords: _I64, rank: int, values: _Bytes, item: int, meta: _Bytes, cuts: _I64, boxes: _I64, bounds: _I64
) -> bytes: ...
def allow_pext(allowed: bool) -> bool: ...

# tiles/sparse/coo.cpp
def encode_coo(coords: _I64, values: _Bytes, item: int, cuts: _I64, boxes: _I64, bounds: _I64) -> bytes: ...

# tiles/sparse/csr_encode.cpp
def measure_lines(lines: _I64, indices: _I64, page_cells: int) -> tuple[int, int, int, int] | None: ...
def tabulate_values(values: _Bytes, item: int, limit: int, codes: _WritableBytes) -> bytes: ...
def tabulate_counts(number: int, values: _Bytes, codes: _WritableBytes) -> int: ...
def expand_lines(
    pointers: _Bytes, indices: _Bytes, item: int, first: int, length: int, lines: _I64, out: _I64
) -> bool: ...
def encode_lines(
    lines: _I64, indices: _I64, cells: _Bytes, major: int, page_cells: int
) -> tuple[bytes, bytes, bytes]: ...

# tiles/sparse/hicoo.cpp
def encode_hicoo(
    coords: _I64, rank: int, values: _Bytes, item: int, meta: _Bytes, cuts: _I64, boxes: _I64, bounds: _I64
) -> bytes: ...

# read/csr_rows.cpp
def locate_rows(tiles: _Held, packed: _I64) -> _Located: ...
def count_rows(
    tiles: _Held, pages: _Held, tasks: _Records, packed: _I64, skipped: _Bytes, item: int, counts: _I64
) -> None: ...
def fill_rows(
    tiles: _Held,
    pages: _Held,
    tasks: _Records,
    packed: _I64,
    skipped: _Bytes,
    item: int,
    room: _I64,
    pointers: NDArray[np.generic],
    indices: NDArray[np.generic],
    data: _WritableBytes,
) -> bool: ...

# read/dense.cpp
def locate(tiles: _Held, bounds: _I64, packed: _I64) -> _Located: ...
def verbatim(tiles: _Held, bounds: _I64, refs: _Records, tasks: _Records, packed: _I64) -> bytes: ...
def gather(
    tiles: _Held, bounds: _I64, pages: _Held, tasks: _Records, packed: _I64, result: _WritableBytes, item: int
) -> None: ...
def overlapping(table: _I64, pitch: int, packed: _I64, counting: bool) -> tuple[bytes, int]: ...

# read/patches.cpp
def touched(tiles: _Held, pages: _Held, tasks: _Records, packed: _I64, axis: int, item: int) -> bytes: ...
def list_patches(tiles: _Held, pages: _Held, tasks: _Records, shape: _I64, item: int) -> bytes | None: ...

# read/resident.cpp
def probe_key(point: _I64, space_tile: _I64) -> int: ...
def resident_cell(
    table: _I32,
    slots: _Records,
    arena: _Bytes,
    now: int,
    probes: dict[int, bytes | None],
    space_tile: _I64,
    key: tuple[object, ...],
    reversed: bool,
    fill: bytes,
    value: _WritableBytes,
) -> int: ...
def resident_rows(
    table: _I32,
    slots: _Records,
    arena: _Bytes,
    now: int,
    bands: _Records,
    filter: _Bytes,
    patches: _Records,
    patch_pages: _Records,
    indices: _I64,
    out: _WritableBytes,
    others: list[int],
) -> int: ...
def resident_runs(
    table: _I32,
    slots: _Records,
    arena: _Bytes,
    now: int,
    bands: _Records,
    starts: _I64,
    bounds: _I64,
    out: _WritableBytes,
) -> int: ...
def run_bounds(pairs: _I64, length: int, starts: _I64, bounds: _I64) -> int: ...
def cut_sequences(values: np.ndarray, bounds: _I64) -> list[np.ndarray]: ...
def cut_texts(utf8: _Bytes, bounds: _I64) -> list[str]: ...
def parse_window(
    key: object, shape: tuple[int, ...], integers: frozenset[type], most: int
) -> tuple[bytes, tuple[int, ...]] | None: ...
def resident_boxes(
    table: _I32,
    slots: _Records,
    arena: _Bytes,
    now: int,
    layers: tuple[bytes, ...],
    reversed: bool,
    fill: bytes,
    boxes: _I64,
    rank: int,
    result: _WritableBytes,
) -> tuple[int, bytes, bytes] | None: ...
def resident_window(
    table: _I32,
    slots: _Records,
    arena: _Bytes,
    now: int,
    layers: tuple[bytes, ...],
    reversed: bool,
    fill: bytes,
    packed: bytes,
    result: _WritableBytes,
) -> int: ...

# read/sparse.cpp
def locate_cells(tiles: _Held, packed: _I64) -> _Located: ...
def paint(
    tiles: _Held, pages: _Held, tasks: _Records, packed: _I64, result: _WritableBytes, item: int
) -> None: ...
def collect(tiles: _Held, pages: _Held, tasks: _Records, packed: _I64, item: int) -> tuple[bytes, bytes]: ...
def paint_sorted(coords: _I64, values: _Bytes, packed: _I64, result: _WritableBytes, item: int) -> None: ...

# ops/groups.cpp
def group_floats(
    values: NDArray[np.floating], labels: _I64, cols: int, rule: int, centres: _F64, result: _F64
) -> None: ...
def group_integers(values: _I64, labels: _I64, cols: int, rule: int, centres: _I64, result: _I64) -> None: ...

# ops/order.cpp
def float_keys(bits: _Keys, signed_zero: bool, keys: _Keys) -> None: ...
def float_bits(keys: _Keys) -> None: ...
def rank_keys(edges: _Keys, values: _Keys, floats: bool, counts: bool, out: _I64) -> None: ...
def rank_evenly(
    edges: NDArray[np.floating], values: NDArray[np.floating], counts: bool, out: _I64
) -> None: ...
def count_places(places: _I64, counts: _I64) -> None: ...
def tally_keys(values: _Keys, floats: bool, found: _I64) -> int: ...
def sift(
    values: _Keys,
    floats: bool,
    along_rows: bool,
    edges: _Keys,
    rates: _I64,
    seed: int,
    counts: _I64,
    taken: _I64,
) -> bytes: ...
def sort_rows(values: _Keys, floats: bool, signed_zero: bool, length: int, keys: _Keys) -> None: ...

# ops/row_sums.cpp
def group_sums(
    tiles: _Held,
    bounds: _I64,
    pages: _Held,
    tasks: _Records,
    packed: _I64,
    number: int,
    labels: _I64,
    cols: int,
    result: _F64,
) -> None: ...
def accumulate(values: _WritableBytes, number: int, rows: int, cols: int, operation: int) -> None: ...
def take_columns(
    tiles: _Held,
    bounds: _I64,
    pages: _Held,
    tasks: _Records,
    packed: _I64,
    number: int,
    columns: _I64,
    out: _WritableBytes,
) -> tuple[int, int] | None: ...
def masked_sums(
    tiles: _Held,
    bounds: _I64,
    pages: _Held,
    tasks: _Records,
    packed: _I64,
    number: int,
    comparisons: _Records,
    mask: _WritableBytes,
    result: _F64,
) -> int | None: ...
def chain(
    tiles: _Held,
    bounds: _I64,
    pages: _Held,
    tasks: _Records,
    packed: _I64,
    number: int,
    vectors: _F64,
    count: int,
    weights: _F64,
    height: int,
    single: bool,
    result: _F64,
) -> bool: ...

# ops/dense_products.cpp
def multiply(
    tiles: _Held,
    bounds: _I64,
    pages: _Held,
    tasks: _Records,
    packed: _I64,
    number: int,
    left: bool,
    operand: _Bytes,
    operand_item: int,
    count: int,
    result: _F64,
) -> int: ...
def reduce(
    tiles: _Held,
    bounds: _I64,
    pages: _Held,
    tasks: _Records,
    packed: _I64,
    number: int,
    kind: int,
    strides: _I64,
    result: _F64,
) -> int: ...
def gram(
    tiles: _Held,
    bounds: _I64,
    pages: _Held,
    tasks: _Records,
    packed: _I64,
    number: int,
    cols: int,
    result: _F64,
) -> bytes: ...

# ops/sparse_products.cpp
def multiply_sparse(
    tiles: _Held,
    pages: _Held,
    tasks: _Records,
    number: int,
    axis: int,
    k: int,
    weights: NDArray[np.float32 | np.float64],
    weights_lo: int,
    out: _F64,
    out_lo: int,
    row_begin: int,
    row_end: int,
    skipped: _I64,
    skipped_axis: int,
) -> None: ...

# ops/tensor_products.cpp
def mttkrp(
    tiles: _Held,
    pages: _Held,
    tasks: _Records,
    number: int,
    mode: int,
    factors: tuple[_Bytes | None, ...],
    single: bool,
    columns: int,
    first: int,
    width: int,
    sums: _F64,
    pitch: int,
    lo: int,
    hi: int,
    table: _U32,
    rows: _I64,
    used: int,
    part: int,
    parts: int,
    by_rows: bool,
) -> int: ...
def add_rows(out: _F64, columns: int, first: int, rows: _I64, sums: _F64, width: int) -> None: ...

# loader/shuffle.cpp
def permutation32(seed: _U64, out: _U32) -> None: ...
def permutation64(seed: _U64, out: _U64) -> None: ...

# algorithms/blocks.cpp
def column_products(values: _F64, shift: _F64, targets: _F64, out: _F64) -> None: ...
def add_to_nearest(
    values: _F64, shift: _F64, centers: _F64, half_norms: _F64, sums: _F64, counts: _F64
) -> None: ...
def find_nearest(
    values: _F64, shift: _F64, centers: _F64, half_norms: _F64, labels: _I64, distances: _F64
) -> None: ...

# algorithms/sgd.cpp
def descend_dense(
    held: list[_Batch],
    decoded: _WritableBytes,
    number: int,
    cols: int,
    standard: _Columns,
    settings: _F64,
    model: _F64,
    clock: _I64,
    order: _U32,
    labels: _F64,
) -> tuple[float, int]: ...
def descend_sparse(
    pointers: _I64,
    columns: _I64,
    values: _F64,
    standard: _Columns,
    settings: _F64,
    model: _F64,
    clock: _I64,
    order: _U32,
    labels: _F64,
) -> tuple[float, int]: ...

# formats/text.cpp
def parse_libsvm(block: _Bytes, number: int) -> tuple[int, str, bytes] | _ParsedRows: ...
def line_for_each_field(text: _Bytes, delimiter: int, width: int, out: _WritableBytes) -> int: ...
def count_plain_fields(text: _Bytes, reals: bool, indexed: bool) -> int: ...

# The two submodules are written as classes, because a stub of one file cannot declare a submodule.
class planes:
    # read/planes.cpp
    @staticmethod
    def locate(tiles: _Held, bounds: _I64, packed: _I64, bits: int) -> _Located: ...
    @staticmethod
    def gather(
        tiles: _Held,
        bounds: _I64,
        pages: _Held,
        tasks: _Records,
        packed: _I64,
        bits: int,
        result: _WritableBytes,
        item: int,
    ) -> None: ...
    @staticmethod
    def multiply(
        tiles: _Held,
        bounds: _I64,
        pages: _Held,
        tasks: _Records,
        packed: _I64,
        bits: int,
        code: int,
        left: bool,
        operand: _Bytes,
        operand_item: int,
        count: int,
        result: _F64,
    ) -> int: ...

    # tiles/dense/planes_encode.cpp
    @staticmethod
    def encode(matrix: _Bytes, item: int, cols: int, band_rows: int) -> tuple[bytes, bytes, bytes]: ...

class spgemm:
    # ops/spgemm.cpp
    @staticmethod
    def count_tiles(starts: _I64, columns: _I32, shift: int, across: int, counts: _F64) -> None: ...
    @staticmethod
    def drop_tiles(
        a_starts: _I64,
        a_columns: _I32,
        a_values: _Bytes,
        item: int,
        shift: int,
        across: int,
        dropped: _Bytes,
        starts: _I64,
        columns: _I32,
        values: _WritableBytes,
    ) -> int: ...
    @staticmethod
    def expand_tile(
        code: int,
        a_starts: _I64,
        a_columns: _I32,
        a_values: _Bytes,
        top: int,
        bottom: int,
        left: int,
        right: int,
        out: _WritableBytes,
        pitch: int,
    ) -> None: ...
    @staticmethod
    def add_sparse_dense(
        code: int,
        a_starts: _I64,
        a_columns: _I32,
        a_values: _Bytes,
        top: int,
        bottom: int,
        left: int,
        right: int,
        b_cells: _Bytes,
        b_pitch: int,
        c_cells: _WritableBytes,
        c_pitch: int,
        width: int,
    ) -> None: ...
    @staticmethod
    def add_dense_sparse(
        code: int,
        a_cells: _Bytes,
        a_pitch: int,
        rows: int,
        b_starts: _I64,
        b_columns: _I32,
        b_values: _Bytes,
        top: int,
        bottom: int,
        shift: int,
        places: _I64,
        c_cells: _WritableBytes,
        c_pitch: int,
    ) -> None: ...
    @staticmethod
    def multiply_rows(
        code: int,
        a_starts: _I64,
        a_columns: _I32,
        a_values: _Bytes,
        b_starts: _I64,
        b_columns: _I32,
        b_values: _Bytes,
        top: int,
        shift: int,
        skipped: _Bytes,
        stripes: _I64,
        dense: _Bytes,
        pitch: int,
        sums: _WritableBytes,
        marks: _U64,
        lengths: _I64,
        columns: _I32,
        values: _WritableBytes,
    ) -> tuple[int, int]: ...

    # ops/spgemm_operands.cpp
    @staticmethod
    def list_pages(
        tiles: _Held, pages: _Held, tasks: _Records, item: int, at: int, coords: _I64, values: _WritableBytes
    ) -> int: ...
    @staticmethod
    def merge_tiles(
        code: int,
        a_starts: _I64,
        a_columns: _I32,
        a_values: _Bytes,
        boxes: _I64,
        cells: _Bytes,
        starts: _I64,
        columns: _I32,
        values: _WritableBytes,
    ) -> int: ...
    @staticmethod
    def compress_rows(
        code: int,
        rows: _I64,
        columns: _I64,
        values: _Bytes,
        starts: _I64,
        out_columns: _I32,
        out_values: _WritableBytes,
    ) -> bool: ...
