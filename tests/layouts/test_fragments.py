"""The invariants of the fragments layout, under random writes and merges that do not fit the budget."""

import os
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import arraystore
from arraystore.layouts.fragments import merge
from arraystore.layouts.fragments.edit import Edit
from arraystore.layouts.fragments.index import Index
from arraystore.layouts.tiles import DENSE_CELLS, SPARSE_CELLS, layers_of
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.runtime import allowances
from tests.model import assert_bits, pick, random_box, random_key, random_values

SEEDS = int(os.environ.get("ARRAYSTORE_TEST_EXAMPLES", 12))


def fragments_of(x):
    """The table of data tiles of each fragment, oldest first."""
    snapshot = x._snapshot()
    index = Index(x._session.head.blocks, snapshot.schema)
    return [index.tree.search(row[None], lambda t: np.arange(len(t))) for row in index.read(snapshot.root)]


def check_invariants(x):
    snapshot = x._snapshot()
    schema, grid = snapshot.schema, snapshot.layout.grid
    for table in fragments_of(x):
        counts = np.zeros(x.shape, int)
        homes, runs = [], []
        for row in table:
            box = Region.of_row(row, x.ndim)
            assert schema.domain.contains(box)
            if row[DENSE_CELLS]:
                homes.append(grid.space_tile(box.lo))
                assert homes[-1].contains(box) and row[DENSE_CELLS] == box.size
                counts[box.slices(schema.domain.lo)] += 1
            else:
                (layer,) = layers_of(x._session.head.blocks, schema, row[None], schema.domain.selection())
                runs.append(Cells.join(list(layer.cells(None))))
                assert len(runs[-1]) == row[SPARSE_CELLS] <= schema.layout["capacity"]
                np.add.at(counts, tuple(runs[-1].coords), 1)
        assert counts.max() == 1
        assert len(set(homes)) == len(homes)
        if runs:
            run_of_cell = np.repeat(np.arange(len(runs)), list(map(len, runs)))
            in_order = grid.sort(Cells(Cells.join(runs).coords, run_of_cell)).values
            assert np.count_nonzero(np.diff(in_order)) == len(runs) - 1, "data tiles interleave"


def random_write(rng, shape, tile):
    kind = pick(rng, "box", "slab", "slab", "corner", "scatter", "scatter", "cluster", "any")
    box = random_box(rng, shape)
    if kind == "slab":  # thin boxes far apart in a tile, which a merge turns into cells
        return (slice(box[0].start, box[0].start + pick(rng, 1, 1, 3)),)
    if kind == "corner":
        return tuple(slice(s.start, s.start + n) for s, n in zip(box, tile, strict=True))
    if kind == "scatter":
        count = pick(rng, 1, 30, 1000, 6000)
        return tuple(rng.integers(0, length, count) for length in shape)
    if kind == "cluster":
        count = pick(rng, 100, 3000)
        return tuple(rng.integers(s.start, min(s.stop, s.start + 60), count) for s in box)
    return box if kind == "box" else random_key(rng, shape)


@pytest.mark.heavy(seed=range(6, 12))
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_writes_keep_the_invariants(fast_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    arraystore.configure(memory="2MiB", threads=pick(rng, 1, 3))
    monkeypatch.setattr(merge, "_WINDOW_TILES", pick(rng, 4, 4096))
    monkeypatch.setattr(
        allowances, "WORKSPACE", allowances.Allowance(4, pick(rng, 1 << 14, 1 << 16, 1 << 26))
    )
    shape, tile = pick(
        rng,
        ((60_000,), (2500,)),
        ((600, 110), (100, 110)),
        ((500, 130), (90, 33)),
        ((300, 200), (37, 41)),
        ((90, 30, 25), (45, 13, 11)),
    )
    dtype, orders = pick(rng, "uint8", "int32", "float64"), ("row", "column", "z")
    settings = arraystore.Fragments(tile_order=pick(rng, *orders), capacity=pick(rng, 150, 1000, 16384))
    x = arraystore.create(
        fast_path, shape, dtype, tile=tile, order=pick(rng, *orders), layout=settings, fill_value=7
    )
    model = np.full(shape, 7, dtype)
    for _ in range(20):
        with x.transaction(buffer=pick(rng, None, "100KB")) if rng.random() < 0.3 else nullcontext():
            for _ in range(pick(rng, 1, 1, 4)):
                key = random_write(rng, shape, tile)
                x[key] = model[key] = random_values(rng, np.shape(model[key]), dtype)[()]
        if rng.random() < 0.1:
            kept = tuple(int(rng.integers(length // 2, length + 1)) for length in shape)
            x.resize(kept)
            check_invariants(x)
            x.resize(shape)
            model = np.pad(
                model[tuple(map(slice, kept))], [(0, n) for n in np.subtract(shape, kept)], constant_values=7
            )
        if rng.random() < 0.15:
            assert x.compact().fragments_after <= 1
        check_invariants(x)
        assert_bits(x[...], model)
        key = random_key(rng, shape)
        assert_bits(x[key], model[key])
    x.vacuum(keep=1)
    arraystore.clear_cache()
    assert_bits(x[...], model)


@pytest.mark.slow
@pytest.mark.parametrize("tile_order", ["row", "column", "z"])
def test_a_merge_that_turns_boxes_into_cells_keeps_them_in_order(fast_path, monkeypatch, tile_order):
    monkeypatch.setattr(allowances, "WORKSPACE", allowances.Allowance(4, 1 << 15))
    monkeypatch.setattr("arraystore.layouts.fragments.edit._TIER_FRAGMENTS", 1000)
    settings = arraystore.Fragments(tile_order=tile_order, capacity=64)
    x = arraystore.create(fast_path, (4000, 100), tile=(100, 100), layout=settings)
    model = x[...]
    for start in range(100, 4000, 200):
        for key in (start, start + 99, ([start - 50, start - 20], [3, 4])):
            x[key] = model[key] = start
    x.compact()
    check_invariants(x)
    assert_bits(x[...], model)


def test_a_merge_crosses_vast_empty_space(fast_path):
    rng = np.random.default_rng(0)
    arraystore.configure(memory="1MiB")
    x = arraystore.create(fast_path, 2**40, tile=(5000,))
    cells = np.concatenate([rng.choice(10**6, 4000, replace=False) + start for start in (0, 2**40 - 10**6)])
    for part in np.split(rng.permutation(cells), 8):
        x[part] = part
    x.compact()
    assert x.stats().structure == {"fragments": 1, "scattered_cells": len(cells)}
    assert_bits(x[cells], cells.astype(float))


def test_merging_the_last_two_fragments_leaves_the_middle(path):
    x = arraystore.save(path, np.ones((100, 100), "int32"), tile=(100, 100))
    model = x[...]
    x[:33, :33] = model[:33, :33] = 2
    x[67:, 67:] = model[67:, 67:] = 3
    assert len(fragments_of(x)) == 3

    def merge_last_two(txn):
        draft = txn.draft(x.name)
        edit = Edit(draft.layout, draft.entry.root, txn.sink)
        edit.merge(1, lambda done: None)
        draft.entry, draft.compacted = replace(draft.entry, root=edit.finish()), True

    x._session.run("compact", merge_last_two)
    assert len(fragments_of(x)) < 3
    assert_bits(arraystore.open(path)[...], model)


def test_a_write_drops_the_tiles_that_it_hides(path):
    x = arraystore.save(path, np.ones((400, 100)), tile=(100, 100))
    x[[110, 250], [5, 6]] = 5
    x[100:300] = 2
    assert [table[:, 0].tolist() for table in fragments_of(x)] == [[0, 300], [100, 200]]


def test_scattered_updates_rewrite_no_tile(fast_path):
    rng = np.random.default_rng(0)
    x = arraystore.save(fast_path, rng.random((2000, 500)), tile=(100, 500))
    (before,) = fragments_of(x)
    for _ in range(20):
        x[rng.integers(0, 2000, 100), rng.integers(0, 500, 100)] = 1.5
    assert_bits(fragments_of(x)[0], before)
    assert sum(version.bytes_written for version in x.history()[1:]) < x.nbytes // 40


@pytest.mark.parametrize("settings", [{"tile_order": "hilbert"}, {"capacity": 0}, {"capacity": 1.5}])
def test_bad_settings(settings):
    with pytest.raises(arraystore.InvalidError, match=next(iter(settings))):
        arraystore.Fragments(**settings)


@pytest.mark.parametrize("places", [range(6), range(0, 192, 32)], ids=["merged", "each alone"])
def test_thin_slices_are_compressed(fast_path, places):
    model = np.zeros((192, 64, 128), "float32")
    x = arraystore.create(fast_path, model.shape, model.dtype, tile=(32, 64, 64), keep=1)
    rng = np.random.default_rng(0)
    for at in places:
        x[at] = model[at] = rng.choice([0, 0.25, 7.5], model.shape[1:], p=[0.9, 0.05, 0.05])
    np.testing.assert_array_equal(x[...], model)
    on_disk = sum(file.stat().st_size for file in (fast_path / "segments").iterdir())
    assert on_disk < len(places) * model[0].nbytes / 3
