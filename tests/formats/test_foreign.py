"""Files as the formats' own libraries write them."""

import os

import h5py
import lmdb
import numcodecs
import numpy as np
import pytest
import tiledb
import zarr

import arraystore
from arraystore import ConflictError, InvalidError, UnsupportedError, import_file
from tests.formats.peers import assert_same_bits, random_bits

MATRIX = random_bits((300, 70), "f8")


def imported(source, **options):
    with import_file(source, source.parent / "out.arr", overwrite=True, **options) as store:
        return {name: store[name][...] for name in store}


def assert_refused(source, error, match, **options):
    before = os.listdir(source.parent)
    with pytest.raises(error, match=match):
        import_file(source, source.parent / "refused.arr", **options)
    assert os.listdir(source.parent) == before


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2, "dtype": ">f8", "order": "F", "fill_value": None},
        {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"shards": (128, 32)},
        {
            "serializer": zarr.codecs.BytesCodec(endian="big"),
            "filters": zarr.codecs.TransposeCodec(order=(1, 0)),
        },
    ],
    ids=["big-fortran", "nested-keys", "sharded", "big-transposed"],
)
@pytest.mark.parametrize("tile", [None, (7, 70), (300, 3)])
def test_zarr_arrays(fast_folder, options, tile):
    source = fast_folder / "no-suffix"
    zarr.create_array(source, shape=MATRIX.shape, chunks=(64, 16), **{"dtype": "f8"} | options)[...] = MATRIX
    assert_same_bits(imported(source, tile=tile)["data"], MATRIX)


@pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_groups(fast_path, version):
    root = zarr.open_group(
        source := fast_path.with_suffix(".zarr"), zarr_format=version, attributes={"by": "me"}
    )
    inner = root.create_group("a", attributes={"lost": 1})
    inner.create_array(
        "b/x", shape=(9,), dtype="i4", chunks=(2,), fill_value=7, attributes={"k": [1], "nan": np.nan}
    )[:2] = 1
    root.create_array("names", shape=(2,), dtype="S2")
    with pytest.warns(UserWarning):
        assert_refused(source, UnsupportedError, "'names' in .*--member.*'a/b/x'")
    with pytest.warns(UserWarning) as caught, import_file(source, fast_path, members="a/b/x") as store:
        x = store["a/b/x"]
        assert (x[:4].tolist(), x.fill_value, dict(x.attrs), store.attrs["by"]) == (
            [1, 1, 7, 7],
            7,
            {"k": [1]},
            "me",
        )
    assert ["'nan'" in str(caught[0].message), "'lost'" in str(caught[1].message)] == [True, True]


def test_zarr_refusals(fast_folder):
    source = fast_folder / "in.zarr"
    source.mkdir()
    assert_refused(source, InvalidError, "not a Zarr")
    zarr.create_array(source, data=MATRIX, chunks=(100, 70), overwrite=True)
    (source / "c" / "2" / "0").write_bytes(b"damaged")
    assert_refused(source, InvalidError, "cannot read 'data' in")
    assert_refused(source, UnsupportedError, "'row_shape' does not apply", row_shape=(1,))
    zarr.create_array(
        source, shape=(3,), dtype="i4", zarr_format=2, compressors=numcodecs.Pickle(), overwrite=True
    )
    assert_refused(source, arraystore.Error, "pickle")


def test_hdf5(fast_path):
    arrays = {
        "g/big": MATRIX.astype(">f8"),
        "g/h/zipped": MATRIX,
        "scalar": np.float32(2),
        "empty": np.zeros((0, 3)),
    }
    with h5py.File(source := fast_path.with_suffix(".hdf5"), "w") as file:
        for name, data in arrays.items():
            file.create_dataset(
                name, data=data, **({"chunks": (50, 8), "compression": "gzip"} if "zip" in name else {})
            )
        file["names"] = ["a", "b"]
        file["outside"] = h5py.ExternalLink("missing.h5", "/x")
        file["g/big"].attrs.update(
            fixed=np.bytes_(b"m"), grid=np.eye(2), half=np.float16(1), z=1j, link=file["g"].ref
        )
    with pytest.warns(UserWarning):
        assert_refused(source, UnsupportedError, "'names' in .* holds strings.*--member")
    with pytest.warns(UserWarning) as caught, import_file(source, fast_path, members=list(arrays)) as store:
        for name, data in arrays.items():
            assert_same_bits(store[name][...], data)
        assert store["g/big"].attrs.asdict() == {"fixed": "m", "grid": [[1, 0], [0, 1]], "half": 1}
    assert [str(each.message).split()[2] for each in caught] == ["'link'", "'z'"]
    source.write_bytes(source.read_bytes()[:5000])
    assert_refused(source, InvalidError, "cannot read")


def test_every_hard_link_to_an_hdf5_group_is_followed_but_for_loops(fast_folder):
    with h5py.File(source := fast_folder / "in.h5", "w") as file:
        file["runs/7/x"] = MATRIX
        file["best"], file["runs/7/up"], file["runs/7/y"] = file["runs/7"], file["/"], file["runs/7/x"]
    arrays = imported(source)
    assert sorted(arrays) == ["best/x", "best/y", "runs/7/x", "runs/7/y"]
    assert_same_bits(arrays["runs/7/y"], MATRIX)


def create_tiledb(source, dims, attrs, **options):
    domain = tiledb.Domain(
        *(tiledb.Dim(f"d{i}", domain=d, tile=t, dtype=k) for i, (d, t, k) in enumerate(dims))
    )
    tiledb.Array.create(str(source), tiledb.ArraySchema(domain=domain, attrs=attrs, **options))


@pytest.mark.parametrize("origin", [0, 1, -100])
@pytest.mark.parametrize("order", ["row-major", "col-major"])
def test_tiledb_attributes_and_origins(fast_path, origin, order):
    dims = [((origin, origin + 299), 64, "i4"), ((5, 74), 16, "i4")]
    attrs = [tiledb.Attr("a", dtype="f8"), tiledb.Attr("b", dtype="i2"), tiledb.Attr("s", dtype="S2")]
    create_tiledb(source := fast_path.with_suffix(".tdb"), dims, attrs, cell_order=order, tile_order=order)
    values = {"a": MATRIX, "b": random_bits(MATRIX.shape, "i2"), "s": np.full(MATRIX.shape, b"ab")}
    with tiledb.open(str(source), "w") as array:
        array[:] = values
        array.meta.update(unit="m", grid=np.eye(2))
    assert_refused(source, UnsupportedError, "'s' in .*--member")
    with import_file(source, fast_path, members=["a", "b"], tile=(1, 70)) as store:
        for name in store:
            assert_same_bits(store[name][...], values[name])
        assert store["b"].attrs.asdict() == {
            "unit": "m",
            "grid": [[1, 0], [0, 1]],
            "tiledb_origin": [origin, 5],
        }


def test_tiledb_domains_that_are_mostly_unwritten(fast_path):
    dims = [((0, 2**40), 10, "u8"), ((0, 3), 4, "u8")]
    create_tiledb(source := fast_path.with_suffix(".tdb"), dims, [tiledb.Attr("a", dtype="i4", fill=9)])
    with import_file(source, fast_path, name="blank") as store:
        assert store["blank"][5, 2] == 9
    with tiledb.open(str(source), "w") as array:
        array[15:17, 1:3] = np.eye(2, dtype="i4")
    with import_file(source, fast_path) as store:
        assert (len(store["a"]), store["a"][14:17].tolist()) == (
            2**40 + 1,
            [[9] * 4, [9, 1, 0, 9], [9, 0, 1, 9]],
        )


@pytest.mark.parametrize("sparse", [False, True])
def test_the_current_domain_of_tiledb_gives_the_shape(fast_path, sparse):
    domain = tiledb.Domain(*(tiledb.Dim(name, (0, 2**40), 4, dtype="i8") for name in "rc"))
    schema = tiledb.ArraySchema(domain=domain, attrs=[tiledb.Attr("a", "i4", fill=0)], sparse=sparse)
    box, current = tiledb.NDRectangle(schema.ctx, domain), tiledb.CurrentDomain(schema.ctx)
    box.set_range(0, 0, 4)
    box.set_range(1, 10, 12)
    current.set_ndrectangle(box)
    schema.set_current_domain(current)
    tiledb.Array.create(str(source := fast_path.with_suffix(".tdb")), schema)
    with tiledb.open(str(source), "w") as array:
        array[([1], [11]) if sparse else np.s_[1:2, 11:12]] = np.array([9], "i4")
    x, expected = import_file(source, fast_path)["a"], np.zeros((5, 3), "i4")
    expected[1, 1] = 9
    assert_same_bits(x[...].toarray() if sparse else x[...], expected)
    assert x.attrs["tiledb_origin"] == [0, 10]


def test_tiledb_dates_as_coordinates(fast_folder):
    days = (np.datetime64("2020-01-01"), np.datetime64("2020-01-10"))
    create_tiledb(
        source := fast_folder / "in.tdb", [(days, np.timedelta64(4, "D"), "M8[D]")], [tiledb.Attr("a", "i8")]
    )
    with tiledb.open(str(source), "w") as array:
        array[days[0] : days[1]] = np.arange(10)
    assert_same_bits(imported(source)["a"], np.arange(10))


def test_tiledb_refusals(fast_folder):
    create_tiledb(fast_folder / "a.tdb", [((0, 3), 2, "f8")], [tiledb.Attr("a", "i4")], sparse=True)
    assert_refused(fast_folder / "a.tdb", UnsupportedError, "must be integers")
    create_tiledb(fast_folder / "b.tdb", [((0, 3), 4, "i4")], [tiledb.Attr("a", "i4", nullable=True)])
    assert_refused(fast_folder / "b.tdb", UnsupportedError, "nullable")


def write_lmdb(path, items, database=None, subdir=True, **flags):
    with lmdb.open(str(path), map_size=1 << 26, max_dbs=2, subdir=subdir) as env:
        db = database and env.open_db(database, **flags)
        with env.begin(write=True, db=db) as txn:
            txn.cursor().putmulti(items)
    return path


TALL = random_bits((1100, 8, 9), ">f8")
KEYS = {
    "big-endian": (lambda i: (i + 5).to_bytes(4, "big"), None),
    "padded": (lambda i: b"%08d_cat" % (3 * i), None),
    "decimal": (lambda i: b"image-%d" % (i + 1), "decimal"),
    "little-endian": (lambda i: i.to_bytes(8, "little"), "little"),
    "gaps": (lambda i: (7 * i).to_bytes(8, "big"), "bytes"),
}


@pytest.mark.parametrize("kind", KEYS)
def test_lmdb_key_orders(fast_folder, kind):
    key, order = KEYS[kind]
    source = write_lmdb(fast_folder / "train", [(key(i), row.tobytes()) for i, row in enumerate(TALL)])
    if order:
        assert_refused(source, InvalidError, "ambiguous.*key_order", dtype=">f8")
    for tile in (None, (1100, 1, 2)):
        assert_same_bits(
            imported(source, dtype=">f8", row_shape=(8, 9), key_order=order, tile=tile)["data"], TALL
        )


def test_lmdb_named_databases_in_one_file(fast_folder):
    source = fast_folder / "in.mdb"
    write_lmdb(
        source,
        [(i.to_bytes(8, "little"), bytes([i % 256])) for i in range(600)],
        b"y",
        False,
        integerkey=True,
    )
    write_lmdb(source, [(b"a", b"1"), (b"a", b"2")], b"twice", False, dupsort=True)
    assert_refused(source, UnsupportedError, "several values.*--member", dtype="u1")
    assert_same_bits(
        imported(source, members="y", dtype="u1", row_shape=())["y"], np.arange(600).astype("u1")
    )


def test_lmdb_refusals(fast_folder):
    source = write_lmdb(fast_folder / "in.lmdb", [(b"%d" % i, bytes(6000)) for i in (1, 2, 4)])
    assert_refused(source, InvalidError, "give dtype=")
    assert_refused(source, InvalidError, "row of shape", dtype="f4", row_shape=(3,))
    assert_refused(source, InvalidError, "rows are missing", dtype="f4", key_order="decimal")
    write_lmdb(source, [(b"5", bytes(6001))])
    assert_refused(source, InvalidError, "uneven.*b'5' has 6,001", dtype="f4")
    os.truncate(source / "data.mdb", 3 * os.sysconf("SC_PAGE_SIZE"))
    assert_refused(source, InvalidError, "truncated", dtype="f4")


def test_lmdb_written_to_meanwhile(fast_folder):
    source = write_lmdb(fast_folder / "in.lmdb", [(b"%05d" % i, row.tobytes()) for i, row in enumerate(TALL)])
    arraystore.configure(threads=1)

    def change(done, total):
        if done:
            write_lmdb(source, [(b"00000", bytes(576))])

    assert_refused(source, ConflictError, "during the import", dtype="f8", tile=(512, 72), progress=change)
