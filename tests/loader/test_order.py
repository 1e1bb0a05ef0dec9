import collections
import hashlib

import numpy as np
import pytest

import arraystore
from arraystore import Loader
from tests import internals
from tests.loader.batches import MODES, joined, listed, twin_permutation


@pytest.mark.parametrize("n", [0, 1, 2, 1000])
def test_the_order_matches_its_twin(n):
    loader = Loader(np.arange(n), batch_size=64, shuffle=True, seed=5)
    loader.set_epoch(3)
    assert joined(loader) == twin_permutation(5, 3, n)


def test_order_is_pinned():
    loader = Loader(np.arange(10), batch_size=4, shuffle=True, seed=0)
    assert [joined(loader), joined(loader)] == [
        [3, 5, 1, 2, 4, 6, 7, 0, 8, 9],
        [7, 5, 8, 4, 2, 6, 0, 1, 9, 3],
    ]


@pytest.mark.slow
def test_every_order_is_equally_likely():
    loader = Loader(np.arange(4), batch_size=4, shuffle=True, seed=1, prefetch=0)
    counts = collections.Counter(tuple(joined(loader)) for _ in range(4800))
    assert len(counts) == 24
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 49.7  # chi-squared, p = 0.001


def test_sorted_classes_are_mixed():
    loader = Loader(np.arange(1000).repeat(32), batch_size=16, shuffle=True, seed=0)
    assert np.mean([len(set(batch)) for batch in loader]) > 15.85


def test_the_other_orders_are_pinned(large):
    def digest(rows):
        return hashlib.sha256(repr(rows).encode()).hexdigest()[:8]

    found = [digest(joined(Loader(np.arange(1001), batch_size=10, seed=0, **mode))) for mode in MODES[2:]]
    for options in {}, {"block_rows": 5}:
        blocks = Loader(large, np.arange(len(large)), batch_size=100, shuffle="block", seed=0, **options)
        found.append(digest(joined(rows for _, rows in blocks)))
    assert found == ["bd9fda72", "0750e985", "3c74f25b", "22aeafc0", "efa49993", "f31010c7", "43280910"]


@pytest.mark.parametrize("classes_in_a_block", [4, 1, 0.125])
@pytest.mark.parametrize("world_size", [1, 2])
def test_blocks_mix_sorted_classes(classes_in_a_block, world_size):
    options = {"block_rows": int(32 * classes_in_a_block), "world_size": world_size}
    loader = Loader(np.arange(1000).repeat(32), batch_size=16, shuffle="block", seed=0, **options)
    assert np.mean([len(set(batch)) for batch in listed(loader)]) > 15.1


def test_default_blocks_mix_sorted_classes(large):
    loader = Loader(large, batch_size=16, shuffle="block", seed=0)
    assert np.mean([len(set(batch[:, 0] // 40)) for batch in loader]) > 15.1


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_order_survives_updates_and_compaction(fast_path, layout, shuffle):
    x = arraystore.save(fast_path, np.zeros((600, 8)), tile=(2, 8), layout=layout)

    def order():
        return joined(rows for _, rows in Loader(x, np.arange(600), batch_size=9, shuffle=shuffle, seed=4))

    before = order()
    x[::7, 3] = np.random.default_rng(0).random(86)
    x.compact()
    assert order() == before != sorted(before) == list(range(600))


@pytest.mark.parametrize("shuffle", [False, True, "block"])
@pytest.mark.parametrize("rows", [1001, 1000, 201, 3, 0])
def test_ranks_share_an_epoch(shuffle, rows):
    def shares(uneven):
        options = {"shuffle": shuffle, "seed": 1, "world_size": 4, "uneven": uneven}
        options |= {"block_rows": 3} if shuffle == "block" else {}
        loaders = [Loader(np.arange(rows), batch_size=50, rank=rank, **options) for rank in range(4)]
        epochs = [listed(loader) for loader in loaders]
        assert [len(epoch) for epoch in epochs] == [len(loader) for loader in loaders]
        sizes = {tuple(map(len, epoch)) for epoch in epochs}
        return len(sizes) == 1, sorted(row for epoch in epochs for batch in epoch for row in batch)

    assert shares("exact")[1] == list(range(rows))
    even, padded = shares("pad")
    assert even and len(padded) == -(-rows // 4) * 4 and set(padded) == set(range(rows))
    even, dropped = shares("drop")
    assert even and len(dropped) == len(set(dropped)) == rows // 4 * 4


@pytest.mark.parametrize("indices", [[5, -1, 5, 0], range(10, 900, 3), np.arange(1000) % 5 == 1, []])
def test_indices(indices):
    x = np.arange(1000) * 2
    expected = x[indices].tolist()
    assert joined(Loader(x, batch_size=3, indices=indices)) == expected
    for options in {"shuffle": True}, {"shuffle": "block"}, {"shuffle": "block", "block_rows": 7}:
        assert sorted(joined(Loader(x, batch_size=3, indices=indices, **options))) == sorted(expected)


def test_weights_of_rows_and_of_indices():
    rows, rng = np.arange(300), np.random.default_rng(0)
    liked = rows % 10 == 0

    def drawn(**options):
        return joined(Loader(rows, batch_size=64, seed=0, **options))

    for indices in rng.permutation(300), rng.integers(300, size=300), rng.permutation(300)[:200], rows < 200:
        expected = drawn(indices=indices, row_weights=liked)
        assert len(expected) == len(rows[indices]) and set(expected) <= set(rows[indices][liked[indices]])
        assert drawn(indices=indices, index_weights=liked[indices]) == expected
        for weights in liked, liked[indices]:
            if len(expected) < 300:
                assert drawn(indices=indices, weights=weights) == expected
                continue
            with pytest.raises(arraystore.InvalidError, match=r"row_weights.*index_weights"):
                drawn(indices=indices, weights=weights)
    for every_row in None, rows, rows >= 0:  # both readings agree
        assert drawn(indices=every_row, weights=liked) == drawn(row_weights=liked)
    for options, message in [
        ({"weights": liked, "row_weights": liked}, "give one"),
        ({"index_weights": liked}, "needs indices"),
        ({"indices": [1, 2], "index_weights": liked}, "needs 2 items"),
        ({"indices": [1, 2], "row_weights": [1, 1]}, "needs 300 items"),
        ({"indices": [1, 2], "row_weights": liked}, "positive"),
        ({"shuffle": "block", "row_weights": liked}, "single rows"),
    ]:
        with pytest.raises(arraystore.InvalidError, match=message):
            drawn(**options)


def test_weights_are_frequencies():
    weights = np.tile([0, 1, 2, 5, 0], 8000)
    loader = Loader(np.arange(40_000) % 5, batch_size=999, weights=weights, seed=0)
    first = joined(loader)
    assert np.bincount(first, minlength=5) == pytest.approx([0, 5000, 10_000, 25_000, 0], rel=0.04)
    assert first != joined(loader)
    assert joined(Loader(np.arange(9), batch_size=2, indices=[7, 3, 1], weights=[0, 1e308, 0])) == [3, 3, 3]


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": "block", "block_rows": 2}])
def test_echoes_are_reshuffled(options):
    loader = Loader(np.arange(1001), batch_size=10, echo=3, seed=0, **options)
    batches = listed(loader)
    assert len(batches) == len(loader) == 3 * 101
    assert sorted(row for batch in batches for row in batch) == sorted([*range(1001)] * 3)
    assert all(len(set(batch)) == len(batch) for batch in batches)
    assert len({frozenset(batch) for batch in batches}) > 295


@pytest.mark.parametrize("mode", MODES)
def test_workers_take_turns_at_the_same_batches(mode):
    loader = Loader(np.arange(1001), batch_size=10, seed=3, **mode)
    loader.set_epoch(2)
    whole = listed(loader)
    for start, step in (0, 2), (5, 3), (41, 1), (1, 70), (len(whole), 1):
        assert listed(internals.worker_batches(loader, 2, start, step)) == whole[start::step]
    assert loader.epoch == 3
