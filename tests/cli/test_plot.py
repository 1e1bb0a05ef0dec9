import sys

import numpy as np
import pytest
import scipy.sparse
from matplotlib.image import imread

import arraystore
from tests import internals
from tests.cli.command import as_json, fail, succeed

MODEL = (np.random.default_rng(0).random((200, 150)) < 0.01) * 1.0
MODEL[64:128, :64] = 2


@pytest.mark.slow
def test_the_picture_tells_dense_tiles_from_sparse_ones(path, tmp_path):
    name = "$\\bad{$ <b> 行列"
    x = arraystore.save(path, scipy.sparse.csr_array(MODEL), name=name, layout="atmatrix")
    result = as_json("plot", path, "-o", tmp_path / "x.png")
    assert (result["name"], result["entries"]) == (name, np.count_nonzero(MODEL))
    assert (result["dense_tiles"], result["sparse_tiles"]) == (1, x.stats().tiles - 1)
    pixels = (imread(tmp_path / "x.png")[:1100, :, :3] * 255).round()  # without the legend
    dense, sparse = (np.argwhere((pixels == color).all(axis=2)) for color in ((213, 94, 0), (0, 114, 178)))
    height, width = np.ptp(dense, axis=0)
    assert height == pytest.approx(width, abs=4)
    assert height / np.ptp(sparse[:, 0]) == pytest.approx(64 / 200, abs=0.02)


@pytest.mark.slow
def test_outlines_that_would_hide_the_map_wait_to_be_asked_for(path, tmp_path):
    data = scipy.sparse.random_array((3000, 300), density=0.05, format="csr", rng=0)
    arraystore.save(path, data, layout=arraystore.Fragments(capacity=64))
    for option, least, most in (("--overwrite", 0, 0.001), ("--tiles", 0.2, 1)):
        succeed("plot", path, "-o", target := tmp_path / f"{option}.png", option)
        pixels = imread(target)
        assert least <= (pixels[..., 2] - pixels[..., 0] > 0.3).mean() < most


@pytest.mark.slow
def test_a_plane_of_three_axes_shows_its_values(path, tmp_path):
    data = np.zeros((9, 20, 20, 3), "f4")
    data[-2, :5] = 7
    arraystore.save(path, data)
    result = as_json("plot", path, "-2", "-o", tmp_path / "x.png")
    assert (result["shown"], result["axes"], result["entries"]) == ("values", [1, 2], 300)
    pixels = (imread(tmp_path / "x.png")[:, 500, :3] * 255).round()
    high, low = (np.flatnonzero((pixels == end).all(axis=1)) for end in ((253, 231, 36), (68, 1, 84)))
    assert high.max() < low.min() and len(low) / len(high) == pytest.approx(3, abs=0.1)


def test_info_cuts_long_attributes_short(path):
    attrs = {"columns": [f"gene{i}" for i in range(5000)], "notes": "n" * 9999, "unit": ["m", {"a": 1}]}
    arraystore.create(path, (2, 5000), attrs=attrs)
    text = succeed("info", path)
    assert len(text) < 1000 and '"gene9", ... 5,000 in all]' in text and '"unit": ["m", {"a": 1}]' in text
    assert as_json("info", path)["arrays"][0]["attrs"] == attrs


@pytest.mark.slow
def test_a_huge_matrix_with_too_many_tiles(path, tmp_path, monkeypatch):
    x = arraystore.create(path, (1 << 62, 10**9), "f4")
    x[5, 7] = x[-1, -1] = 1
    internals.replace(monkeypatch, plot_outlines=0)
    result = as_json("plot", path, "-o", tmp_path / "x.png", "--memory", "16MB")
    assert (result["entries"], result["sparse_tiles"]) == (2, None)


@pytest.mark.slow
def test_refusals_leave_every_file_as_it_was(path, tmp_path, monkeypatch):
    target = tmp_path / "x.png"
    arraystore.create(path, (4, 4), "f4", name="empty")
    arraystore.create(path, (4, 4, 4), "f4", name="cube")
    assert "--name" in fail("plot", path, "-o", target)
    cube = "plot", path, "-o", target, "--name", "cube"
    assert "(0, 4, 4)" in fail(*cube, "2:2") and "no step" in fail(*cube, "::2")
    assert "from 0 to 2" in fail(*cube, "--axes", "1,3")
    command = "plot", path, "--name", "empty", "-o"
    assert ".png" in fail(*command, tmp_path / "x.pdf")
    assert "no folder" in fail(*command, tmp_path / "missing" / "x.png")
    target.write_text("mine")
    assert "--overwrite" in fail(*command, target)
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "arraystore.cli.figure", raising=False)
        patch.setitem(sys.modules, "matplotlib.collections", None)
        assert "pip install '.[plot]'" in fail(*command, target, "--overwrite")
    assert target.read_text() == "mine"
    succeed(*command, target, "--overwrite")
    assert target.read_bytes().startswith(b"\x89PNG")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["x.arr", "x.png"]


def test_info_and_stats_count_a_sparse_arrays_entries(path):
    arraystore.save(path, scipy.sparse.csr_array(MODEL), name="s")
    arraystore.save(path, MODEL, name="d")
    for command in ("info", "stats"):
        arrays = {array["name"]: array for array in as_json(command, path)["arrays"]}
        assert (arrays["s"]["sparse"], arrays["s"]["nnz"]) == (True, np.count_nonzero(MODEL))
        assert (arrays["d"]["sparse"], arrays["d"]["nnz"]) == (False, None)
        assert f"{np.count_nonzero(MODEL):,}" in succeed(command, path, "--name", "s")
    stats = as_json("stats", path, "--name", "s")["arrays"][0]
    assert stats["bytes_per_entry"] == stats["stored_bytes"] / stats["nnz"]
