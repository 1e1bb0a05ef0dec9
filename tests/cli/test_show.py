import numpy as np
import pytest
from scipy import sparse

import arraystore
from tests.cli.command import as_json, fail, succeed

CUBE = np.arange(3 * 4 * 5).reshape(3, 4, 5)
KEYS = {
    "": np.s_[...],
    "1": np.s_[1],
    "-1": np.s_[-1],
    "-2:": np.s_[-2:],
    "1, 2, -3": np.s_[1, 2, -3],
    "..., ::-2": np.s_[..., ::-2],
    "1:, ..., 0": np.s_[1:, ..., 0],
    "[2, 0, 2]": np.s_[[2, 0, 2]],
    "0, :, [4, -5]": np.s_[0, :, [4, -5]],
    ":, 1, [4, 0]": np.s_[:, 1, [4, 0]],
    "2:1": np.s_[2:1],
    ":, []": np.s_[:, []],
    "::99999999999999999999": np.s_[:1],
}


@pytest.mark.parametrize("is_sparse", [False, True])
def test_slices_mean_what_they_do_in_numpy(fast_path, is_sparse):
    arraystore.save(fast_path, CUBE, sparse=is_sparse).close()
    for text, key in KEYS.items():
        result = as_json("show", fast_path, text)
        assert (result["shape"], result["values"]) == (list(CUBE[key].shape), CUBE[key].tolist()), text
        assert not result["truncated"]
        assert set(map(str, CUBE[key].flat)) <= set(succeed("show", fast_path, text).split())


def test_bad_slices_are_explained_and_never_run(fast_path, tmp_path):
    arraystore.save(fast_path, CUBE).close()
    for text, word in {
        f"open({str(tmp_path / 'ran')!r}, 'w')": "not a slice",
        "1][2": "not a slice",
        "1.5": "not a slice",
        "True": "not a slice",
        "(" * 5000: "not a slice",
        "3": "out of bounds for axis 0",
        "0, 0, 0, 0": "4 indices",
        "::0": "step",
        "..., ...": "more than once",
        "[0], [1]": "several lists",
        "..., 'a'": "no names",
    }.items():
        assert word in fail("show", fast_path, text)
    assert "--nam" in fail("show", fast_path, "--nam", status=2)
    assert not list(tmp_path.iterdir())


def test_column_names_and_versions(fast_path):
    names = ["age", "a,b", "\x1b[31m[b]"]
    with arraystore.save(fast_path, np.eye(3), attrs={"columns": names}) as x:
        x.tag("old")
        x[0] = np.nan
    assert as_json("show", fast_path, "0")["values"] == ["nan"] * 3
    result = as_json("show", fast_path, ':2, ["a,b", "age"]', "--version", "old")
    assert (result["columns"], result["values"]) == (["a,b", "age"], [[0, 1], [1, 0]])
    assert succeed("show", fast_path).splitlines()[1].split() == ["age", "a,b", r"\x1b[31m[b]"]
    assert "the columns are 'age'" in fail("show", fast_path, ':, "height"')


@pytest.mark.parametrize("dtype", ["bool", "float16", "bfloat16", "complex64", "uint64", "datetime64[D]"])
def test_every_kind_of_value(fast_path, dtype):
    arraystore.create(fast_path, (), dtype).close()
    text = {"bool": "False", "complex64": "0+0j", "datetime64[D]": "1970-01-01"}.get(dtype, "0")
    assert succeed("show", fast_path).splitlines()[1] == text
    assert as_json("show", fast_path)["values"] in (0, "0j", text)


def bytes_read_by(*arguments):
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    return as_json(*arguments), arraystore.io_stats()["bytes_read"] - before


def test_only_the_ends_are_read(path):
    data = np.random.default_rng(0).random((40_000, 30))
    arraystore.save(path, data).close()
    result, read = bytes_read_by("show", path, "--max-rows", 3, "--max-columns", 4)
    assert result["truncated"] and result["indices"] == [[0, 1, 39_999], [0, 1, 28, 29]]
    assert result["values"] == data[np.ix_(*result["indices"])].tolist()
    assert read < data.nbytes / 20


@pytest.mark.parametrize("shape", [(10**15,), (10**9, 10**9), (50,) * 8])
def test_output_is_bounded(fast_path, shape):
    with arraystore.create(fast_path, shape, "int8") as x:
        x[(-1,) * len(shape)] = 77
    lines = succeed("show", fast_path).splitlines()
    assert len(lines) < 110 and max(map(len, lines)) < 120
    assert len(shape) > 2 or lines[-2].endswith("77")


def test_a_large_sparse_slice_lists_its_first_entries(path, layout):
    rng = np.random.default_rng(0)
    rows = np.arange(200_000) * 1000
    matrix = sparse.coo_array(
        (rng.random(len(rows)), (rows, rng.integers(0, 10**9, len(rows)))), (10**9,) * 2
    )
    layout = arraystore.Fragments(capacity=4096) if layout == "fragments" else layout
    with arraystore.save(path, matrix, layout=layout) as x:
        stored = x.stats().stored_bytes
    result, read = bytes_read_by("show", path, "5000::2000", "--max-rows", 3)
    expected = dict(zip(zip(*matrix.coords, strict=True), matrix.data, strict=True))
    assert result["truncated"] and len(result["coords"]) == 3
    for (row, column), value in zip(result["coords"], result["values"], strict=True):
        assert row % 2000 == 1000 and row >= 5000 and expected[row, column] == value
    assert read < stored / 4
    assert "more entries follow" in succeed("show", path)
    assert "No entries" in succeed("show", path, "1:999")
