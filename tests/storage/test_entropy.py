"""The entropy codec: against the independent reader, on malformed bytes, and in what it saves."""

import contextlib
from types import SimpleNamespace

import _arraystore_kernels as kernels
import numpy as np
import pytest

import arraystore
from arraystore import CorruptionError, InvalidError
from arraystore.storage.codecs import Codec
from arraystore.storage.entropy import Part, parts_of
from arraystore.storage.refs import REF
from arraystore.storage.segments import read_blocks
from tests.format.reader import entropy as reader
from tests.format.reader.arrays import read_dense
from tests.format.reader.store import Folder


@pytest.fixture(params=range(kernels.best_isa() + 1))
def isa(request):
    kernels.use_isa(request.param)
    yield
    kernels.use_isa(kernels.best_isa())


def column(rng, rows, dtype, earlier):
    """Items with some kind of pattern, and now and then a few that break it."""
    noise = np.frombuffer(rng.bytes(rows * dtype.itemsize), dtype)
    table = np.frombuffer(rng.bytes(300 * dtype.itemsize), dtype)
    decimals = np.sort(rng.integers(-9999, 9999, rows)) / 100
    kinds = [
        lambda: noise,
        lambda: table[:1].repeat(rows),
        lambda: noise % rng.integers(2, 200, dtype=dtype),
        lambda: rng.geometric(rng.choice([0.01, 0.2, 0.5, 0.9]), rows),
        lambda: table[rng.zipf(1.5, rows) % 300],
        lambda: np.cumsum(rng.integers(-3, 9, rows)),
        lambda: table[np.cumsum(rng.random(rows) < rng.choice([0.002, 0.05, 0.5, 0.85])) % 300],
        lambda: noise * (np.arange(rows) // 50 % 2).astype(dtype),
        lambda: table[np.arange(rows) % 17],
        lambda: table[earlier[rng.integers(len(earlier))] % np.uint64(300)] if earlier else noise,
        lambda: decimals.view("u8"),
        lambda: decimals.astype("f4").astype("f8").view("u8"),
    ]
    values = kinds[rng.integers(len(kinds))]().astype(dtype)
    return np.where(rng.random(rows) < rng.choice([0, 0, 0.01, 0.2]), noise, values)


def block(seed, most_rows=3000):
    rng, parts, pieces = np.random.default_rng(seed), [], []
    for _ in range(rng.integers(1, 3)):
        lanes, columns = int(rng.choice([1, 3, 8])), []
        groups = int(most_rows ** rng.random() ** 0.3) // lanes + 1
        widths = rng.choice([1, 1, 2, 4, 8, 8], rng.integers(1, 5)).tolist()
        for width in widths:
            columns.append(column(rng, groups * lanes, np.dtype(f"<u{width}"), columns))
        pieces.append(np.hstack([each.reshape(groups, lanes).view("u1") for each in columns]).tobytes())
        parts.append(Part(bytes(widths), lanes, groups))
    return b"".join(pieces) + rng.bytes(rng.integers(3)), Codec("entropy", parts=tuple(parts))


def decoded(codec, stored, size):
    out = np.full(size + 2, 0xA5, np.uint8)
    try:
        codec.decode(stored, out[1:-1])
    finally:
        assert out[0] == out[-1] == 0xA5
    return out[1:-1].tobytes()


@pytest.mark.slow
def test_both_decoders_give_back_every_form(isa):
    forms = set()
    for seed in range(100):
        data, codec = block(seed, 3000 if seed % 30 else 100_000)
        if len(stored := codec.encode(data)) == len(data):
            assert stored == data
            continue
        assert decoded(codec, stored, len(data)) == data
        independent = reader.Block(stored)
        assert independent.decode() == data
        forms |= independent.forms
    assert forms == {*reader.FORMS, *reader.MASKS}


def test_pages_that_differ_share_a_batch(isa):
    """What suited a field on one page is tried first on the next."""
    rng, columns = np.random.default_rng(0), []
    pages = []
    for _ in range(60):
        if not columns or rng.random() < 0.5:
            columns = []
            for width in 2, 8, 1:
                columns.append(column(rng, 1000, np.dtype(f"<u{width}"), columns))
        rows = rng.choice([1, 5, 1000, 1000, 1000])
        pages.append(np.hstack([each[:rows, None].view("u1") for each in columns]).tobytes())
    codec = Codec("entropy", parts=(Part(bytes([2, 8, 1])),))
    stored, bounds = codec.encode_blocks(
        np.frombuffer(b"".join(pages), "u1"), np.cumsum([0, *map(len, pages)])
    )
    for page, each in zip(pages, np.split(stored, bounds[1:-1]), strict=True):
        assert (each.tobytes() if len(each) == len(page) else decoded(codec, each, len(page))) == page


def test_the_longest_huffman_codes(isa):
    counts = [1, 1]
    while sum(counts) < 20_000:
        counts.append(counts[-1] + counts[-2])
    data = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts), dtype="u1") * 11, counts))
    stored = Codec("entropy").encode(data)
    assert len(stored) < len(data) * 2.7 / 8
    assert decoded(Codec("entropy"), stored, len(data)) == data.tobytes()


@pytest.mark.slow
def test_malformed_bytes_raise_or_stay_inside_the_block(isa):
    rng = np.random.default_rng(0)
    for seed in range(100):
        data, codec = block(seed, 600)
        if len(stored := codec.encode(data)) == len(data):
            continue
        for wrong, size in [(stored[:-1], 0), (stored + b"\0", 0), (b"", 0), (stored, 1), (stored, -1)]:
            with pytest.raises(CorruptionError):
                decoded(codec, wrong, len(data) + size)
        for _ in range(40):
            changed = bytearray(stored)
            changed[int(len(stored) ** rng.random()) - 1] ^= int(rng.choice([1, 2, 16, 32, 128, 255]))
            with contextlib.suppress(CorruptionError):
                decoded(codec, changed, len(data))


def test_columns_cannot_nest_without_end():
    with pytest.raises(CorruptionError, match="nested"):
        decoded(Codec("entropy"), bytes([100, 1, 1, 0]) + b"\x40\0" * 100_000, 100)


def test_a_block_tells_how_it_was_cut():
    parts = Part(bytes([1, 8]), 8, 20), Part(bytes([4]), 1, 7)
    assert parts_of(Codec("entropy", parts=parts).encode(bytes(1470)), 1470) == (*parts, Part(b"\1", 1, 2))


@pytest.mark.parametrize("option", ["shuffle+entropy", "delta+entropy"])
def test_it_takes_no_filters(fast_path, option):
    with pytest.raises(InvalidError, match="alone"):
        arraystore.save(fast_path, np.zeros(3), codec=option)


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def saved_share(path, values, **options):
    x = arraystore.save(path, values, **options)
    arraystore.clear_cache()
    assert x[:].tobytes() == values.tobytes()
    return size_of(path) / values.nbytes


@pytest.mark.parametrize("codec", ["auto", "entropy"])
@pytest.mark.parametrize(
    ("dtype", "share"), [("f2", 0.87), ("f4", 0.845), ("f8", 0.89), ("c8", 0.845), ("c16", 0.89)]
)
def test_the_exponents_of_real_floats_are_coded(fast_path, dtype, share, codec):
    real, imaginary = np.random.default_rng(0).standard_normal((2, 1500, 256))
    values = (real + 1j * imaginary if dtype[0] == "c" else real).astype(dtype)
    assert saved_share(fast_path, values, codec=codec) < share


def test_the_exponents_of_bfloat16_are_coded(fast_path):
    values = (
        np.random.default_rng(0)
        .standard_normal((1500, 256))
        .astype(pytest.importorskip("ml_dtypes").bfloat16)
    )
    assert saved_share(fast_path, values) < 0.69


def halvable():
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 256, (4096, 512), "u1")
    repeats = noise[np.arange(4096) % 7]
    yield "after noise", np.vstack([noise[:900], noise[900:] % 2 * 255]), {"encoding": "plain"}
    yield "repeats after noise", np.vstack([noise[:1500], repeats[1500:]]), {"tile": (512, 512)}
    yield "distant repeats", np.tile(noise[:20], (300, 1))[:, :500].copy(), {}
    pixels = np.cumsum(rng.integers(-2, 3, (40, 96 * 96, 3)), axis=1) + rng.integers(0, 256, (40, 1, 3))
    yield "colours", pixels.astype("u1").reshape(40, 96, 96, 3), {}
    yield "small tiles", noise[:512] % 2 * 255, {"tile": (32, 64), "encoding": "plain"}


@pytest.mark.parametrize(("values", "options"), [pytest.param(*case, id=name) for name, *case in halvable()])
def test_auto_does_not_skip_a_codec_that_halves_the_file(fast_path, values, options):
    assert saved_share(fast_path, values, **options) < 0.5


def test_a_table_takes_little_more_than_its_entropy_also_in_a_copy(fast_path, tmp_path):
    rng, rows = np.random.default_rng(0), 30_000
    kind = rng.integers(0, 64, rows)
    table = np.column_stack(
        [
            np.cumsum(rng.integers(0, 4, rows)),  # 2 bits
            kind,  # 6
            rng.random(64)[kind],  # none more
            rng.integers(0, 4096, rows) / 100,  # 12
            (rng.integers(0, 2**30, 1024) / 1000)[rng.integers(0, 1024, rows)],  # 10, and 1 for the list
            np.arange(rows) // 1000,
        ]
    )
    assert saved_share(fast_path, table) * 6 * 64 < 31 * 1.1
    folder = Folder(fast_path)
    assert read_dense(folder, folder.newest(), "data").tobytes() == table.tobytes() and 5 in folder.codecs
    arraystore.Store(fast_path).copy_to(tmp_path / "copy")
    assert size_of(tmp_path / "copy") < size_of(fast_path) + 300


def test_a_block_stored_larger_than_it_is_spoils_no_neighbour():
    refs, buffer = np.zeros(1, REF), np.zeros(100, np.uint8)
    refs["length"], refs["size"], refs["codec"] = 50, 10, 5
    with pytest.raises(CorruptionError, match="more bytes"):
        read_blocks(SimpleNamespace(location="x", remote=False), refs, buffer, np.zeros(1, np.int64))
