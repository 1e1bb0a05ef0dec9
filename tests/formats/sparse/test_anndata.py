"""AnnData and 10x files, against anndata itself."""

import gzip
import json
import shutil
import warnings

import numpy as np
import pytest
from scipy import io, sparse

import arraystore
from arraystore import export_file, import_file

anndata, h5py, pd, zarr = map(pytest.importorskip, ("anndata", "h5py", "pandas", "zarr"))

pytestmark = pytest.mark.filterwarnings(
    "error:.*left out", "ignore:Writing zarr v2", "ignore:.* names are not unique", "ignore:zarr v3 auto"
)


def counts(shape, seed, dtype="f4", format="csr"):
    values = np.random.default_rng(seed).integers(1, 9, shape) * (
        np.random.default_rng(seed + 1).random(shape) < 0.3
    )
    return sparse.csr_matrix(values.astype(dtype)).asformat(format)


def sample(genes, cells=12, seed=0, dense=False):
    """One with nothing but what `anndata.concat` joins."""
    rng, shape = np.random.default_rng(seed), (cells, len(genes))
    obs = pd.DataFrame(
        {"batch": pd.Categorical([f"b{seed}"] * cells), "n": rng.integers(0, 99, cells)},
        pd.Index([f"cell {seed}-{i}" for i in range(cells)], name="barcode"),
    )
    X = counts(shape, seed)
    adata = anndata.AnnData(X.toarray() if dense else X, obs, pd.DataFrame(index=list(genes)))
    adata.layers["counts"], adata.obsm["pca"] = counts(shape, seed + 5, "i4", "csc"), rng.random((cells, 3))
    adata.obsp["near"] = counts((cells, cells), seed + 7)
    return adata


def everything():
    adata, rng = sample([f"gène{i}" for i in range(7)]), np.random.default_rng(1)
    adata.raw = sample("abcdefghi", seed=0)
    adata.raw.varm["load"] = rng.random((9, 2))
    some = [None, *range(11)]
    adata.obs = adata.obs.assign(
        stage=pd.Categorical(["late", "early", None] * 4, ["early", "mid", "late"], ordered=True),
        cluster=pd.Categorical([3, 1] * 6),
        maybe=pd.array(some, "Int32"),
        flag=pd.array([None, True, False] * 4, "boolean"),
        note=pd.array([None, "é", ""] * 4, "string"),
        text=[f"{i} words" * 9 for i in range(12)],
        big=np.arange(12, dtype="u8") + 2**63,
        score=np.array(some, "f4"),
        unset=pd.Categorical([None] * 12, pd.Index([], object)),
        ok=np.arange(12) > 4,
    )
    adata.var["mean"] = rng.random(7)
    adata.layers["dense"], adata.obsm["cube"] = rng.random((12, 7)), rng.random((12, 2, 2))
    adata.obsm["frame"] = adata.obs[["stage", "text"]].copy()
    adata.obsm["frame_text"], adata.obsm["words"] = counts((12, 40), 3), np.array([["a", "b"]] * 12, object)
    adata.varm["PCs"], adata.varm["frame"], adata.varp["links"] = (
        rng.random((7, 2)),
        adata.var.copy(),
        counts((7, 7), 4),
    )
    adata.uns = {
        "stage_colors": np.array(["red", "green", "blue"], object),
        "params": {"k": 15, "rate": np.float32(0.5), "method": "umap", "on": True, "none": None, "empty": {}},
        "ranks": np.array([("a", 1.5), ("b", 2.5)], [("name", object), ("score", "f4")]),
        "table": pd.DataFrame({"p": [0.1, 0.2], "gene": ["long name " * 9, "b" * 70]}, ["x", "y"]),
        "kinds": pd.Categorical(["u", "v", "u"]),
        "graph": counts((3, 3), 8),
    }
    return adata


def assert_same(found, expected):
    if isinstance(expected, anndata.AnnData | anndata.Raw):
        names = ["X", "var", "varm"] + ["obs", "obsm", "obsp", "varp", "layers", "raw", "uns"] * hasattr(
            expected, "obs"
        )
        for name in names:
            assert_same(getattr(found, name), getattr(expected, name))
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(found, expected, check_exact=True, check_column_type=False)
    elif sparse.issparse(expected):
        assert sparse.issparse(found)
        assert_same(found.toarray(), expected.toarray())
    elif hasattr(expected, "keys"):
        assert set(found) == set(expected)
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    else:
        assert np.all(found == expected) and isinstance(found, pd.Categorical) == isinstance(
            expected, pd.Categorical
        )


def stored(path, adata):
    (store := arraystore.Store(path, "a")).update(adata)
    return store


def write(adata, path):
    with anndata.settings.override(allow_write_nullable_strings=True):
        if path.suffix == ".h5ad":
            return adata.write_h5ad(path, convert_strings_to_categoricals=False, compression="gzip")
        adata.write_zarr(path.with_name("plain.zarr"), convert_strings_to_categoricals=False)
    if path.suffix == ".zip":
        shutil.make_archive(path.with_suffix(""), "zip", path.parent, "plain.zarr")
    else:
        path.with_name("plain.zarr").rename(path)


def read(path):
    if path.suffix == ".h5ad":
        return anndata.read_h5ad(path)
    return anndata.read_zarr(zarr.storage.ZipStore(path) if path.suffix == ".zip" else path)


@pytest.mark.parametrize("suffix", [".h5ad", ".zarr", ".zarr.zip"])
def test_every_part_makes_the_trip(fast_folder, suffix):
    adata = everything() if suffix == ".h5ad" else sample("abc", dense=suffix == ".zarr")
    write(adata, source := fast_folder / f"in{suffix}")
    store = import_file(source, fast_folder / "s.arr")
    assert store.version == 1
    store.attrs["lab"] = {"room": 3}
    export_file(store, out := fast_folder / f"out{suffix}")
    assert_same(read(out), read(source) if suffix == ".zarr" else adata)
    if suffix == ".h5ad":
        export_file(store, out, overwrite=True)
        assert import_file(out, fast_folder / "back.arr").attrs["lab"] == {"room": 3}


def test_loading_all_or_some_cells(fast_path):
    store = stored(fast_path, adata := everything())
    assert_same(store.to_anndata(), adata)
    for rows in (slice(1, 9, 3), [7, -1, 7], adata.obs["ok"], ["cell 0-4", "cell 0-1"], []):
        assert_same(store.to_anndata(rows), adata[rows].copy())
    x = arraystore.open(fast_path)
    assert x.dims == ("obs", "var") and x.labels[0].tolist() == adata.obs_names.tolist()
    assert x.attrs["columns"] == adata.var_names.tolist()
    with pytest.raises(arraystore.NotFoundError, match="'nobody'"):
        store.to_anndata(["nobody"])


def test_parts_are_known_by_their_names(fast_folder):
    store = stored(fast_folder / "s.arr", everything())
    store.save("mine", [1, 2])
    store.update(adata := sample("ab"))
    assert set(store) == {"mine", *stored(fast_folder / "t.arr", adata)}
    adata.obsm["umap"], adata.var_names = np.ones((12, 2)), ["x", "y"]
    store.save("obsm/umap", adata.obsm["umap"])
    store["X"].labels[1] = ["x", "y"]
    assert_same(store.to_anndata(), adata)
    with pytest.raises(arraystore.UnsupportedError, match="no place for 'mine'"):
        export_file(store, fast_folder / "a.h5ad")
    export_file(store["X"], fast_folder / "a.h5ad")
    assert_same(
        read(fast_folder / "a.h5ad"), anndata.AnnData(adata.X, adata.obs[[]].rename_axis(None), adata.var)
    )
    store.save("obsm/short", np.ones((3, 2)))
    with pytest.raises(arraystore.InvalidError, match="'obsm/short' has shape"):
        store.to_anndata()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (2, 2)])
def test_little_or_nothing(fast_folder, shape):
    for n, X in enumerate([np.zeros(shape), sparse.csr_matrix(shape), None]):
        adata = anndata.AnnData(X) if X is not None else anndata.AnnData(shape=shape)
        export_file(store := stored(fast_folder / f"{n}.arr", adata), out := fast_folder / f"{n}.h5ad")
        assert_same(read(out), adata)
        assert_same(store.to_anndata(), adata)


def test_one_matrix_of_a_file(fast_folder):
    write(adata := everything(), source := fast_folder / "a.h5ad")
    cases = [
        ({"layer": "raw"}, "raw", adata.raw),
        ({"name": "m"}, "m", adata),
        ({"members": "X"}, "X", adata),
    ]
    for options, name, expected in cases:
        store = import_file(source, fast_folder / name, **options)
        assert list(store) == [name] and store[name].attrs["columns"] == expected.var_names.tolist()
        assert_same(store[name][...], expected.X)
    with pytest.raises(arraystore.NotFoundError, match=r"no layer 'x'.*'counts', 'dense'"):
        import_file(source, fast_folder / "x", layer="x")


@pytest.mark.parametrize("dense", [False, True])
def test_backed_matrices_are_streamed(fast_folder, dense, monkeypatch):
    arraystore.configure(memory=8 << 20)
    adata = sample([f"g{i}" for i in range(300)], cells=400, dense=dense)
    write(adata, source := fast_folder / "a.h5ad")
    backed = anndata.read_h5ad(source, backed="r")
    monkeypatch.setattr(anndata.abc.CSRDataset, "to_memory", None)
    store = stored(fast_folder / "s.arr", backed)
    store.append(backed)
    export_file(store, out := fast_folder / ("b.h5ad" if dense else "b.zarr"))
    assert_same(import_file(out, fast_folder / "t.arr", members="X")["X"][400:], adata.X)
    assert_same(read(out), anndata.concat([adata, adata], pairwise=True))


def assert_joined(store, samples):
    found, expected = store.to_anndata(), anndata.concat(samples, join="outer", pairwise=True)
    assert found.var_names.tolist() == list(
        dict.fromkeys(name for each in samples for name in each.var_names)
    )
    assert_same(found, expected[:, found.var_names].copy())


@pytest.mark.parametrize("dense", [False, True])
def test_appending_is_an_outer_join(fast_path, dense):
    samples = [
        sample(genes, 5 + seed, seed, dense) for seed, genes in enumerate(["dbca", "xcdy", "dbcaxy", "z"])
    ]
    samples[1].obs["extra"], samples[1].obsm["pca"] = pd.Categorical(["k"] * 6), np.ones((6, 4))
    samples[1].layers["new"], samples[2].obsm["ints"] = np.ones((6, 4)), np.ones((7, 2), "i4")
    del samples[3].obs["n"], samples[3].obsm["pca"], samples[3].obsp["near"]
    store = arraystore.Store(fast_path, "a")
    for count, each in enumerate(samples, 1):
        store.append(each)
        assert store.version == count
        assert_joined(store, samples[:count])


def test_appending_leaves_the_stored_cells_alone(fast_path):
    def size():
        return sum(file.stat().st_size for file in fast_path.rglob("*") if file.is_file())

    first = sample([f"g{i}" for i in range(500)], cells=1500)
    del first.obsp["near"]
    store, second = stored(fast_path, first), sample(["g7", "new"], seed=1)
    before = size()
    store.append(second)
    assert size() - before < before / 10


def test_appending_rounds_no_id(fast_path):
    first, second, big = sample("ab", 2), sample("bc", 1, seed=1), 2**60 + 1
    first.obs["id"] = first.var["id"] = [1, big]
    (store := stored(fast_path, first)).append(second)
    found = store.to_anndata()
    assert found.obs["id"].tolist() == found.var["id"].tolist() == [1, big, pd.NA]
    second.obs["id"] = 0.5
    with pytest.raises(arraystore.InvalidError, match=r"'id'.*would round"):
        store.append(second)


@pytest.mark.parametrize("order", [1, -1])
def test_appending_rounds_no_cell(fast_path, order):
    first, second = sample("ab", 2), sample("ab", 1, seed=1)
    first.obsm["ids"] = np.array([[1], [2**60 + 1]])
    first, second = [first, second][::order]
    with pytest.raises(arraystore.InvalidError, match="would be rounded"):
        stored(fast_path, first).append(second)


def test_appending_keeps_what_is_known_of_genes(fast_path):
    first, second = sample("abc"), sample("cda", seed=1)
    first.var["id"], second.var["id"], second.var["hv"] = (
        ["A", "B", "C"],
        ["C", "D", "A"],
        [True, False, True],
    )
    first.var["n"], second.var["n"] = [1, 2, 3], [9, 4, 1]
    first.varm["v"], second.varm["v"] = np.array([[1.0], [2], [np.nan]]), np.array([[3.0], [4], [1]])
    first.varp["p"], second.varp["p"] = sparse.csr_matrix(np.eye(3)), sparse.csr_matrix(np.ones((3, 3)))
    first.uns, second.uns = {"a": {"x": 1, "y": np.ones(2)}}, {"a": {"x": 2, "y": np.ones(2), "z": "new"}}
    first.raw, second.raw = first.copy(), sample("qa", seed=1)
    second.X = second.X.astype("f8") / 3
    store = stored(fast_path, first)
    with pytest.warns(UserWarning, match=r"for var\['n'\], varp/p, uns\['a'\]\['x'\];"):
        store.append(second)
    found, expected = store.to_anndata(), anndata.concat([first, second], join="outer")
    assert_same(found.X, expected.X)
    assert_same(found.raw.X, expected.raw.X)
    assert found.var.to_dict("list") == {"id": [*"ABCD"], "n": [1, 2, 3, 4], "hv": [True, None, True, False]}
    assert found.varm["v"].ravel().tolist() == [1, 2, 3, 4]
    assert found.varp["p"].toarray().tolist() == [[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 1]]
    assert_same(found.uns, {"a": {"x": 1, "y": np.ones(2), "z": "new"}})


def test_what_cannot_make_the_trip_is_named(fast_folder):
    store = stored(fast_folder / "s.arr", sample("ab"))
    twice, raw, odd = sample("acc"), sample("ab"), sample("ab")
    raw.raw, odd.uns["f"] = raw.copy(), print
    for bad, words in ((twice, "'c' name several"), (raw, "has `raw`"), (odd, r"\['uns'\]\['f'\]")):
        with pytest.raises(arraystore.Error, match=words):
            store.append(bad)
    odd.obs["mixed"] = [1, "a"] * 6
    with pytest.raises(arraystore.UnsupportedError, match=r"'obs'.*'mixed'"):
        store.update(odd)
    assert store.version == 1
    store.save("obsm/coded", np.zeros((12, 1)), categories={0: ["a"]})
    with pytest.raises(arraystore.UnsupportedError, match="categories of array 'obsm/coded'"):
        export_file(store, fast_folder / "b.h5ad")
    del store["obsm/coded"]
    store.update({"uns": {"a/b": 1}})
    with pytest.raises(arraystore.UnsupportedError, match="'a/b' in 'uns'"):
        export_file(store, fast_folder / "b.h5ad")
    write(sample("ab"), source := fast_folder / "a.h5ad")
    with h5py.File(source, "r+") as file:
        file["stray"] = [1]
    with pytest.raises(arraystore.UnsupportedError, match=r"'stray'.*members="):
        import_file(source, fast_folder / "t.arr")
    with h5py.File(source, "r+") as file:
        file["uns/link"] = h5py.ExternalLink("other.h5", "/")
    with pytest.raises(arraystore.UnsupportedError, match=r"'uns/link'.*another file"):
        import_file(source, fast_folder / "t.arr")


def test_zarr_records_in_the_newer_spelling_and_pickles(fast_folder):
    adata = anndata.AnnData(np.eye(2), uns={"r": np.array([(1.5, 2)], [("a", "f4"), ("b", "i2")])})
    export_file(stored(fast_folder / "s.arr", adata), source := fast_folder / "a.zarr")
    node = json.loads((file := source / "uns/r/zarr.json").read_text())
    fields = [{"name": "a", "data_type": "float32"}, {"name": "b", "data_type": "int16"}]
    node["data_type"] = {"name": "struct", "configuration": {"fields": fields}}
    file.write_text(json.dumps(node | {"fill_value": {"a": "NaN", "b": 0}}))
    assert_same(import_file(source, fast_folder / "t.arr").to_anndata(), adata)
    export_file(arraystore.Store(fast_folder / "t.arr"), source, zarr_format=2, overwrite=True)
    node = json.loads((file := source / "X/.zarray").read_text())
    file.write_text(json.dumps(node | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(arraystore.UnsupportedError, match="'X' holds pickled"):
        import_file(source, fast_folder / "u.arr")


def test_frames_from_before_version_0_7(fast_folder):
    with h5py.File(source := fast_folder / "old.h5ad", "w") as file:
        file["X"], file["uns/kind_categories"] = np.eye(2), np.array([b"u", b"v"])
        file["obs"] = np.array([(b"a", 1), (b"b", 0)], [("index", "S1"), ("kind", "i1")])
        file["var"] = np.array([(b"x",), (b"y",)], [("index", "S1")])
    found = import_file(source, fast_folder / "s.arr").to_anndata()
    with warnings.catch_warnings(action="ignore"):
        assert_same(found, anndata.read_h5ad(source))


def tenx_group(group, X, barcodes, **features):
    for key in ("data", "indices", "indptr"):
        group[key] = getattr(X, key)
    group["shape"], group["barcodes"] = X.shape[::-1], np.array(barcodes, "S")
    for key, texts in features.items():
        group[key.replace("__", "/")] = np.array(texts, "S")


def test_10x_files(fast_folder):
    human, mouse = counts((3, 2), 1, "i4"), counts((2, 3), 2, "i4")
    with h5py.File(two := fast_folder / "v2.h5", "w") as file:
        tenx_group(file.create_group("hg"), human, [*"ABC"], genes=["E1", "E2"], gene_names=[*"ab"])
        tenx_group(file.create_group("mm"), mouse, [*"DA"], genes=["M1", "M2", "M3"], gene_names=[*"xyz"])
    found = import_file(two, fast_folder / "a").to_anndata()
    assert (found.obs_names.tolist(), found.var_names.tolist()) == ([*"ABCD"], [*"abxyz"])
    assert (
        found.var.to_dict("list")["genome"] == ["hg"] * 2 + ["mm"] * 3
        and found.X.sum() == human.sum() + mouse.sum()
    )
    assert_same(found[[*"DA"], [*"xyz"]].X, mouse)
    assert_same(import_file(two, fast_folder / "b", genome="hg").to_anndata().X, human)

    with h5py.File(three := fast_folder / "v3.h5", "w") as file:
        about = {"name": [*"xyz"], "id": [*"123"], "feature_type": ["Gene"] * 3, "genome": ["hg", "mm", "hg"]}
        tenx_group(
            file.create_group("matrix"), mouse, [*"DA"], **{f"features__{k}": v for k, v in about.items()}
        )
    found = import_file(three, fast_folder / "c", genome="hg").to_anndata()
    assert found.var.to_dict("list") == {
        "gene_ids": [*"13"],
        "feature_types": ["Gene"] * 2,
        "genome": ["hg"] * 2,
    }
    assert found.var.columns.tolist() == ["gene_ids", "feature_types", "genome"]
    assert_same(found.X, mouse[:, [0, 2]])
    with pytest.raises(arraystore.NotFoundError, match="'hg', 'mm'"):
        import_file(three, fast_folder / "d", genome="rat")


@pytest.mark.parametrize("genes", ["genes.tsv", "features.tsv.gz"])
def test_10x_folders(fast_folder, genes):
    (folder := fast_folder / "sample").mkdir()
    X, end = counts((4, 3), 3, "i8"), ".gz" * genes.endswith(".gz")
    opener = gzip.open if end else open
    with opener(folder / f"GSM1_matrix.mtx{end}", "wb") as file:
        io.mmwrite(file, X.T)
    for name, text in ((genes, "E1\tNA\nE2\tb\nE3\tb\n"), (f"barcodes.tsv{end}", "A\nB\nC\n1\n")):
        with opener(folder / f"GSM1_{name}", "wt") as file:
            file.write(text)
    var = pd.DataFrame({"gene_ids": ["E1", "E2", "E3"]}, ["NA", "b", "b-1"])
    assert_same(
        import_file(folder, fast_folder / "a").to_anndata(),
        anndata.AnnData(X, pd.DataFrame(index=[*"ABC1"]), var),
    )
    for text, words in (("E1\ta\n", r"has 1 lines.*needs 3"), ("E1,a\nE2,b\nE3,c\n", "with tabs")):
        with opener(folder / f"GSM1_{genes}", "wt") as file:
            file.write(text)
        with pytest.raises(arraystore.InvalidError, match=words):
            import_file(folder, fast_folder / "b")
