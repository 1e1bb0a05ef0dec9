"""Reading exports with the formats' own libraries."""

import h5py
import lmdb
import numpy as np
import tiledb
import zarr

SUFFIXES = [".npy", ".npz", ".zarr", ".h5", ".tiledb", ".lmdb"]


def read_with_peer(path, like):
    """The only array of an export. LMDB has just bytes, so it takes its dtype and shape from `like`."""
    path = path.absolute()
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".npz":
        with np.load(path) as file:
            return file["data"]
    if path.suffix == ".zarr":
        return np.asarray(zarr.open_array(path, mode="r")[...])
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return file["data"][...]
    if path.suffix == ".tiledb":
        with tiledb.open(str(path)) as array:
            return array[...]
    with lmdb.open(str(path), readonly=True, lock=False) as env, env.begin() as txn:
        items = list(txn.cursor())
    assert [key for key, _ in items] == [i.to_bytes(8, "big") for i in range((like.shape or (1,))[0])]
    return np.frombuffer(b"".join(value for _, value in items), like.dtype).reshape(like.shape)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    expected = expected.astype(expected.dtype.newbyteorder("=")) if expected.dtype.kind != "V" else expected
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def random_bits(shape, dtype):
    """Any bit pattern, so NaNs with payloads too."""
    dtype, size = np.dtype(dtype), int(np.prod(shape))
    raw = np.random.default_rng(0).integers(
        0, 2 if dtype.kind == "b" else 256, size * dtype.itemsize, np.uint8
    )
    return raw.view(dtype).reshape(shape)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
