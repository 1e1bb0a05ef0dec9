"""Stores of many arrays, and large attributes: against a dict, the independent reader and counts of bytes."""

import shutil

import numpy as np
import pytest
import scipy.sparse

import arraystore
from arraystore import ConflictError, CorruptionError, Store
from tests.format import reader

LARGE = [f"word {i}" for i in range(20_000)]


def filled(path, count):
    store = Store(path, "a")
    with store.transaction():
        for i in range(count):
            store.save(f"a{i}", np.arange(4.0) + i)
    return store


def cost(counter, call):
    before = arraystore.io_stats()[counter]
    call()
    return arraystore.io_stats()[counter] - before


def on_disk(path):
    return b"".join(file.read_bytes() for file in sorted(path.rglob("*")) if file.is_file())


def spoil(path, text):
    """Flip a bit of the last block that holds the text."""
    files = sorted((path / "segments").iterdir(), key=lambda file: int(file.name.split("-")[0]))
    file = [file for file in files if text in file.read_bytes()][-1]
    data = bytearray(file.read_bytes())
    data[data.rindex(text)] ^= 1
    file.unlink()
    file.write_bytes(data)
    arraystore.clear_cache()


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Enough arrays for three levels of nodes. Tests work on a copy."""
    path = tmp_path_factory.mktemp("catalog") / "many"
    filled(path, 600).close()
    return path


def test_arrays_keep_their_order_values_and_attributes_as_the_tree_grows_and_shrinks(fast_path):
    rng, store, model, seen = np.random.default_rng(1), Store(fast_path, "a"), {}, {}
    for step, (added, removed) in enumerate(
        [(10, 0), (10, 2), (1, 3), (700, 5), (20, 60), (3, 500), (0, 9)] * 2
    ):
        with store.transaction():
            for name in rng.permutation(list(model))[:removed].tolist():
                del store[name], model[name]
        with store.transaction():
            for name in (f"{'aé/猫'[i % 4]}{i}" for i in rng.integers(900, size=added)):
                model[name] = step, {"note": "x" * rng.choice([3, 3, 3, 2000])}
                store.create(name, 1, fill_value=step, attrs=model[name][1], overwrite=True)
            assert (list(store), len(store)) == (list(model), len(model))
        seen[store.version] = dict(model)
    alone = reader.Folder(fast_path).versions()
    for version, model in seen.items():
        old = Store(fast_path, version=version)
        assert (list(old), len(old), "a" in old, "猫猫" in old) == (list(model), len(model), False, False)
        assert all((old[name].fill_value, old[name].attrs) == each for name, each in model.items())
        records = alone[version]["body"]["arrays"]
        assert [(name, each["attrs"]) for name, each in records.items()] == [
            (k, v[1]) for k, v in model.items()
        ]


def test_opening_and_committing_cost_little_more_among_many_arrays(many, fast_folder):
    def costs(path):
        arraystore.clear_cache()
        read = cost("bytes_read", lambda: arraystore.open(path, name="a7")[1])
        before = len(on_disk(path))
        arraystore.open(path, "r+", name="a7")[1] = 5
        return np.array([read + (path / "versions/1").stat().st_size, len(on_disk(path)) - before])

    filled(fast_folder / "few", 30).close()
    assert (costs(shutil.copytree(many, fast_folder / "many")) < 2 * costs(fast_folder / "few")).all()


def test_a_large_attribute_is_read_when_asked_for_and_written_when_changed(fast_path):
    store = Store(fast_path, "a")
    x = store.save("x", np.arange(4.0), attrs={"words": LARGE, "step": 0})
    store.attrs.update(words=LARGE, step=0)
    size = len(on_disk(fast_path))
    x[0], x.attrs["step"], store.attrs["step"], x.attrs["words"] = 1, 1, 2, LARGE
    store.save("x", np.arange(5.0), attrs=x.attrs, overwrite=True)
    assert len(on_disk(fast_path)) - size < 10_000
    arraystore.clear_cache()
    assert cost("bytes_read", lambda: arraystore.open(fast_path).attrs["step"]) < 1000
    assert list(arraystore.open(fast_path).attrs.items()) == [("words", LARGE), ("step", 1)]
    assert reader.Folder(fast_path).newest()["body"]["attrs"] == {"words": LARGE, "step": 2}
    with pytest.raises(ValueError, match="1 MiB"):
        x.attrs["more"] = "x" * 900_000


def test_a_write_that_rests_on_a_large_attribute_conflicts_only_if_that_has_changed(fast_path):
    x = arraystore.save(fast_path, np.arange(4.0), attrs={"words": LARGE, "step": 0})
    other = arraystore.open(fast_path, "r+")
    with x.transaction():
        x.attrs["count"] = len(x.attrs["words"])
        other.attrs["step"] = 1
        other.compact()
    assert x.attrs == {"words": LARGE, "step": 1, "count": len(LARGE)}
    with pytest.raises(ConflictError, match="words"), x.transaction():
        x.attrs["count"] = len(x.attrs["words"]) + 1
        other.attrs["words"] = LARGE[1:]


def test_writers_conflict_with_a_commit_to_many_arrays_only_where_they_meet(fast_path):
    ours, theirs = filled(fast_path, 40), Store(fast_path, "r+")

    def race(cell):
        with ours.transaction():
            ours["a3"][cell] = -1
            with theirs.transaction():
                for name in theirs:
                    theirs[name][0] = cell

    race(1)
    with pytest.raises(ConflictError):
        race(0)
    assert ours["a3"][:2].tolist() == [0, -1]
    assert ours.history()[-1].arrays == tuple(ours)


def test_compact_copy_and_vacuum_keep_every_array_and_nothing_removed(fast_folder):
    store = filled(path := fast_folder / "store", 70)
    store.save("a secret", np.arange(3.0), attrs={"words": ["hidden"] * 500})
    store["a5"].attrs.update(kept=LARGE, gone=["concealed"] * 500)
    del store["a secret"], store["a5"].attrs["gone"]
    store["a9"][0] = 9
    store.copy_to(fast_folder / "copy")
    store.compact()
    store.vacuum(keep=1)
    assert (store.version, 0) == ((again := store.compact()).version, again.bytes_written)
    for place in path, fast_folder / "copy":
        assert not any(text in on_disk(place) for text in (b"secret", b"hidden", b"concealed"))
        arraystore.clear_cache()
        with Store(place) as each:
            each.verify()
            assert [each[name][0] for name in each] == list(range(70))
            assert each["a5"].attrs == {"kept": LARGE}


def test_a_damaged_leaf_is_reported_spares_other_arrays_and_is_mended_by_restore(many, fast_folder):
    store = Store(path := shutil.copytree(many, fast_folder / "many"), "r+")
    store["a300"].resize(9)
    spoil(path, b'"a300":{"shape"')
    store = Store(path, "r+")
    for call in lambda: store["a300"], lambda: list(store), lambda: store.save("a300", [1]):
        with pytest.raises(CorruptionError):
            call()
    store["a7"][0] = 70
    assert (store["a7"][0], store["a500"][0]) == (70, 500)
    with pytest.raises(CorruptionError, match=r"(?s)lost the arrays named from 'a\d+' to before.*version 1"):
        store.verify()
    store.restore(1)
    store.vacuum(keep=1)
    store.verify()
    assert (len(store), store["a300"].shape) == (600, (4,))


def test_a_damaged_attribute_spares_the_rest_and_is_mended_by_setting_it(fast_path):
    arraystore.save(fast_path, np.arange(4.0), attrs={"words": LARGE, "step": 3})
    spoil(fast_path, b"word 77")
    x = arraystore.open(fast_path, "r+")
    assert (x[2], x.attrs["step"]) == (2, 3)
    with pytest.raises(CorruptionError):
        x.attrs["words"]
    with pytest.raises(CorruptionError, match="attributes of array 'data' are damaged"):
        x.verify()
    x.attrs["words"] = LARGE
    x.vacuum(keep=1)
    assert x.attrs["words"] == LARGE


def test_small_arrays_saved_together_are_ordinary_arrays(fast_path):
    rng, model = np.random.default_rng(2), {}
    for dtype in "f2", "f4", ">f8", "c16", "u1", "i8", "?", "M8[s]":
        for shape in (), (1,), (0, 3), (700,), (2, 3, 5), (64, 128), (1, 8000):
            model[f"noise {dtype} {shape}"] = np.array(rng.random(shape) * 9999).astype("i2").astype(dtype)
            model[f"steps {dtype} {shape}"] = np.indices(shape[::-1]).sum(0).astype(dtype).T
    with (store := Store(fast_path, "a")).transaction():
        for name, values in model.items():
            store.save(name, values)
    assert store["steps i8 (64, 128)"].stats().stored_bytes < 8000
    folder, fresh = reader.Folder(fast_path), Store(fast_path)
    version = folder.newest()
    for name, values in model.items():
        for found in fresh[name][...], fresh[name][...], np.asarray(store[name]):
            np.testing.assert_array_equal(found, values.astype(found.dtype), strict=True)
            assert found.flags.writeable and found.flags.aligned and found.dtype.name == values.dtype.name
        if values.size < 1000:
            np.testing.assert_array_equal(reader.read_dense(folder, version, name), values)
    for name in "noise >f8 (64, 128)", "steps >f8 (1, 8000)":
        x, values = store[name], model[name]
        np.testing.assert_allclose(x @ np.ones(x.shape[1]), values.sum(1))
        x[0, 5] = values[0, 5] = -1
        x.append(values[0])
        np.testing.assert_array_equal(Store(fast_path)[name][:], np.vstack([values, values[0]]))


def test_a_first_read_of_a_small_array_counts_as_a_read(fast_path):
    filled(fast_path, 12).close()
    ours, theirs = Store(fast_path, "r+"), Store(fast_path, "r+")
    values = ours["a11"][...]
    theirs["a11"][0] = -1
    with pytest.raises(ConflictError):
        ours["a11"][...] = values + 1


@pytest.mark.parametrize("form", ["dense", "rounded", "csr", "coo", "stored"])
def test_saving_the_same_values_again_writes_no_pages(fast_path, layout, form):
    values = np.random.default_rng(3).random((90, 40)).round(1)
    convert = {"csr": scipy.sparse.csr_array, "coo": scipy.sparse.coo_array}.get(form, np.asarray)
    options = {"layout": layout, "tile": (32, 40), "encoding": "float16" if form == "rounded" else "auto"}
    store = Store(fast_path, "a")
    x = store.save("x", convert(values), **options)
    again = x if form == "stored" else convert(values)
    assert not cost(
        "bytes_written", lambda: store.save("x", again, overwrite=True, attrs={"n": 2}, **options)
    )
    assert (x.attrs, store.version) == ({"n": 2}, 2)
    for last in 0.5, 0, -0.0 if form == "dense" else 0.25:
        values[-1, -1] = last
        found = store.save("x", convert(values), overwrite=True, **options)[-1, -1]
        assert found.tobytes() == values[-1, -1].tobytes()


def test_saving_the_same_values_again_mends_damage(fast_path):
    values = np.random.default_rng(4).random(100)
    x = arraystore.save(fast_path, values, codec=None)
    x[...]
    file = next((fast_path / "segments").iterdir())
    data = file.read_bytes().replace(values[7].tobytes(), bytes(8))
    file.unlink()
    file.write_bytes(data)
    x.close()
    arraystore.save(fast_path, values, codec=None, overwrite=True).vacuum(keep=1)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_commit_to_one_array_keeps_the_plans_of_others_but_not_their_version(fast_path, sparse):
    store, values, vector = Store(fast_path, "a"), np.random.default_rng(5).random((300, 20)), np.ones(20)
    x, y = store.save("x", values, sparse=sparse), store.save("y", np.arange(4.0))
    x[3, 3] = values[3, 3] = 7
    for _ in range(3):
        x @ vector, x.sum(0)
    warm = cost("hits", lambda: x @ vector)
    y[0] = 1
    Store(fast_path, "r+")["y"][1] = 2
    store.refresh()
    assert cost("hits", lambda: x @ vector) == warm
    assert store.vacuum(keep=1).held_version is None
    np.testing.assert_allclose(x @ vector, values @ vector)
    x[4, 4] = values[4, 4] = 9
    np.testing.assert_allclose(x @ vector, values @ vector)
