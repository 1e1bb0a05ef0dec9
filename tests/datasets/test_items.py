"""Text and ragged arrays, against NumPy and lists."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.dtypes import StringDType

import arraystore

WORDS = ["", "a", "naïve", "日本語", "nul\0", " two\nlines ", "=1+1", "x" * 700]


def words(shape, seed=0, dtype="T"):
    rng = np.random.default_rng(seed)
    return np.array([*WORDS, *(f"w{seed}-{i}" for i in range(40))], dtype)[rng.integers(48, size=shape)]


def sequences(count, seed=0, element=()):
    rng = np.random.default_rng(seed)
    return [rng.integers(999, size=(n, *element), dtype=np.int16) for n in rng.integers(9, size=count)]


def same(found, wanted):
    if isinstance(wanted, list):
        assert isinstance(found, list)
        assert [(each.dtype, each.shape, each.tolist()) for each in found] == [
            (each.dtype, each.shape, each.tolist()) for each in wanted
        ]
    elif isinstance(wanted, np.ndarray):
        assert (found.dtype, found.shape, found.tolist()) == (wanted.dtype, wanted.shape, wanted.tolist())
    else:
        assert (type(found), found) == (type(wanted), wanted)


@pytest.mark.parametrize("shape", [(), (0,), (3000,), (20, 7), (4, 0, 2), (3, 4, 5)])
def test_texts_are_read_as_numpy_reads_them(path, shape):
    a = np.asarray(words(shape), "T")
    arraystore.save(path, a)
    x = arraystore.open(path)
    assert (x.shape, x.dtype, x.fill_value, list(arraystore.Store(path))) == (shape, a.dtype, "", ["data"])
    keys = [..., (), None, a == "a"]
    if a.size and shape:
        keys += [-1, np.s_[::-2], [2, 0, 2], (1,) * a.ndim, np.s_[..., 1], np.array([[0, 1], [2, 2]])]
        assert [np.asarray(row, "T").tolist() for row in x] == a.tolist()
    for key in keys * 2:
        same(x[key], a[key])
    same(np.asarray(pickle.loads(pickle.dumps(x))), a)


@pytest.mark.parametrize(
    "make",
    [
        list,
        tuple,
        iter,
        lambda a: np.array(a, object),
        lambda a: (np.array(a[i : i + 3], "T") for i in (0, 3, 6)),
    ],
)
def test_texts_come_in_any_form(path, make):
    same(arraystore.save(path, make(WORDS))[...], np.array(WORDS, "T"))


@pytest.mark.parametrize("missing", [None, np.nan, "N/A"])
def test_missing_texts_survive(path, missing):
    a = np.array(["a", missing, "", "None", missing], StringDType(na_object=missing))
    x = arraystore.save(path, a)
    x[0] = a[0] = missing
    x.append([missing, "b"])
    x = arraystore.open(path)
    assert x.dtype == a.dtype
    assert repr(x[...].tolist()) == repr([*a.tolist(), missing, "b"])


def test_texts_take_writes_and_keep_their_history(path):
    a = words((30, 3))
    x, states = arraystore.save(path, a), {}
    for seed, key in enumerate([3, (4, 1), np.s_[5:20:3], [9, 1], np.s_[:, 2], a == "a"], 1):
        x[key] = a[key] = words(np.shape(a[key]), seed)
        states[x.version] = a.copy()
    with x.transaction():
        x[0, 0] = a[0, 0] = "new"
        assert x.append(["p", "q", "r"]) == 30
        assert x[0, 0] == "new"
        same(x[30], np.array(["p", "q", "r"], "T"))
    x.resize((32, 3))
    assert x[...].tolist() == [*a.tolist(), ["p", "q", "r"], [""] * 3]
    for version, state in states.items():
        same(arraystore.open(path, version=version)[...], state)
    x.restore(min(states))
    same(x[...], states[min(states)])
    assert {each.arrays for each in x.history()} == {("data",)}


@pytest.mark.parametrize("element", [(), (2,)])
def test_sequences_are_read_and_written_as_a_list_of_them(path, element):
    rows = sequences(200, element=element)
    x = arraystore.save(path, iter(rows), ragged=True)
    assert (x.shape, x.dtype, x.ragged) == ((200,), np.int16, True)
    new = sequences(6, 1, element)
    x[7] = rows[7] = new[0]
    x[10:12] = rows[10:12] = new[1:3]
    assert (x.append(new[3]), x.append(new[4:])) == (200, 201)
    x.resize(204)
    rows += [*new[3:], new[0][:0]]
    x, picks = arraystore.open(path), np.array([5, 203, 7, 7, -3, 100])
    same(x[:], rows)
    same(list(x), rows)
    same(x[-2], rows[-2])
    for _ in range(6):
        same(x[picks], [rows[i] for i in picks])
    same(arraystore.Store(path, "r+").save("copy", x)[:], rows)


def test_what_does_not_fit_is_refused_and_changes_nothing(path):
    store = arraystore.Store(path, "a")
    t, r, n = store.save("t", WORDS), store.save("r", [[1], [2, 3]], ragged=True), store.save("n", np.ones(8))
    version = store.version
    for call, cause in [
        (t.sum, "holds texts"),
        (lambda: t + 1, "holds texts"),
        (lambda: np.mean(r), "sequences"),
        (lambda: t.append([1, 2]), "takes texts"),
        (lambda: t.__setitem__(0, 5), "takes texts"),
        (lambda: t.append(["a", None]), "missing one"),
        (lambda: t.append("\ud800"), "not valid Unicode"),
        (lambda: r.append([1.5]), "1.5"),
        (lambda: r.append([np.ones((2, 2), int)]), "elements"),
        (lambda: n.__setitem__(..., t), "takes numbers"),
        (lambda: store.save("m", ["a", 1]), "takes texts"),
        (lambda: store.save("m", [1, 2], ragged=True), "sequence"),
        (lambda: store.save("m", [[2**53 + 1], [0.5]], ragged=True), "would round"),
        (t.cells, "holds texts"),
        (lambda: store.__delitem__("t\x1fvalues"), "no array"),
    ]:
        with pytest.raises(arraystore.Error, match=cause):
            call()
    assert store.version == version


def test_owned_arrays_come_and_go_with_their_owner(path):
    store = arraystore.Store(path, "a")
    x = store.save("x", WORDS, labels={0: WORDS})
    first = store.version
    store.save("x", np.arange(3), overwrite=True)
    assert (x[...].tolist(), x.labels[0]) == ([0, 1, 2], None)
    del store["x"]
    store.compact()
    assert store.stats().live_bytes == 0
    store.restore(first)
    assert (len(store), x[...].tolist(), x.labels[0].tolist()) == (1, WORDS, WORDS)


@pytest.mark.parametrize("dtype", [StringDType(), StringDType(na_object=np.nan)])
def test_texts_filter_and_rearrange_lazily(path, dtype):
    store, a, b = arraystore.Store(path, "a"), words((40, 3), 0, dtype), words((40, 3), 1, dtype)
    if hasattr(dtype, "na_object"):
        a[::7] = b[::5] = np.nan
    t, u, n = store.save("t", a), store.save("u", b), store.save("n", np.arange(40))
    for f in [
        lambda t, u: t == "naïve",
        lambda t, u: t != "absent",
        lambda t, u: t == u,
        lambda t, u: b[0] < t,
        lambda t, u: ~np.isin(t, ["a", "", "absent"]),
        lambda t, u: np.strings.startswith(t, "n"),
        lambda t, u: np.concatenate([t, b, u, t])[::-3].T,
        lambda t, u: t.reshape(-1)[5],
    ]:
        found = f(t, u)
        assert isinstance(found, arraystore.Expression)
        assert repr(found.compute()) == repr(f(a, b))
    same(n[t.lazy()[:, 0] == "a"], np.flatnonzero(a[:, 0] == "a"))
    same(t[t == "a"], a[a == "a"])
    t[t == "a"] = a[a == "a"] = "b"
    store.save("t", t.lazy()[n > 9], overwrite=True)
    assert repr(t[...]) == repr(a[10:])
    assert ("b" in t, "a" in t) == (True, False)


@pytest.mark.parametrize("shuffle", [False, True, "block"])
def test_a_loader_takes_texts_and_sequences_beside_numbers(path, shuffle):
    store, a, rows = arraystore.Store(path, "a"), words(300), sequences(300)
    arrays = store.save("n", np.arange(300)), store.save("t", a), store.save("r", rows, ragged=True)
    seen = []
    for numbers, texts, runs in arraystore.Loader(*arrays, batch_size=64, shuffle=shuffle, seed=1, echo=2):
        same(texts, a[numbers])
        same(runs, [rows[i] for i in numbers])
        seen += numbers.tolist()
    assert sorted(seen) == sorted([*range(300)] * 2)


def test_a_failed_statement_leaves_a_shared_transaction_whole(path):
    x = arraystore.save(path, ["a"], labels=[["first"]])
    with x.transaction(shared=True), ThreadPoolExecutor(1) as other:
        x.append("b", labels="second")
        with pytest.raises(arraystore.InvalidError):
            x.append(["lost"], labels=["too", "many"])
        other.submit(x.__setitem__, 0, "c").result()
        assert other.submit(lambda: (x.tolist(), x.labels[0].tolist())).result() == (
            ["c", "b"],
            ["first", "second"],
        )
    assert arraystore.open(path).tolist() == ["c", "b"]


def test_texts_beyond_the_budget_stream(path):
    arraystore.configure(memory="8MB")
    texts = [f"{i % 30_011:>300}" for i in range(40_000)]
    x = arraystore.save(path, iter(texts))
    assert all(a == b for a, b in zip(x, texts, strict=True))
    assert x[::-97].tolist() == texts[::-97]
    assert np.flatnonzero(x == texts[5]).tolist() == [5, 30_016]
    with pytest.raises(arraystore.BudgetError):
        np.asarray(x)


def test_long_texts_among_short_ones_stay_within_the_budget(path):
    def work(texts):
        x = store.save("x", texts, overwrite=True, codec="lz4")
        for each in x, store.save("y", x.lazy()[:], overwrite=True, codec="lz4").lazy():
            assert all(a == b for a, b in zip(each, texts, strict=True))
        assert (x == store["y"]).all()
        x[0] = "first"
        store.compact()

    arraystore.configure(memory="8MB")
    texts = [str(i) for i in range(1100)] + [f"{i}" + "x" * 100_000 for i in range(100)]
    store = arraystore.Store(path, "a")
    work(texts[:1101])  # so that no import is counted
    tracemalloc.start()
    try:
        work(texts)
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()
