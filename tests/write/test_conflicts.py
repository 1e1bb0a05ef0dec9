"""A write that rests on a changed read fails, and one that does not succeeds."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import arraystore
from arraystore import ConflictError, Store, ops
from tests import internals

START = np.arange(48).reshape(8, 6)


@pytest.fixture
def pair(fast_path):
    """Two handles on one version."""
    return arraystore.save(fast_path, START), arraystore.open(fast_path, "r+")


def newest(x):
    values = arraystore.open(x.path, name=x.name)[...]
    return values.toarray() if sparse.issparse(values) else values


def increment(x, key):
    x[key] += 1


MASK = np.zeros((8, 6), bool)
MASK[[2, 5], [3, 0]] = True
KEYS_WITH_2_3 = [
    *((2, 3), (-6, -3), 2, np.int32(2), np.s_[1:4], np.s_[:, 3], np.s_[::2], np.s_[6::-2, 1::2], ...),
    *([5, 2], np.array([7, 2]), ([2, 6], [3, 1]), MASK, MASK.any(axis=1), np.s_[None, 2, [3, 5]]),
]


@pytest.mark.parametrize("key", KEYS_WITH_2_3, ids=repr)
def test_an_update_from_an_older_handle_conflicts_and_then_works(pair, key):
    a, b = pair
    expected = START.copy()
    a[2, 3] += 100
    expected[2, 3] += 100
    with pytest.raises(ConflictError, match="nothing was committed"):
        increment(b, key)
    assert_array_equal(newest(a), expected)
    increment(b, key), increment(expected, key)
    assert_array_equal(newest(a), expected)


@pytest.mark.parametrize("key", KEYS_WITH_2_3, ids=repr)
@pytest.mark.parametrize("in_transaction", [False, True])
def test_updates_of_other_cells_do_not_conflict(pair, key, in_transaction):
    a, b = pair
    expected, others = START.copy(), np.ones(START.shape, bool)
    others[key] = False
    with b.transaction() if in_transaction else contextlib.nullcontext():
        values = b[key]
        a[others] = expected[others] = -1
        b[key] = values + 1
    increment(expected, key)
    assert_array_equal(newest(a), expected)


@pytest.mark.parametrize(
    "update",
    [
        lambda x: x.oindex.__setitem__(([2, 4], [1, 3]), x.oindex[[2, 4], [1, 3]] + 1),
        lambda x: x.__setitem__(..., x + 1),
        lambda x: x.__setitem__(..., np.asarray(x) * 2),
        lambda x: x.__setitem__(x > 10, 0),
        lambda x: x.__setitem__((2, 3), x.sum()),
        lambda x: x.__setitem__(np.s_[:, 3], x @ np.ones(6, int)),
        lambda x: x.__setitem__(2, list(x)[2] + 1),
        lambda x: x.__setitem__((2, 3), sum(values.sum() for _, values in x.cells())),
        lambda x: x.__setitem__(..., x.to_dask() + 1),
    ],
)
def test_every_way_of_reading_counts(pair, update):
    a, b = pair
    a[2, 3] = 100
    with pytest.raises(ConflictError):
        update(b)
    assert a.version == b.version == 2
    update(b)


def test_sparse_arrays_and_every_layout_conflict_alike(fast_path, matrix_layout):
    a = arraystore.save(fast_path, sparse.csr_array(START), layout=matrix_layout)
    b = arraystore.open(fast_path, "r+")
    a[2, 3] = 100
    with pytest.raises(ConflictError):
        b[[2, 5]] = b[[2, 5]] * 2
    a[2, 3] = 101
    b[[1, 3]] = b[[1, 3]] * 2
    assert newest(a)[1:4, 3].tolist() == [18, 101, 42]


def test_a_key_that_the_caller_reuses_is_remembered_as_it_was(pair):
    a, b = pair
    rows = np.array([2, 5])
    values = b[rows]
    rows[:] = 0
    a[2] = 0
    with pytest.raises(ConflictError):
        b[[2, 5]] = values + 1


@pytest.mark.parametrize("key", [-1, -2, np.s_[-2:], ..., np.s_[3:], np.ones(8, bool)], ids=repr)
def test_an_update_that_depends_on_the_length_conflicts_with_an_append(pair, key):
    a, b = pair
    a.append(np.full(6, 500))
    with pytest.raises(ConflictError):
        increment(b, key)
    assert_array_equal(newest(a), np.vstack([START, np.full(6, 500)]))


def test_blind_writes_and_appends_never_conflict(pair):
    a, b = pair
    for step in range(3):
        a[2, 3], b[2, 3] = 100, step
        a.attrs["k"], b.attrs["k"] = "a", step
        a.sum()
        b.append(np.ones(6)), a.append(np.ones(6))
    assert (newest(a)[2, 3], len(newest(a)), a.attrs["k"]) == (2, 14, 2)


def test_a_write_or_a_refresh_ends_what_was_read(pair):
    a, b = pair
    for forget in (b.refresh, lambda: b.__setitem__((7, 0), 1)):
        b[2, 3]
        a[2, 3] = 100
        forget()
        b[2, 3] = 5
    assert newest(a)[2, 3] == 5


@pytest.mark.parametrize(
    "move", [lambda s: s.compact(), lambda s: s.vacuum(keep=1), lambda s: s["log"].append([1])]
)
def test_moving_the_handle_otherwise_does_not(fast_path, move):
    s = Store(fast_path, "a")
    s.create("n", (3,), int), s.create("log", (0,), int)
    count = s["n"][0]
    arraystore.open(fast_path, "r+", name="n")[0] = 100
    move(s)
    with pytest.raises(ConflictError):
        s["n"][0] = count + 1


def test_a_transaction_does_not_hide_an_earlier_read_but_may_repeat_it(pair):
    a, b = pair
    value = b[2, 3]
    a[2, 3] = 100
    with pytest.raises(ConflictError), b.transaction():
        b[2, 3] = value + 1
    b[2, 3]
    a[2, 3] = 200
    with b.transaction():
        b[2, 3] += 1
    assert newest(a)[2, 3] == 201


def test_compaction_and_other_arrays_are_no_conflict(fast_path):
    s, t = Store(fast_path, "a"), Store(fast_path, "r+")
    x = s.save("x", START)
    x[1, 1] = 0
    with s.transaction():
        total = x.sum()
        t.save("y", [1]), t.compact(), t["x"].attrs.update(k=1)
        x[0, 0] = total
    assert newest(x)[0, 0] == total


@pytest.mark.slow
@pytest.mark.parametrize("keep", [None, 1])
def test_threads_lose_no_increment_and_conflict_only_on_one_cell(fast_path, keep):
    x = arraystore.create(fast_path, 5, int, keep=keep)

    def count(own):
        for _ in range(30):
            x[own] += 1
            while True:
                with contextlib.suppress(ConflictError):
                    x[4] += 1
                    break

    x[...]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    x[0] += 1  # the latest read of a cell is the one that counts
    assert x[...].tolist() == [31, 30, 30, 30, 120]


def test_an_idle_threads_reads_hold_no_version(fast_path):
    x = arraystore.create(fast_path, 3, int, keep=1)
    value = x[0]
    with ThreadPoolExecutor(1) as pool:
        for step in range(5):
            pool.submit(x.__setitem__, 0, step).result()
    assert len(x.history()) == 1
    with pytest.raises(ConflictError):
        x[0] = value + 1


@pytest.mark.parametrize("read", [lambda x, i: x[i, 1], lambda x, i: x[i], lambda x, i: x[np.array([i])]])
@pytest.mark.parametrize(("row", "conflicts"), [(5, True), (2999, True), (3500, False)])
def test_long_runs_of_reads_are_remembered_coarsely(fast_path, read, row, conflicts):
    a = arraystore.create(fast_path, (4000, 2), int)
    b = arraystore.open(fast_path, "r+")
    with pytest.raises(ConflictError) if conflicts else contextlib.nullcontext(), b.transaction():
        for i in range(3000):
            read(b, i)
        a[row, 1] = 1
        b[3999, 0] = 1


def test_long_runs_of_updates_to_interleaved_cells_do_not_conflict(fast_path):
    a = arraystore.create(fast_path, (4000, 2), int)
    b = arraystore.open(fast_path, "r+")
    with a.transaction(), b.transaction():
        for i in range(0, 4000, 2):
            a[i, 0] += 1
            b[i + 1, 0] += 2
    assert newest(a)[:, 0].tolist() == [1, 2] * 2000


@pytest.mark.parametrize("of_store", [False, True])
def test_attributes(fast_path, of_store):
    arraystore.save(fast_path, START)
    a, b = (Store(fast_path, "r+") if of_store else arraystore.open(fast_path, "r+") for _ in range(2))
    a.attrs.update(n=0, m=0)
    b.refresh()
    a.attrs["n"] += 100
    with pytest.raises(ConflictError, match="attribute 'n'"):
        b.attrs["n"] += 1
    a.attrs["n"] += 1
    b.attrs["m"] += 1
    a.attrs["owner"] = "a"
    with pytest.raises(ConflictError):
        b.attrs.setdefault("owner", "b")
    with pytest.raises(ConflictError), b.transaction():
        b.attrs["count"] = len(b.attrs)
        a.attrs["new"] = 1
    assert dict(b.attrs) == {"n": 101, "m": 1, "owner": "a", "new": 1}


def test_write_skew(pair):
    a, b = pair
    with pytest.raises(ConflictError), a.transaction():
        a[0, 0] = a[1, 1]
        with b.transaction():
            b[1, 1] = b[0, 0]
    assert newest(a)[[0, 1], [0, 1]].tolist() == [0, 0] and a.version == b.version


def test_a_transaction_that_only_reads_never_conflicts(pair):
    a, b = pair
    with b.transaction():
        assert b.sum() == START.sum()
        a[...] = 0


@pytest.mark.parametrize("look", [list, len, lambda s: "y" in s])
def test_the_names_in_a_store_are_read_too(fast_path, look):
    s, t = Store(fast_path, "a"), Store(fast_path, "r+")
    with pytest.raises(ConflictError, match="'y'"), s.transaction():
        look(s)
        t.create("y", 1)
        s.create("z", 1)


USES = {
    "index": lambda x, i: START[i - 8],
    "list": lambda x, i: np.array([i]),
    "sum": lambda x, i: 1 + i,
    "ufunc": lambda x, i: np.arange(3) + i,
    "comparison": lambda x, i: i == 8,
    "text": lambda x, i: f"{i:04d}",
    "key": lambda x, i: {i: 1},
    "len": lambda x, i: len(x),
    "shape": lambda x, i: x.shape[0],
    "unpacked shape": lambda x, i: [*x.shape],
    "whole shape": lambda x, i: np.zeros(x.shape),
    "last row": lambda x, i: x[-1],
}


@pytest.mark.parametrize("use", USES)
def test_an_appender_that_uses_the_length_conflicts(pair, use):
    a, b = pair
    with pytest.raises(ConflictError), b.transaction():
        USES[use](b, b.append(np.ones(6)))
        a.append(np.zeros((2, 6)))
    assert len(newest(a)) == 10


def test_an_unused_index_says_afterwards_where_the_rows_landed(pair):
    a, b = pair
    with b.transaction():
        first = b.append(np.full((2, b.shape[1]), -1))
        second = b.append(np.full(6, -2))
        repr(b), b.ndim, b.dtype
        a.append(np.zeros((3, 6)))
    assert (first, second, b[second, 0], b[first:second].shape) == (11, 13, -2, (2, 6))


def test_the_index_acts_as_an_integer(fast_path):
    s = Store(fast_path, "a")
    tokens, starts = s.save("tokens", [1, 2, 3]), s.create("starts", (0,), int)
    with s.transaction():
        i = tokens.append([4, 5])
        starts.append([i]), starts.append(i), starts.append(np.array([i, i + 1]))
        starts[0] = tokens.attrs["last"] = i
        assert (i * 2, 7 - i, i / 2, divmod(7, i), -i, float(i), str(i), i < 4) == (
            6,
            4,
            1.5,
            (2, 1),
            -3,
            3,
            "3",
            True,
        )
        assert (tokens[i], list(range(i)), np.int64(i), i.bit_length(), hash(i)) == (4, [0, 1, 2], 3, 2, 3)
    assert (starts[...].tolist(), tokens.attrs["last"]) == ([3, 3, 3, 4], 3)


REWRITES = {
    "handle": lambda p, x: arraystore.save(p, x, overwrite=True, layout="btree"),
    "expression": lambda p, x: arraystore.save(p, x * 2, overwrite=True),
    "filter": lambda p, x: arraystore.save(p, x.lazy()[x.lazy()[:, 1] > 0], overwrite=True),
    "T": lambda p, x: arraystore.save(p, x.T.lazy().T, overwrite=True),
    "dask": lambda p, x: arraystore.save(p, x.to_dask() * 2, overwrite=True),
    "map_blocks": lambda p, x: ops.map_blocks(abs, x, out=p, overwrite=True),
    "transpose": lambda p, x: ops.transpose(x, (0, 1), out=p, overwrite=True),
    "matmul": lambda p, x: ops.matmul(x, np.eye(6, dtype=int), out=p, overwrite=True),
    "ttm": lambda p, x: ops.ttm(x, np.eye(6, dtype=int), 1, out=p, overwrite=True),
    "resize": lambda p, x: x.resize((len(x), 7)),
}


@pytest.mark.parametrize("way", REWRITES)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_rewrite_from_an_older_handle_drops_no_rows(fast_path, way, form):
    a = arraystore.save(fast_path, form(START))
    b = arraystore.open(fast_path, "r+" if way == "resize" else "r")
    a.append(np.ones((3, 6)))
    with pytest.raises(ConflictError):
        REWRITES[way](fast_path, b)
    assert_array_equal(newest(a)[:8], START)
    REWRITES[way](fast_path, b)
    assert len(newest(a)) == 11


def test_a_dask_array_of_an_expression_is_a_rewrite_too(pair):
    a, b = pair
    a.append(np.ones(6))
    with pytest.raises(ConflictError):
        arraystore.save(a.path, da.from_array(b + 1, chunks=4, asarray=True), overwrite=True)
    assert len(newest(a)) == 9


def test_a_rewrite_conflicts_with_a_write_made_meanwhile(pair):
    a, b = pair
    once = threading.Lock()

    def writing(rows):
        if once.acquire(blocking=False):
            a[0, 0] = 100
        return rows

    with pytest.raises(ConflictError):
        ops.map_blocks(writing, b, out=a.path, overwrite=True)
    assert newest(a)[0, 0] == 100


def test_an_overwrite_through_a_store_that_is_behind_conflicts(pair):
    a, _ = pair
    store = Store(a.path, "r+")
    a.append(np.ones(6))
    with pytest.raises(ConflictError):
        store.save("data", np.zeros(3), overwrite=True)
    store.save("data", np.zeros(3), overwrite=True)
    assert arraystore.save(a.path, np.zeros(4), overwrite=True).shape == (4,)


def test_a_chosen_version_may_be_written_back(pair):
    a, _ = pair
    a.append(np.ones(6))
    a[0] = 7
    a[:8] = arraystore.open(a.path, version=1)
    assert_array_equal(
        arraystore.save(a.path, arraystore.open(a.path, version=1), overwrite=True)[...], START
    )


def test_assigning_an_older_expression_conflicts_only_with_other_writers(pair):
    a, b = pair
    old = b.lazy()
    for factor in (2, 3):
        b[...] = old * factor
    assert_array_equal(newest(a), START * 3)
    a[2, 3] = 0
    b[4:] = old[4:]
    with pytest.raises(ConflictError):
        b[:4] = old[:4]


def test_the_undo_of_a_long_run_of_ones_own_writes_is_no_conflict(pair, monkeypatch):
    internals.replace(monkeypatch, recent_commits=2)
    a, b = pair
    old = a.lazy()
    b[7] = 0
    for step in range(20):
        a[step % 7] = step
    a[:7] = old[:7]
    assert_array_equal(newest(a)[:7], START[:7])
    with pytest.raises(ConflictError):
        a[7] = old[7]


def test_reads_too_many_to_list_do_not_hide_an_earlier_one(fast_path):
    x = arraystore.create(fast_path, 2000, int)
    first = x[0]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(x.__setitem__, 0, 100).result()
    rest = [x[i] for i in range(1, 2000)]
    with pytest.raises(ConflictError):
        x[:] = np.array([first, *rest]) + 1


def test_a_resize_that_read_the_length_drops_no_rows_that_arrive_while_it_runs(pair, monkeypatch):
    a, b = pair

    def after_an_append(txn, **options):
        monkeypatch.undo()
        a.append(np.ones((3, 6)))
        return internals.find("commit")(txn, **options)

    internals.replace(monkeypatch, commit=after_an_append)
    with pytest.raises(ConflictError):
        b.resize((len(b) + 1, 6))
    assert len(newest(a)) == 11


def test_a_conflict_leaves_the_handles_of_other_inputs_alone(pair, tmp_path):
    a, b = pair
    y = arraystore.save(tmp_path / "y.arr", START)
    arraystore.open(y.path, "r+")[...] = 0
    a[2, 3] = 100
    with pytest.raises(ConflictError):
        b[...] = b + y
    assert_array_equal(y[...], START)


def test_after_a_read_a_deletion_conflicts_and_a_restore_does_not(pair):
    a, b = pair
    store = Store(a.path, "r+")
    b.sum(), store["data"].sum()
    a[2, 3] = 100
    with pytest.raises(ConflictError):
        del store["data"]
    b.restore(1)
    assert_array_equal(newest(a), START)
