"""`diff` against NumPy, and the messages of `history`."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import arraystore
from arraystore import Store
from tests.cli.command import as_json, fail, succeed
from tests.upkeep.test_costs import moved


def check(found, old, new):
    common = tuple(map(slice, np.minimum(old.shape, new.shape)))
    a, b = old[common], new[common]
    changed = (a != b) & ((a == a) | (b == b))
    if not changed.any() and old.shape == new.shape:
        assert not found
        return
    (x,) = found.arrays
    assert (x.cells_changed, x.cells_added, x.cells_removed) == (
        changed.sum(),
        new.size - a.size,
        old.size - a.size,
    )
    gaps = np.abs(b - a)[changed & (a == a) & (b == b)]
    assert x.largest_difference == (gaps.max() if len(gaps) else None)
    wanted, covered = np.ones(new.shape, bool), np.zeros(new.shape, int)
    wanted[common] = changed
    for key in x.regions:
        covered[key] += 1
    assert covered.max() <= 1 and covered[wanted].all()
    assert (covered.any(axis=1) == wanted.any(axis=1)).all()


@pytest.mark.parametrize("sparse", [False, True])
def test_any_two_versions_differ_as_their_models_do(fast_path, matrix_layout, sparse):
    rng = np.random.default_rng(sparse)

    def values(shape):
        return rng.choice([0, 1.5, -7, np.nan], shape, p=[0.94, 0.02, 0.02, 0.02] if sparse else None)

    model = values((300, 120))
    x = arraystore.save(fast_path, model, layout=matrix_layout, sparse=sparse, tile=(32, 32))
    models = {x.version: model.copy()}
    for step in ["cells", "box", "append", "cells", "compact", "box", "resize", "cells", "append"]:
        if step == "cells":
            key = np.unravel_index(rng.choice(model.size, 40, replace=False), model.shape)
            x[key] = model[key] = rng.choice([0, 3, np.nan], 40)
        elif step == "box":
            key = np.s_[(start := rng.integers(100)) : start + 70, 20:90]
            x[key] = model[key] = values((70, 70))
        elif step == "append":
            x.append(rows := values((3, model.shape[1])))
            model = np.concatenate([model, rows])
        elif step == "resize":
            x.resize((250, 130))
            model = np.pad(model[:250], [(0, 0), (0, 10)])
        else:
            x.compact()
        models[x.version] = model.copy()
    arraystore.configure(memory="8MB")
    numbers = list(models)
    for old, new in [*pairwise(numbers), *rng.choice(numbers, (4, 2)).tolist()]:
        check(x.diff(old, new), models[old], models[new])


@pytest.mark.parametrize("sparse", [False, True])
def test_it_reads_what_changed_and_nothing_after_a_compact(fast_path, layout, sparse):
    data = scipy.sparse.random_array((8000, 250 if sparse else 50), density=0.2, format="csr", rng=0)
    data = data if sparse else np.random.default_rng(0).random(data.shape)
    x = arraystore.save(fast_path, data, layout=layout, tile=(256, data.shape[1]))
    x[[3, 7900], [4, 40]] = 9
    assert moved(lambda: x.diff(1))[0] < x.stats().stored_bytes / 10
    assert x.diff(1).arrays[0].regions == [np.s_[3:4, 4:5], np.s_[7900:7901, 40:41]]
    x.compact()
    assert not x.diff(2) and moved(lambda: x.diff(2))[0] < 20_000
    assert x.diff(1).arrays[0].cells_changed == 2


@pytest.mark.parametrize(
    ("old", "new", "cells", "largest"),
    [
        (np.array([-(2**63), 5]), np.array([2**63 - 1, 5]), 1, 2**64 - 1),
        (np.array([2**53 + 1, 5]), np.array([2.0**53, 5]), 1, 1),
        (np.array([0.0, np.nan, 1]), np.array([-0.0, np.nan, np.nan], "f4"), 1, None),
        (np.array([1, np.nan], ml_dtypes.bfloat16), np.array([3, np.nan], ml_dtypes.bfloat16), 1, 2),
        (np.array([True, False]), np.array([1, 3 + 4j]), 1, 5),
        (np.array([1, "NaT"], "M8[s]"), np.array([1500, "NaT"], "M8[ms]"), 1, np.timedelta64(500, "ms")),
        (np.array([1, 2], "m8[s]"), np.array([1, 2]), 2, None),
        (np.array(1.0), np.array(np.inf), 1, np.inf),
        (np.ones((2, 2)), np.ones(4), 0, None),
    ],
)
def test_values_of_any_two_dtypes(fast_path, old, new, cells, largest):
    arraystore.save(fast_path, old)
    (x,) = arraystore.save(fast_path, new, overwrite=True).diff(1).arrays
    assert (x.cells_changed, x.largest_difference, x.new_dtype) == (cells, largest, str(new.dtype))
    assert "cells changed" in succeed("diff", fast_path, 1) and as_json("diff", fast_path, 1)["arrays"]


def test_a_huge_array_costs_its_stored_cells(fast_path, layout):
    shape = 1 << 30, 1 << 30
    x = arraystore.create(fast_path, shape, layout=layout)
    x[5, 7] = x[-1, -1] = 1
    assert x.diff(1).arrays[0].cells_changed == 2
    y = arraystore.create(fast_path, shape, fill_value=1, overwrite=True)
    (found,) = y.diff(x.version).arrays
    assert (found.cells_changed, found.largest_difference) == (
        (1 << 60) - 2,
        1,
    ) and "fill_value" in found.settings


def test_arrays_attributes_and_messages(fast_path):
    store = Store(fast_path, "a")
    with store.transaction(message="first\n\x1b[2J[bold]"):
        for name in ("same", "gone", "edited"):
            store.save(name, np.arange(6).reshape(3, 2), attrs={"a": 1, "b": [1]})
    store.tag("paper")
    with store.transaction(message="relabel"):
        del store["gone"], store["edited"].attrs["b"]
        store["edited"].attrs["a"], store["edited"][1, 1], store.attrs["by"] = True, -1, "me"
        store.save("same", store["same"][...], attrs={"a": 1, "b": [1]}, overwrite=True)
        store.create("new", (2,))
    store.vacuum(keep=1)
    assert [(each.version, each.message) for each in store.history()] == [
        (1, "first\n\x1b[2J[bold]"),
        (2, "relabel"),
    ]
    assert r"first\n\x1b[2J[bold]" in succeed("history", fast_path)
    found = as_json("diff", fast_path, "paper")
    assert (found["old_version"], found["new_version"], found["attrs"]) == (1, 2, {"by": "added"})
    assert [(x["name"], x["change"]) for x in found["arrays"]] == [
        ("edited", "changed"),
        ("gone", "removed"),
        ("new", "added"),
    ]
    edited = found["arrays"][0]
    assert (edited["attrs"], edited["regions"]) == ({"a": "changed", "b": "removed"}, [[[1, 2], [1, 2]]])
    assert "[1:2, 1:2]" in succeed("diff", fast_path, "paper", "--name", "edited")
    assert "No difference" in succeed("diff", fast_path, "paper", "--name", "same")
    assert "no array" in fail("diff", fast_path, "paper", "--name", "x") and "no version" in fail(
        "diff", fast_path, 9
    )
    store.compact()
    assert store.history()[-1].message is None
    for message, error in ((5, arraystore.UnsupportedError), ("x" * 5000, arraystore.InvalidError)):
        with pytest.raises(error, match="message"):
            store.transaction(message=message)
    with store.transaction(), pytest.raises(arraystore.InvalidError), store.transaction(message="inner"):
        pass
