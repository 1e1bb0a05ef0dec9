"""Any sequence of calls leaves a sparse array with the bits of a NumPy array given the same calls.

ARRAYSTORE_TEST_EXAMPLES=500 makes a long run.
"""

import os
from contextlib import nullcontext

import numpy as np
import pytest
from scipy import sparse

import arraystore
from tests import internals
from tests.model import assert_bits, pick, random_key

EXAMPLES = int(os.environ.get("ARRAYSTORE_TEST_EXAMPLES", 8))
DTYPES = ["bool", "uint8", "int64", "float32", "float64", "complex128"]


def thin(rng, shape, dtype):
    values = (rng.integers(1, 9, shape) * (rng.random(shape) < pick(rng, 0.05, 0.3, 0.9))).astype(dtype)
    if values.dtype.kind == "f" and values.size:
        values.flat[rng.integers(values.size)] = pick(rng, np.nan, np.inf, 1)
    return values


def dense(result):
    if not sparse.issparse(result):
        assert np.isscalar(result)
        return result
    assert type(result) is (sparse.csr_array if result.ndim == 2 else sparse.coo_array)
    assert result.nnz == np.count_nonzero(result.toarray())
    return result.toarray()


def random_options(rng, layout, rank):
    order = pick(rng, "row", "column", "z")
    if layout == "atmatrix":
        return {"layout": arraystore.ATMatrix(block=pick(rng, 2, 4), fanout=4)}
    if layout != "fragments":
        return {"layout": layout, "order": order}
    options = pick(
        rng,
        {},
        {"order": order},
        {"order": order, "tile": tuple(rng.integers(1, 6, rank).tolist())},
        {"encoding": pick(rng, "coo", "alto", "hicoo")},
        {"interleave": rng.integers(0, rank, 5).tolist()},
        {"encoding": pick(rng, "csr", "csc", "csr-vi") if rank == 2 else "auto"},
    )
    return {"layout": arraystore.Fragments(capacity=pick(rng, 3, 16, None)), **options}


def change(rng, x, model):
    action = pick(rng, "assign", "assign", "assign", "append", "resize")
    if action == "assign":
        key = random_key(rng, model.shape)
        values = pick(rng, 0, 0, 3, *[thin(rng, np.shape(model[key]), model.dtype)] * 3)
        model[key] = values
        x[key] = (
            sparse.coo_array(values) if np.ndim(values) and np.size(values) and rng.random() < 0.7 else values
        )
    elif action == "append":
        rows = thin(rng, (rng.integers(1, 5), *model.shape[1:]), model.dtype)
        assert x.append(pick(rng, rows, sparse.coo_array(rows))) == len(model)
        model = np.concatenate([model, rows])
    else:
        shape = tuple(max(length + int(rng.integers(-3, 4)), 1) for length in model.shape)
        x.resize(shape)
        kept = tuple(map(slice, map(min, shape, model.shape)))
        model, before = np.zeros(shape, model.dtype), model
        model[kept] = before[kept]
    return model


def check(rng, x, model):
    key = random_key(rng, model.shape)
    assert_bits(dense(x[key]), model[key][()])
    assert_bits(dense(x[...]), model)
    assert x.nnz == np.count_nonzero(model)
    listed = np.zeros(model.shape, int)
    for cells in internals.entries_by_piece(x):
        np.add.at(listed, tuple(cells.coords), 1)
    np.testing.assert_array_equal(listed, model != 0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fragments", "fragments", "fragments", "btree", "labtree", "atmatrix"])
def test_random_calls_match_numpy(layout, fast_folder, monkeypatch, request):
    for example in range(EXAMPLES):
        rng = np.random.default_rng([example, *request.node.name.encode()])
        # Small arrays must take the ways of large ones too.
        for name in "few_sparse_cells", "listed_write_cells", "small_box_cells":
            internals.replace(monkeypatch, **{name: pick(rng, 1, 1, 4096)})
        rank = 2 if layout == "atmatrix" else pick(rng, 1, 2, 2, 3)
        model = thin(rng, rng.integers(1, (40, 14, 7)[rank - 1], rank), pick(rng, *DTYPES))
        path, options = fast_folder / f"{example}.arr", random_options(rng, layout, rank)
        x = arraystore.save(path, pick(rng, model, sparse.coo_array(model)), sparse=True, **options)
        for _ in range(6):
            with pick(rng, nullcontext, x.transaction)():
                for _ in range(rng.integers(1, 3)):
                    model = change(rng, x, model)
                    check(rng, x, model)
            if rng.random() < 0.2:
                x.compact()
                assert x.compact().bytes_written == 0
            check(rng, arraystore.open(path), model)
        for order in (None, "row", "z"):
            assert sum(len(values) for _, values in x.cells(order)) == np.count_nonzero(model)
        x.verify()
