"""Headers and pages that make no sense raise, in every encoding. A crash here takes pytest down."""

import copy

import _arraystore_kernels as kernels
import numpy as np
import pytest

import arraystore
from arraystore.model.selection import Points
from arraystore.model.values import Cells
from arraystore.tiles.registry import DENSE
from arraystore.tiles.sparse.matrices import ENCODINGS
from arraystore.tiles.tile import Header
from tests.kernels.tiles import Tile, outer, random_axis
from tests.tiles.columns.forms import FORMS, planned, table
from tests.tiles.samples import encode_dense
from tests.tiles.sparse.matrices import csr_of, product

EDGES = [0, 1, 2, 3, 4, 8, 16, 255, 2**15, 2**30, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 1]


@pytest.fixture(params=[(9, 7), (300, 120), (2, 50_000)], ids=str)
def shape(request):
    return request.param


@pytest.fixture(params=DENSE | ENCODINGS)
def tile(request, shape):
    values = np.random.default_rng(0).integers(0, 200, shape).astype("f")
    if request.param in DENSE:
        return Tile(encode_dense(values, request.param), "f", shape)
    return Tile(
        ENCODINGS[request.param].encode(Cells(np.array(np.nonzero(values < 30)), values[values < 30])), "f"
    )


def mutated(rng, data):
    kind = rng.integers(6)
    if kind == 0:
        return data[: rng.integers(len(data))]
    if kind == 1:
        return data + rng.bytes(rng.integers(1, 20))
    width = 1 << int(rng.integers(4))
    at = int(rng.integers(min(len(data), 96 if kind < 5 else len(data)))) // width * width
    word = EDGES[rng.integers(len(EDGES))].to_bytes(8, "little") if kind % 2 else rng.bytes(8)
    return data[:at] + word[:width] + data[at + width :]


@pytest.mark.sampled(2)
def test_mutations_raise_or_give_a_result(tile, shape, isa):
    rng = np.random.default_rng(1)
    refused = 0
    for _ in range(120):
        bad = copy.copy(tile)
        if tile.pages and rng.random() < 0.3:
            number = rng.integers(len(tile.pages))
            bad.pages = [mutated(rng, page) if i == number else page for i, page in enumerate(tile.pages)]
        else:
            bad.payload = mutated(rng, tile.payload)
        some = outer(*(random_axis(rng, 0, length) for length in shape))
        points = Points(np.array([rng.integers(0, length, 20) for length in shape]))
        try:
            assert bad.read(some).shape == some.shape
            bad.read(points)
            if tile.sparse:
                bad.collect(some)
                csr_of(bad, shape, some.axes[0])
                for axis, count in [(0, 1), (1, 1), (0, 3), (1, 3)]:
                    product(bad, shape, axis, np.ones((shape[axis], count), "f"))
            else:
                bad.multiply(np.ones((1, shape[0])), left=True)
                bad.multiply(np.ones((1, shape[1]), "f"), left=False)
        except kernels.Malformed:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize("name", [*FORMS, "all"])
def test_mutated_column_groups_raise_or_give_a_result(name):
    rng, matrix = np.random.default_rng(2), table(name)[:2500]
    encoded = planned(matrix)
    tile, refused = Tile(encoded, "d", matrix.shape), 0
    calls = [
        lambda: tile.read(outer(*(random_axis(rng, 0, length) for length in matrix.shape))),
        lambda: tile.multiply(np.ones((1, matrix.shape[0])), left=True),
        lambda: tile.multiply(np.ones((1, matrix.shape[1])), left=False),
        lambda: tile.extremes(int(rng.integers(2)), greatest=True),
        lambda: tile.sums(int(rng.integers(2))),
        lambda: tile.moments(int(rng.integers(2))),
        tile.gram,
    ]
    sound = [tile.payload[:24], encoded.shared, *(tile.pages or [encoded.data.tobytes()])]
    for _ in range(40):
        parts, which = sound.copy(), int(rng.integers(1, 3))
        if parts[which]:
            parts[which] = mutated(rng, parts[which])
        tile.pages = tile.pages and parts[2:]
        tile.payload = b"".join(parts[:2] if tile.pages else parts)
        for call in calls:
            try:
                call()
            except kernels.Malformed:
                refused += 1
    assert refused > 5


def test_a_column_in_two_groups_raises():
    encoded = planned(table("ddc2"))
    tile, columns = Tile(encoded, "d", table("ddc2").shape), 24 + 8 + 32
    tile.payload = tile.payload[:columns] + bytes(8) + tile.payload[columns + 8 :]
    with pytest.raises(kernels.Malformed, match="two groups"):
        tile.read(outer([0], range(2)))


@pytest.mark.parametrize(
    "change",
    [{"encoding": 0}, {"encoding": 255}, {"item": 3}, {"item": 8}, {"rows": 0}, {"cols": 2**32 - 1},
     {"page_rows": 0}, {"meta_size": 2**32 - 1}],
    ids=str,
)  # fmt: skip
def test_a_bad_header_field_raises(tile, shape, change):
    tile.payload = (
        Header.unpack(np.frombuffer(tile.payload, np.uint8))._replace(**change).pack() + tile.payload[24:]
    )
    with pytest.raises(kernels.Malformed):
        tile.read(outer(*map(range, shape)))


def test_a_short_page_raises(tile, shape):
    if tile.pages:
        tile.pages[-1] = tile.pages[-1][:-1]
    else:
        tile.payload = tile.payload[:-1]
    with pytest.raises(kernels.Malformed):
        tile.read(outer(*map(range, shape)))


def test_users_are_told_which_file_is_malformed(tmp_path, layout, monkeypatch):
    pack = Header.pack
    with monkeypatch.context() as patch:
        patch.setattr(Header, "pack", lambda header: pack(header._replace(encoding=200)))
        x = arraystore.save(tmp_path / "x.arr", np.eye(300) + 1, layout=layout)
    for read in (lambda: x[...], lambda: x[3, 4], lambda: x[[5, 1]], lambda: x @ np.ones(300)):
        with pytest.raises(arraystore.CorruptionError, match=r"x\.arr/segments/.*unknown encoding"):
            read()
