import os
import subprocess
import sys
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import tiledb
import zarr

import arraystore
from arraystore import ExistsError, InvalidError, UnsupportedError, export_file, import_file
from tests import internals
from tests.formats.peers import SUFFIXES, assert_same_bits, contents, random_bits, read_with_peer
from tests.paths import ROOT

MATRIX = random_bits((300, 70), "f4")
DTYPES = ["?", "i1", "u8", "f2", "f8", "c8", "M8[s]", "m8[ns]", ml_dtypes.bfloat16]
LACKS = {".h5": ["datetime64[s]", "timedelta64[ns]"], ".tiledb": ["float16"]}
ATTRS = {
    **{
        "text": "é\n",
        "empty": "",
        "nul": "a\0b",
        "int": -3,
        "big": 2**70,
        "float": 0.5,
        "yes": True,
        "none": None,
    },
    **{"ints": [1, 2], "one": [1], "mixed": [1, 2.5], "names": ["a", "b"], "no": [], "dict": {"a": [[1]]}},
    **{"": 1, "arraystore_json": "{}", "__np_flat_a": 2, "long": [0.5] * 20_000},
}


@pytest.fixture(params=SUFFIXES)
def target(request, fast_folder):
    return fast_folder / f"out{request.param}"


def assert_round_trip(x, target, expected, **options):
    export_file(x, target, overwrite=True, **options)
    assert_same_bits(read_with_peer(target, expected), expected)
    with import_file(target, target.parent / "back.arr", overwrite=True) as store:
        assert_same_bits(store["data"][...], expected)


def test_every_dtype_is_kept_or_refused_by_name(fast_path, target):
    for dtype in DTYPES:
        data = random_bits((9, 5), dtype)
        x = arraystore.save(fast_path, data, overwrite=True)
        if data.dtype.name in LACKS.get(target.suffix, []) or (
            dtype is DTYPES[-1] and target.suffix != ".lmdb"
        ):
            with pytest.raises(UnsupportedError, match=f"'data' has dtype {data.dtype.name[:8]}"):
                export_file(x, target, overwrite=True)
        else:
            assert_round_trip(x, target, data)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 4), (1,), (20_000,), (5, 1, 900)], ids=str)
def test_shapes(fast_path, target, shape):
    data = random_bits(shape, "i2")
    x = arraystore.save(fast_path, data)
    if target.suffix == ".tiledb" and not (shape and all(shape)):
        with pytest.raises(UnsupportedError, match="at least one axis"):
            export_file(x, target)
    else:
        assert_round_trip(x, target, data)


@pytest.mark.sampled
def test_every_layout_with_updates(fast_path, target, layout):
    data = MATRIX.copy()
    x = arraystore.save(fast_path, data, layout=layout, order="column", tile=(64, 16))
    x[[1, 299], [2, 69]] = data[[1, 299], [2, 69]] = -0.0
    calls = []
    assert_round_trip(x, target, data, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and calls[-1] == (data.nbytes, data.nbytes)


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES[2:])
@pytest.mark.parametrize(
    "dtype, fill", [("f4", np.nan), ("f8", -0.0), ("c16", 1 + 2j), ("i2", -7), ("?", True)]
)
def test_attributes_and_fill_values_come_back(fast_path, suffix, dtype, fill):
    x = arraystore.create(fast_path, (50, 4), dtype, fill_value=fill, attrs=ATTRS)
    x[3] = 0
    target = fast_path.with_suffix(suffix)
    assert_round_trip(x, target, x[...])
    with arraystore.open(target.parent / "back.arr") as back:
        assert repr(sorted(back.attrs.asdict().items())) == repr(sorted(ATTRS.items()))
        assert_same_bits(back.fill_value, x.fill_value)


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_keeps_nan_payloads_even_if_its_fill_value_cannot(fast_path, version):
    odd = np.array(0x7FC00123, "u4").view("f4")
    x = arraystore.create(fast_path, (50, 4), "f4", fill_value=odd)
    with pytest.warns(UserWarning, match="fill value of array 'data'"):
        assert_round_trip(x, fast_path.with_suffix(".zarr"), x[...], zarr_format=version, chunks=(7, 3))
    array = zarr.open_array(fast_path.with_suffix(".zarr"))
    assert (array.metadata.zarr_format, array.chunks) == (version, (7, 3))


def test_numpy_files_say_what_they_drop(fast_path):
    x = arraystore.save(fast_path, MATRIX, attrs={"unit": "m"}, fill_value=3)
    with pytest.warns(UserWarning) as caught:
        export_file(x, fast_path.with_suffix(".npy"))
    assert ["'unit'" in str(caught[0].message), "fill value" in str(caught[1].message)] == [True, True]
    assert caught[0].filename == __file__


def test_a_store_becomes_a_group(fast_path):
    with arraystore.Store(fast_path, "a") as store:
        store.save("X", MATRIX, attrs={"unit": "m"})
        store.save("train/y", np.arange(5))
        store.attrs["by"] = "me"
        for suffix in (".zarr", ".h5", ".tiledb"):
            export_file(store, fast_path.with_suffix(suffix))
            export_file(store, fast_path.with_suffix(suffix), overwrite=True)
            with import_file(fast_path.with_suffix(suffix), fast_path.with_suffix(f"{suffix}.arr")) as back:
                assert (sorted(back), dict(back.attrs)) == (["X", "train/y"], {"by": "me"})
                assert_same_bits(back["X"][...], MATRIX)
        with pytest.raises(InvalidError, match="one array"):
            export_file(store, fast_path.with_suffix(".lmdb"))
        store.save("../up", np.arange(5))
        with pytest.raises(InvalidError, match="cannot name"):
            export_file(store, fast_path.with_suffix(".2.zarr"))
    with h5py.File(fast_path.with_suffix(".h5")) as file:
        for group in (file, zarr.open_group(fast_path.with_suffix(".zarr"))):
            assert (group.attrs["by"], group["X"].attrs["unit"], group["train"]["y"][4]) == ("me", "m", 4)
    with tiledb.Group(str(fast_path.with_suffix(".tiledb"))) as group, tiledb.open(group["X"].uri) as array:
        assert (group.meta["by"], array.meta["unit"]) == ("me", "m")


@pytest.mark.parametrize("suffix", [".zarr", ".h5", ".tiledb"])
def test_unwritten_chunks_are_not_exported(fast_path, suffix, layout):
    x = arraystore.create(fast_path, (1 << 20, 1 << 20), "f4", layout=layout, fill_value=5)
    x[[7, 900_000], [9, 800_000]] = 1
    export_file(x, target := fast_path.with_suffix(suffix))
    opened = {".zarr": zarr.open_array, ".h5": lambda p: h5py.File(p)["data"], ".tiledb": tiledb.open}
    assert opened[suffix](str(target))[900_000, 800_000:800_002].tolist() == [1, 5]


def test_a_target_is_replaced_only_on_request_and_only_by_a_whole_one(fast_path, target, monkeypatch):
    export_file(arraystore.save(fast_path, MATRIX[:5], name="old"), target)
    x = arraystore.save(fast_path, MATRIX)
    before = contents(target.parent)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(ExistsError, match="overwrite"):
        export_file(x, target)
    for path in (target, target.parent / "new" / target.name):
        with pytest.raises(KeyboardInterrupt):
            export_file(x, path, overwrite=True, progress=interrupt)
    rename = internals.find("rename")
    failures = {
        "sync_folder": interrupt,
        "rename": lambda f, a, b: (interrupt if a[-3:] == "new" else rename)(f, a, b),
    }
    for method, failing in failures.items():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            internals.replace(patch, exchange_paths=lambda *_: False, **{method: failing})
            export_file(x, target, overwrite=True)
    assert contents(target.parent) == before
    assert_round_trip(x, target, MATRIX)
    assert sorted(os.listdir(target.parent)) == ["back.arr", target.name, "x.arr"]


@pytest.mark.parametrize("exchange", [True, False])
def test_a_folder_is_replaced_in_one_step_where_that_can_be_done(fast_path, monkeypatch, exchange):
    target = fast_path.with_suffix(".lmdb")
    export_file(arraystore.save(fast_path, MATRIX[:5], name="old"), target)
    x = arraystore.save(fast_path, MATRIX)
    if exchange:
        internals.replace(monkeypatch, rename=None)
    else:
        internals.replace(monkeypatch, exchange_paths=lambda *_: False)
    export_file(x, target, overwrite=True)
    monkeypatch.undo()
    assert sorted(os.listdir(target.parent)) == ["x.arr", "x.lmdb"]
    assert_round_trip(x, target, MATRIX)


def test_a_foreign_folder_is_never_deleted(fast_path, target):
    x = arraystore.save(fast_path, MATRIX)
    export_file(x, target)
    if target.is_file():
        target.unlink()
        target.mkdir()
    (target / "thesis.txt").write_text("mine")
    before = contents(target.parent)
    for path in (target, fast_path, fast_path.parent):
        with pytest.raises(ExistsError, match="never replaced"):
            export_file(x, path, overwrite=True, format={".h5": "hdf5"}.get(target.suffix, target.suffix[1:]))
    assert contents(target.parent) == before


def test_paths_are_never_urls(fast_path, target, monkeypatch):
    x = arraystore.save(fast_path, MATRIX)
    monkeypatch.chdir(target.parent)
    with pytest.raises(UnsupportedError, match="URL"):
        export_file(x, f"file://{target}")
    with pytest.raises(UnsupportedError, match="URL"):
        import_file(f"file://{target}", "back.arr")
    assert_round_trip(x, Path(f"zip::a b%20#é{target.suffix}"), MATRIX)


def test_bad_requests(fast_path, monkeypatch):
    x = arraystore.save(fast_path, MATRIX)
    with pytest.raises(UnsupportedError, match="'chunks' does not apply"):
        export_file(x, fast_path.with_suffix(".npy"), chunks=(1, 1))
    with pytest.raises(InvalidError, match="chunks cannot be used"):
        export_file(x, fast_path.with_suffix(".h5"), chunks=(1,))
    with pytest.raises(UnsupportedError, match="Array or a Store"):
        export_file(MATRIX, fast_path.with_suffix(".h5"))
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "arraystore.formats.chunked.hdf5", raising=False)
    with pytest.raises(UnsupportedError, match=r"pip install '\.\[hdf5\]'"):
        export_file(x, fast_path.with_suffix(".h5"))
    assert os.listdir(fast_path.parent) == ["x.arr"]


MEASURE = """
import sys, arraystore
from tools.bench.probes import peak_bytes
arraystore.configure(memory=32 << 20)
store, folder, suffix, *names = sys.argv[1:]
for name in ("small", *names):
    arraystore.export_file(arraystore.open(store, name=name), f"{folder}/{name}{suffix}")
    arraystore.import_file(f"{folder}/{name}{suffix}", f"{folder}/{name}.back").close()
    before = peak_bytes() if name == "small" else before
print(peak_bytes() - before)
"""


@pytest.fixture(scope="module")
def in_columns(tmp_path_factory):
    """A store of twice the budget, whose tiles cross every format's chunks, and some of its rows."""
    path = tmp_path_factory.mktemp("export") / "columns.arr"
    data = np.random.default_rng(0).random((2048, 4096))
    for name, part in (("small", data[:4]), ("large", data), ("repeated", data[[0] * 64])):
        arraystore.save(path, part, name=name, order="column", tile=(2048, 128), encoding="plain").close()
    return path, data[::89].copy()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("suffix", [".npy", *SUFFIXES[2:]])
def test_both_ways_stay_within_the_budget(in_columns, tmp_path, suffix):
    store, rows = in_columns
    # Compressing so many columns is slow, and the same for every format.
    names = ["large", "repeated"] if suffix == ".npy" else ["large"]
    growth = subprocess.check_output(
        [sys.executable, "-c", MEASURE, store, tmp_path, suffix, *names], cwd=ROOT
    )
    assert int(growth) <= 1.25 * (32 << 20)
    assert np.array_equal(arraystore.open(tmp_path / "large.back")[::89], rows)


@pytest.mark.slow
def test_a_full_disk_is_a_message_and_leaves_nothing(fast_path, target):
    arraystore.save(fast_path, random_bits((2000, 100), "f8"))
    limited = ["sh", "-c", 'ulimit -f 200; exec "$@"', "sh", sys.executable, "-B", "-m", "arraystore"]
    done = subprocess.run([*limited, "export", fast_path, target], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr[:6], os.listdir(target.parent)) == (1, "Error:", ["x.arr"]), (
        done.stderr
    )
