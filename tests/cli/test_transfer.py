import re

import numpy as np
import pytest
import zarr
from scipy import sparse

import arraystore
from tests.cli.command import as_json, fail, invoke, succeed
from tests.cli.test_commands import MATRIX
from tests.formats.test_foreign import write_lmdb


@pytest.fixture
def stored(fast_path):
    with arraystore.Store(fast_path, mode="a") as store:
        store.save("X", MATRIX, fill_value=7, attrs={"unit": "m"}, codec="zstd", tile=(500, 30))
        store.tag("first")
        store.save("y", np.arange(2000))
        store.attrs["by"] = "me"
    return fast_path


@pytest.mark.slow
def test_export(stored):
    target = stored.with_suffix(".zarr")
    result = as_json("export", stored, target, "--zarr-format", 2)
    assert (result["format"], [each["name"] for each in result["arrays"]]) == ("zarr", ["X", "y"])
    assert np.array_equal(zarr.open_group(target, zarr_format=2)["X"][...], MATRIX)
    assert "--overwrite" in fail("export", stored, target)
    succeed("export", stored, target, "--overwrite", "--name", "X", "--chunks", "100,10")
    assert zarr.open_array(target).chunks == (100, 10)
    assert "--member" in fail("export", stored, stored.with_suffix(".npy"))
    result = invoke("export", stored, stored.with_suffix(".npy"), "--version", "first")
    assert result.exit_code == 0 and "Warning: .npy has no attributes" in result.stderr
    assert np.array_equal(np.load(stored.with_suffix(".npy")), MATRIX)


def test_import_of_foreign_lmdb(fast_path):
    source = write_lmdb(fast_path.parent / "db", [(b"%d" % i, bytes([i] * 6)) for i in range(12)])
    assert "--key-order" in fail("import", source, fast_path, "--dtype", "u1")
    succeed("import", source, fast_path, "--dtype", "u1", "--row-shape", "2,3", "--key-order", "decimal")
    assert arraystore.open(fast_path)[:, 1, 2].tolist() == list(range(12))


def test_convert_in_place(stored, layout):
    version = arraystore.Store(stored).version
    succeed("convert", stored, "--name", "X", "--encoding", "plain")
    assert arraystore.open(stored, name="X").tile == (500, 30)
    assert as_json("convert", stored, "--layout", layout, "--order", "column")["version"] == version + 2
    x = arraystore.open(stored, name="X")
    assert (x.layout, x.order, x.codec, x.encoding) == (layout, "column", "zstd", "plain")
    assert (x.fill_value, dict(x.attrs)) == (7, {"unit": "m"}) and np.array_equal(x[...], MATRIX)
    assert arraystore.open(stored, name="X", version=version).order == "row"


@pytest.mark.parametrize(
    ("keys", "order"),
    [
        ({"linearization": "column"}, "row"),
        ({"linearization": "interleaved", "bits": (0, 1)}, "column"),
        ({"linearization": "blocked", "block": (2, 2)}, "z"),
    ],
)
def test_a_new_order_replaces_a_trees_linearization(fast_path, keys, order):
    data = np.arange(1, 17).reshape(4, 4)
    arraystore.save(fast_path, data, layout=arraystore.LABTree(**keys))
    succeed("convert", fast_path, "--order", order)
    ((_, values),) = arraystore.open(fast_path).cells()
    assert values[:4].tolist() == {"row": [1, 2, 3, 4], "column": [1, 5, 9, 13], "z": [1, 2, 5, 6]}[order]


@pytest.mark.slow
def test_convert_into_another_store(stored, layout):
    target = stored.with_name("other.arr")
    assert "nothing to change" in fail("convert", stored)
    assert "one length for each axis" in fail("convert", stored, target, "--tile", "10,10")
    assert not target.exists()
    succeed("convert", stored, target, "--layout", layout, "--codec", "none")
    assert "already has" in fail("convert", stored, target, "--name", "X", "--tile", "64,8")
    succeed("convert", stored, target, "--name", "X", "--tile", "64,8", "--overwrite")
    with arraystore.Store(target) as store:
        assert (store["y"].layout, store["X"].tile, store.attrs["by"]) == (layout, (64, 8), "me")
        assert np.array_equal(store["X"][...], MATRIX)


def test_stats_has_a_line_for_each_figure_of_the_structure(fast_path, layout):
    structure = arraystore.save(fast_path, MATRIX, layout=layout).stats().structure
    text = succeed("stats", fast_path)
    for key, value in structure.items():
        figure = f"{value:.1%}" if key in ("leaf_fill", "dense_share") else ".+"
        assert re.search(f"^{key.replace('_', ' ')} +{figure}$", text, re.MULTILINE), text


def test_sparse_and_dense(tmp_path, layout):
    data, store = np.eye(300, 40), tmp_path / "s.arr"
    np.save(tmp_path / "in.npy", data)
    succeed("import", tmp_path / "in.npy", store, "--sparse", "--layout", layout)
    for flag in ("--dense", "--sparse"):
        assert arraystore.open(store).sparse == (flag == "--dense")
        succeed("convert", store, flag)
        x = arraystore.open(store)
        assert (x.sparse, x.layout) == (flag == "--sparse", layout)
        np.testing.assert_array_equal(np.asarray(x), data)
    succeed("export", store, tmp_path / "out.npz", "--sparse-format", "coo")
    assert sparse.load_npz(tmp_path / "out.npz").format == "coo"
    succeed("import", tmp_path / "out.npz", tmp_path / "t.arr", "--dense")
    np.testing.assert_array_equal(arraystore.open(tmp_path / "t.arr")[...], data)


def test_the_flags_of_delimited_text(tmp_path):
    text = 'Größen\nname;"a,b";höhe\nx;1,5;fehlt\ny;2;3\n'
    (tmp_path / "in.csv").write_text(text, encoding="latin-1")
    flags = "--skip-rows 1 --header --delimiter ; --decimal , --missing fehlt --text-encoding latin-1"
    succeed("import", tmp_path / "in.csv", tmp_path / "s.arr", "--columns", 'höhe, "a,b"', *flags.split())
    x = arraystore.open(tmp_path / "s.arr")
    assert list(x.attrs["columns"]) == ["höhe", "a,b"]
    np.testing.assert_array_equal(x[...], [[np.nan, 1.5], [3, 2]])
    invoke("export", tmp_path / "s.arr", tmp_path / "out.csv", "--no-header", "--delimiter", "|")
    np.testing.assert_array_equal(np.genfromtxt(tmp_path / "out.csv", delimiter="|"), x[...])
    assert "'width'" in fail("import", tmp_path / "in.csv", tmp_path / "t.arr", "--width", 3)
    assert "not a list" in fail("import", tmp_path / "in.csv", tmp_path / "t.arr", "--columns", "", status=2)


def test_the_flags_of_sparse_text(tmp_path):
    (tmp_path / "in.svm").write_text("1 1:5\n")
    succeed("import", tmp_path / "in.svm", tmp_path / "s.arr", "--base", 0, "--width", 4)
    assert arraystore.open(tmp_path / "s.arr", name="X")[...].toarray().tolist() == [[0, 5, 0, 0]]
    (tmp_path / "in.tns").write_text("1 1 2 7\n")
    succeed("import", tmp_path / "in.tns", tmp_path / "t.arr", "--shape", "2,3,4")
    x = arraystore.open(tmp_path / "t.arr")
    assert (x.shape, x[0, 0, 1]) == ((2, 3, 4), 7)


def test_import_decodes_unless_told_not_to(fast_path):
    source = fast_path.with_suffix(".zarr")
    zarr.create_array(
        source, data=np.array([2, -1], "i2"), attributes={"scale_factor": 0.5, "_FillValue": -1}
    )
    succeed("import", source, fast_path, "--name", "values")
    succeed("import", source, fast_path, "--name", "codes", "--no-decode")
    store = arraystore.Store(fast_path)
    np.testing.assert_array_equal(store["values"][...], [1, np.nan])
    assert (store["codes"][...].tolist(), store["codes"].attrs["scale_factor"]) == ([2, -1], 0.5)
