"""Stores that release 1.0 wrote must always open. If one of these fails, mend the product, never the fixtures."""

import ast
import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import arraystore
from arraystore.layouts.registry import LAYOUTS
from arraystore.layouts.trees.keyspace import BUILT_IN
from arraystore.model.lossy import FORMATS
from arraystore.model.schema import ORDERS
from arraystore.storage.codecs import COMPRESSORS
from arraystore.tiles.registry import NAMES
from tests.format import reader
from tests.format.reader import columns
from tests.format.reader.cursor import Cursor

HERE = Path(__file__).parent
V1 = HERE / "fixtures" / "v1"
DIGEST = "48ed9be488170376584516e6d0ca62e638723938e5e7faa842d73b18df6aaf46"
EXPECTED = json.loads((V1 / "expected.json").read_text())

each_store = pytest.mark.parametrize("name", EXPECTED)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v1")
    with tarfile.open(V1 / "stores.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def saved():
    with np.load(V1 / "expected.npz") as archive:
        return {key: archive[key].tobytes() for key in archive}


def states(name):
    """What each version holds, by number or tag."""
    return {int(number): state for number, state in EXPECTED[name]["versions"].items()} | EXPECTED[name][
        "tags"
    ]


def newest(name):
    return states(name)[EXPECTED[name]["history"][-1][0]]


def same_json(a, b):
    """`==` would take 0.0 for -0.0, and 1 for true."""
    return json.dumps(a, sort_keys=True) == json.dumps(b, sort_keys=True)


def contents(x, whole=True):
    """The bytes of the coordinates, or None, and of the values."""
    if not whole:
        entries = x[...].tocoo()
        order = np.lexsort(entries.coords[::-1])
        return np.array(entries.coords, "i8")[:, order].tobytes(), entries.data[order].tobytes()
    values = x[...]
    return None, (values.toarray() if x.sparse else np.asarray(values)).tobytes()


def read_alone(folder, version, name, whole):
    """The same by the independent reader."""
    if whole:
        return None, reader.read_dense(folder, version, name).tobytes()
    return tuple(part.tobytes() for part in reader.read_cells(folder, version, name))


def wanted(array, saved):
    return saved.get(array.get("coords")), saved[array["values"]]


def check_state(store, state, saved):
    assert (store.version, set(store)) == (state["version"], set(state["arrays"]))
    assert same_json(store.attrs.asdict(), state["attrs"])
    for name, array in state["arrays"].items():
        x = store[name]
        assert (x.dtype.name, list(x.shape), x.sparse) == (array["dtype"], array["shape"], "sparse" in array)
        assert same_json(x.attrs.asdict(), array.get("attrs", {}))
        assert contents(x, "coords" not in array) == wanted(array, saved), name
        if "at 5 bits" in array:
            assert x.at_precision(5)[...].tobytes() == saved[array["at 5 bits"]]


def test_the_fixtures_are_those_that_were_released():
    files = sorted(V1.iterdir())
    assert [file.name for file in files] == ["expected.json", "expected.npz", "stores.tar.xz"]
    assert hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest() == DIGEST


@each_store
def test_the_product_reads_every_bit(stores, saved, name):
    path, expected = stores / name, EXPECTED[name]
    for version, state in states(name).items():
        with arraystore.Store(path, version=version) as store:
            check_state(store, state, saved)
    with arraystore.Store(path) as store:
        assert store.version == newest(name)["version"]
        listed = [[info.version, info.operation] for info in store.history()]
        assert [each for each in listed if each[0] >= expected["history"][0][0]] == expected["history"]
        assert store.tags == {tag: state["version"] for tag, state in expected["tags"].items()}
        assert store.verify().versions == len(expected["history"])
    for number in range(expected["history"][0][0]):
        with pytest.raises(arraystore.VersionExpiredError):
            arraystore.Store(path, version=number)


@each_store
def test_the_independent_reader_reads_every_bit(stores, saved, name):
    folder, expected = reader.Folder(stores / name), EXPECTED[name]
    versions = folder.versions() | folder.tags()
    assert [number for number, version in versions.items() if not version] == expected[
        "tombstones"
    ] + expected["lost"]
    assert list(folder.tags("retired")) == expected["retired"]
    assert (folder.newest()["keep"], folder.newest()["floor"]) == (expected["keep"], expected["floor"])
    for key, state in states(name).items():
        version = versions[key]
        records = version["body"].get("arrays", {})
        assert (version["number"], set(records)) == (state["version"], set(state["arrays"]))
        assert same_json(version["body"].get("attrs", {}), state["attrs"])
        for each, array in state["arrays"].items():
            assert same_json(records[each]["attrs"], array.get("attrs", {}))
            assert (records[each]["dtype"], records[each]["shape"]) == (array["dtype"], array["shape"])
            assert read_alone(folder, version, each, "coords" not in array) == wanted(array, saved), each
            if "at 5 bits" in array:
                assert reader.read_dense(folder, version, each, 5).tobytes() == saved[array["at 5 bits"]]


def edit_sparse(x, array, saved):
    coords = np.frombuffer(saved[array["coords"]], "i8").reshape(x.ndim, -1)
    values = np.frombuffer(saved[array["values"]], x.dtype).copy()
    x[tuple(coords[:, 3])] = values[3] = 4
    x.resize((x.shape[0] + 1, *x.shape[1:]))
    corner = np.array(x.shape) - 1
    x[tuple(corner)] = 5
    return np.column_stack([coords, corner]).tobytes(), np.append(values, x.dtype.type(5)).tobytes()


def edit(x, array, saved):
    """Write and append values that the array has, which no rounding changes. Give what it should then hold."""
    if "coords" in array:
        return edit_sparse(x, array, saved)
    model = np.frombuffer(saved[array["values"]], getattr(ml_dtypes, array["dtype"], array["dtype"]))
    model = model.reshape(array["shape"]).copy()
    if not model.ndim:
        x[...] = model[...] = 4
    elif len(model):
        x[-1] = model[-1] = model[1]
        x.append(model[:2])
        model = np.concatenate([model, model[:2]])
    else:
        x.append(model := np.ones((2, *x.shape[1:]), x.dtype))
    return None, model.tobytes()


@each_store
def test_a_copy_can_be_written_compacted_and_vacuumed(stores, saved, fast_path, name):
    arrays = newest(name)["arrays"]
    with arraystore.Store(shutil.copytree(stores / name, fast_path), mode="r+") as store:
        with store.transaction():
            after = {each: edit(store[each], array, saved) for each, array in arrays.items()}
            store.save("new", np.arange(3))
        store.compact()
        store.vacuum(keep=1)
        assert [info.version for info in store.history() if not info.tags] == [store.version]
        arraystore.clear_cache()
        folder = reader.Folder(fast_path)  # what this release writes must follow the page too
        version = folder.newest()
        for each, array in arrays.items():
            whole = "coords" not in array
            assert contents(store[each], whole) == after[each] == read_alone(folder, version, each, whole), (
                each
            )
    for tag, state in EXPECTED[name]["tags"].items():
        with arraystore.Store(fast_path, version=tag) as store:
            check_state(store, state, saved)


def files_in(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file() and file.name != "HEAD"}


@each_store
def test_the_next_commit_is_format_2_and_rewrites_nothing(stores, saved, fast_path, name):
    folder, state = reader.Folder(shutil.copytree(stores / name, fast_path)), newest(name)
    before = files_in(fast_path)
    with arraystore.Store(fast_path, mode="r+") as store:
        store.tag("old")
        store.attrs["upgraded"] = True
        store.tag("new")
        check_state(
            store,
            state | {"version": state["version"] + 1, "attrs": state["attrs"] | {"upgraded": True}},
            saved,
        )
        store.verify()
    after = files_in(fast_path)
    assert all(after[file] == data for file, data in before.items() if file in after)
    new = [data for file, data in after.items() if file.parent.name == "segments" and file not in before]
    assert all(b'{"height":' in data or b'{"attrs":' in data for data in new) and len(new) < 2  # the catalog
    *older, last = (version["format"] for version in folder.versions().values() if version)
    assert (set(older), last) == ({1}, 2)
    assert (folder.tags()["old"]["format"], folder.tags()["new"]["format"]) == (1, 2)
    for each, array in state["arrays"].items():
        assert read_alone(folder, folder.newest(), each, "coords" not in array) == wanted(array, saved), each


def test_restoring_a_format_1_version_does_not_lower_the_format(stores, saved, fast_path):
    with arraystore.Store(shutil.copytree(stores / "history", fast_path), mode="r+") as store:
        store["a"][0] = 7
        store.restore(1)
        check_state(store, states("history")[1] | {"version": store.version}, saved)
    assert reader.Folder(fast_path).newest()["format"] == 2


@pytest.fixture(scope="module")
def census(stores):
    """Each array's record and tiles, and the codecs of all their blocks."""
    arrays, codecs = [], set()
    for folder in (reader.Folder(stores / name) for name in EXPECTED):
        version = folder.newest()
        for name, record in version["body"].get("arrays", {}).items():
            arrays.append((record, reader.tiles_of(folder, version, name)))
        codecs |= folder.codecs
    return arrays, codecs


def test_every_layout_order_and_dtype_has_a_fixture(census):
    stored = [(record, tiles) for record, tiles in census[0] if tiles]
    records = [record for record, _ in stored]
    assert {(r["layout"]["name"], r["sparse"]) for r in records} == {(n, s) for n in LAYOUTS for s in (0, 1)}
    assert {r["layout"]["name"] for r, tiles in stored if max(depth for *_, depth in tiles) > 2} == set(
        LAYOUTS
    )
    for tree in "btree", "labtree":
        used = {r["layout"]["linearization"] for r in records if r["layout"]["name"] == tree}
        assert used == {None, *BUILT_IN}
    assert {r["order"] for r in records if r["layout"]["name"] == "fragments"} == set(ORDERS)
    assert {len(r["shape"]) for r in records} == set(range(5))
    assert {r["lossy"]["format"] for r in records if "lossy" in r} == set(FORMATS)
    dtypes = {reader.arrays.dtype_of(r) for r in records}
    assert {dtype.kind for dtype in dtypes} == set("biufcmMV")
    assert {dtype.itemsize for dtype in dtypes} == {1, 2, 4, 8, 16}
    kinds = {(r["layout"]["name"], tile.sparse) for r, tiles in stored for tile, *_ in tiles}
    assert kinds == {(n, s) for n in LAYOUTS for s in (0, 1)} - {("btree", 0)}


def test_every_encoding_and_codec_has_a_fixture(census):
    tiles = [tile for _, tiles in census[0] for tile, *_ in tiles]
    assert {tile.encoding for tile in tiles} == {
        id for id, name in NAMES.items() if name != "scaled"
    }  # format 1 lacks it

    def of(*names):
        return [tile for tile in tiles if NAMES[tile.encoding] in names]

    paged = {NAMES[tile.encoding] for tile in tiles if len(tile.pages) > 1}
    assert paged >= {"plain", "frame", "columns", "dictionary", "packed", "delta", "toc", "shared-exponent"}
    assert paged >= {"coo", "csr", "alto", "hicoo"}
    assert any(tile.sizes[3] < tile.sizes[1] for tile in of("plain")), "pages of part of a row"
    assert {tile.meta[1] for tile in of("frame")} == {0, 1, 2, 4}
    assert {len(tile.meta) > 8 + 256 * tile.raw.itemsize for tile in of("dictionary")} == {False, True}
    assert {len(tile.meta) > 256 * tile.raw.itemsize for tile in of("csr-vi")} == {False, True}
    assert {bool(tile.meta) for tile in of("csc")} == {False, True}
    assert {tile.pages[0][4] for tile in of("csr")} == {1, 2, 4}, "gap widths"
    assert {bool(tile.pages[0][6]) for tile in of("coo")} == {False, True}, "steps"
    assert {len(tile.meta) > 64 for tile in of("alto")} == {False, True}
    assert {tile.meta[1] for tile in of("quantized", "minifloat", "shared-exponent")} == {0, 1}, "marks"
    assert {len(tile.pages) > 34 for tile in of("bitplanes")} == {False, True}

    groups = [group for tile in of("columns") for group in columns.groups_of(Cursor(tile.meta))[2]]
    widths = {form: {group.width for group in groups if group.form == form} for form in range(7)}
    assert {group.form for group in groups} == set(widths)
    assert widths[columns.DDC] == widths[columns.EXCEPTIONS] == widths[columns.RUNS] == {1, 2}
    assert widths[columns.FRAME] == {1, 2, 3}
    assert {group.offset_width for group in groups} == {0, 1, 2}

    numbers = [number for number, *_ in COMPRESSORS.values()]
    assert {codec & 0xFF for codec in census[1]} == {0, *(n | f for n in numbers for f in (0, 16, 32, 48))}


def test_the_reader_is_independent():
    imported = set()
    for file in (HERE / "reader").glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    standard = {"base64", "copy", "itertools", "json", "math", "pathlib", "struct", "typing"}
    assert imported - standard == {"google_crc32c", "ml_dtypes", "numcodecs", "numpy"}
