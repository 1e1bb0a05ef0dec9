"""What is particular to the tree layouts. The shared tests cover the rest."""

import numpy as np
import pytest

import arraystore
from arraystore import BTree, InvalidError, LABTree
from arraystore.layouts.trees import keyspace
from tests.face.test_cases_cost import disk_bytes, spent
from tests.layouts import TREES
from tests.model import assert_bits
from tests.reliability.test_damage import blocks, flip, mend

ORDERS = {
    "row": {},
    "column": {"linearization": "column"},
    "z": {"linearization": "z"},
    "blocked": {"linearization": "blocked", "block": (7, 5), "block_order": "column"},
    "interleaved": {"linearization": "interleaved", "bits": (1, 1, 0, 0, 1)},
    "snake": {"linearization": "snake"},
}


class Snake:
    """Row order, with every other row backwards."""

    def __init__(self, shape):
        self.width, self.size = shape[1], shape[0] * shape[1]

    def keys(self, coords):
        i, j = coords
        return i * self.width + np.where(i % 2, self.width - 1 - j, j)

    def coords(self, keys):
        i, j = np.divmod(keys, self.width)
        return i, np.where(i % 2, self.width - 1 - j, j)


@pytest.fixture(autouse=True)
def _snake(monkeypatch):
    monkeypatch.setattr(keyspace, "_registered", {})
    arraystore.register_linearization("snake", Snake)


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("density", [1, 0.02])
@pytest.mark.parametrize("order", ORDERS)
def test_reads_and_writes_of_many_chunks(fast_path, order, density):
    arraystore.configure(memory="1MiB")
    rng = np.random.default_rng(0)
    model = rng.random((150, 130)) * (rng.random((150, 130)) < density)
    x = arraystore.save(fast_path, model, layout=LABTree(capacity=50, fanout=5, **ORDERS[order]))
    x[20:140, 10:100] = model[20:140, 10:100] = -model[20:140, 10:100]
    rows, columns = rng.integers(150, size=200), rng.integers(130, size=200)
    for grow in (0, 40):
        x.resize((150 + grow, 130 + grow))
        model = np.pad(model, (0, grow))
        for key in (..., np.s_[5:160], np.s_[::-2, 3::3], rows, (slice(None), columns), (rows, columns)):
            assert_bits(x[key], model[key])
        assert_bits(x.oindex[rows, columns], model[np.ix_(rows, columns)])
        np.testing.assert_allclose(x @ np.ones(130 + grow), model.sum(axis=1), atol=1e-12)
    x[-1, -1] = model[-1, -1] = 5
    assert_bits(x[...], model)


@pytest.mark.parametrize("layout", TREES)
def test_a_point_lookup_reads_one_block_for_each_level(path, layout):
    model = np.random.default_rng(0).random((100, 100))
    height = (
        arraystore.save(path, model, layout=TREES[layout](capacity=8, fanout=6)).stats().structure["height"]
    )
    assert height >= 5
    for key in ((57, 3), ([57], [3])):
        x = arraystore.open(path)
        arraystore.clear_cache()
        assert spent(lambda x=x, key=key: assert_bits(x[key], model[key]))["blocks_read"] == height


def test_a_lab_tree_filled_in_random_order_takes_little_more_than_its_values(path):
    rng = np.random.default_rng(0)
    model = rng.random((256, 512))
    x = arraystore.create(path, model.shape, "f8", layout="labtree", codec=None)
    for batch in np.split(rng.permutation(model.size), 8):
        cells = np.divmod(batch, 512)
        x[cells] = model[cells]
    assert x.stats().structure == {"height": 2, "leaves": 32, "leaf_fill": 1, "dense_share": 1}
    x.compact()
    x.vacuum(keep=1)
    assert disk_bytes(path) < 1.02 * model.nbytes
    assert_bits(x[...], model)


def test_compaction_fills_leaves_and_writing_the_fill_value_deletes(path):
    x = arraystore.create(path, 1000, "i8", layout=BTree(capacity=10), fill_value=7)
    x[:] = 1
    x[np.arange(1000) % 10 < 4] = 7
    assert x.stats().structure == {"height": 2, "leaves": 100, "leaf_fill": 0.6, "dense_share": 0}
    assert x.compact().bytes_written and not x.compact().bytes_written
    assert x.stats().structure == {"height": 2, "leaves": 60, "leaf_fill": 1, "dense_share": 0}
    x[4:] = 7
    assert x.stats().stored_bytes == 0


@pytest.mark.parametrize(
    ("settings", "rows"),
    [({}, 500), (ORDERS["z"], 500), (ORDERS["column"], 100), ({**ORDERS["column"], "reserve": 4000}, 500)],
)
def test_appending_within_the_reserve_moves_no_cell(path, settings, rows):
    model = np.random.default_rng(0).random((4000, 8))
    x = arraystore.save(path, model[:2000], layout=LABTree(capacity=32, fanout=8, **settings), codec=None)
    x.append(model[2000 : 2000 + rows])
    assert x.history()[-1].bytes_written < model[:2000].nbytes * 0.75
    x.append(model[2000 + rows :])
    assert_bits(x[...], model)


def test_new_keys_are_seldom_needed(fast_path):
    x = arraystore.create(fast_path, (0, 3), "i8", layout="labtree", order="column")
    shapes = set()
    for row in range(1, 101):
        x.append([row] * 3)
        view = x._view()
        shapes.add(view.layout.space_of(view.root).shape)
    assert len(shapes) <= 8
    assert x[:, 2].tolist() == list(range(1, 101))


@pytest.mark.parametrize("order", ["row", "column", "z"])
def test_a_product_with_a_huge_thin_matrix_costs_its_cells(path, order):
    rng, side = np.random.default_rng(0), 1 << 20
    rows, columns = np.divmod(rng.choice(side * side, 100_000, replace=False), side)
    x = arraystore.create(path, (side, side), "f8", layout="labtree", order=order)
    x[rows, columns] = 1
    vector = rng.random(side)
    cost = spent(lambda: np.testing.assert_allclose(x @ vector, np.bincount(rows, vector[columns], side)))
    assert cost["hits"] + cost["misses"] <= 4 * x.stats().structure["leaves"]


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
def test_damage_anywhere_in_a_deep_tree_can_be_written_over(fast_folder, order):
    rng = np.random.default_rng(0)
    model = rng.integers(1, 1 << 60, (30, 24)) * (rng.random((30, 24)) < 0.6)
    for trial in range(8):
        path = fast_folder / str(trial)
        arraystore.save(path, model, layout=LABTree(capacity=8, fanout=4, **ORDERS[order]))
        found = blocks(path)
        for index in rng.choice(len(found), 1 + trial % 4, replace=False):
            flip(path / found[index][0], found[index][1])
        assert mend(path, model)


def test_a_store_without_its_linearization_says_what_to_register(path):
    arraystore.save(path, np.eye(4), layout=BTree(linearization="snake"))[0, 1] = 5
    keyspace._registered.clear()
    with pytest.raises(arraystore.UnsupportedError, match=r"register_linearization\('snake', factory\)"):
        arraystore.open(path)
    with arraystore.Store(path, "r+") as store:
        assert store.vacuum(keep=1).versions_removed
        assert store.verify().blocks
    arraystore.register_linearization("snake", Snake)
    assert arraystore.open(path)[0].tolist() == [1, 5, 0, 0]


@pytest.mark.parametrize("rows", [0, 4])
def test_another_order_under_the_same_name_is_refused(path, rows):
    class Backwards(Snake):
        def keys(self, coords):
            return self.size - 1 - super().keys(coords)

        def coords(self, keys):
            return super().coords(self.size - 1 - keys)

    arraystore.create(path, (rows, 4), layout=BTree(linearization="snake")).append(np.arange(4))
    arraystore.register_linearization("snake", Backwards)
    for read in (lambda: arraystore.open(path), lambda: arraystore.Store(path)["data"][...]):
        with pytest.raises(InvalidError, match="other keys"):
            read()
    arraystore.register_linearization("snake", Snake)
    assert arraystore.open(path)[-1].tolist() == [0, 1, 2, 3]


def test_a_faulty_linearization_stores_nothing(path):
    class Folded(Snake):
        def keys(self, coords):
            return super().keys(coords) // 2

    arraystore.register_linearization("folded", Folded)
    x = arraystore.create(path, (4, 4), "i4", layout=BTree(linearization="folded"))
    with pytest.raises(InvalidError, match="'folded' is faulty"):
        x[...] = 1
    assert len(x.history()) == 1
    with pytest.raises(InvalidError, match="other than"):
        arraystore.register_linearization("row", Snake)


def test_growing_past_the_keys_is_refused_and_loses_nothing(path):
    x = arraystore.create(path, (2**31 - 1, 2**32), "i4", layout="labtree", order="column")
    with x.transaction():
        x[-1, -1] = 5
        with pytest.raises(InvalidError, match="limit of a tree is 63"):
            x.resize((2**31, 2**32))
    assert (len(x), x[-1, -1]) == (2**31 - 1, 5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"split": "even"}, "split"),
        ({"capacity": 0}, "capacity"),
        ({"capacity": 10, "dense_capacity": 5}, "dense_capacity"),
        ({"fanout": 2}, "fanout"),
        ({"block": (2, 2)}, "blocked"),
        ({"linearization": "blocked", "block": (2,)}, "each of 2 axes"),
        ({"linearization": "interleaved"}, "bits"),
        ({"linearization": "interleaved", "bits": (2,)}, "axis"),
        ({"linearization": "z"}, "contradicts"),
        ({"linearization": "hilbert"}, "register_linearization"),
    ],
)
def test_bad_settings_create_nothing(path, settings, cause):
    with pytest.raises(arraystore.Error, match=cause):
        arraystore.create(path, (4, 4), layout=LABTree(**settings), order="row")
    assert not path.exists()
