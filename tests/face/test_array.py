import copy
import operator
import pickle
from collections import deque

import ml_dtypes
import numpy as np
import pytest

import arraystore
from tests.model import assert_bits, random_values

DTYPES = [
    *map(np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")),
    *map(np.dtype, ("f2", "f4", "f8", "c8", "c16", "M8[ns]", "M8[D]", "m8[15s]")),
    *map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)),
]
DATA = np.arange(12.0).reshape(4, 3)


@pytest.fixture
def x(fast_path, layout):
    return arraystore.save(fast_path, DATA, layout=layout)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("order", ["row", "column", "z"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(fast_path, layout, dtype, order):
    rng = np.random.default_rng(0)
    model = np.concatenate([random_values(rng, (20, 50), dtype) for _ in range(8)])
    fill = np.ones((), dtype)[()]
    x = arraystore.save(fast_path, model, layout=layout, order=order, tile=(20, 50), fill_value=fill)
    x[[1, 99], [2, 3]] = model[[1, 99], [2, 3]] = model[-1, :2].copy()
    with x.transaction():
        for i in range(0, 160, 10):
            x[i, 7] = model[i, 7] = model[i, 8]
        x.append(model[:2])
    x.resize((163, 50))
    model = np.concatenate([model, model[:2], np.full((1, 50), fill)])
    for _ in range(2):
        x = arraystore.open(fast_path, "r+")
        for key in (Ellipsis, (99, 3), (99, 3), (162, 0), [150, 3]):
            assert_bits(x[key], model[key])
        x.compact()


@pytest.mark.parametrize("dtype", [object, "S3", "i4,f4"])
def test_other_dtypes_are_refused(path, dtype):
    with pytest.raises(arraystore.UnsupportedError):
        arraystore.create(path, 3, dtype)
    assert not path.exists()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("order", ["row", "column", "z"])
@pytest.mark.parametrize("shape", [(3, 2, 4, 3, 2), (2,) * 10, (2, *(1,) * 29, 3, 2)], ids=len)
def test_high_ranks(fast_path, layout, order, shape):
    model = np.random.default_rng(0).random(shape)
    x = arraystore.save(fast_path, model, layout=layout, order=order)
    small = model < 0.2
    for a in (x, model):
        a[1, ..., ::-1] = [1, 2]
        a[small] = 5
        a[(0,) * len(shape)] = 6
    with x.transaction():
        x[0, ..., 1] = model[0, ..., 1] = 7
        assert_bits(x[...], model)
    assert_bits(x[[1, 0], ..., 1], model[[1, 0], ..., 1])
    x.compact()
    assert_bits(arraystore.open(fast_path)[...], model)


def test_description(fast_path, layout):
    options = {"tile": (2, 3), "order": "z", "encoding": "plain", "codec": "lz4", "fill_value": 2}
    arraystore.save(fast_path, DATA, name="a", layout=layout, attrs={"unit": "m"}, **options)
    x = arraystore.open(fast_path)
    assert {name: getattr(x, name) for name in options} == options
    assert (x.shape, x.dtype, x.ndim, x.size, x.nbytes, len(x)) == ((4, 3), float, 2, 12, 96, 4)
    assert (x.name, x.layout, dict(x.attrs)) == ("a", layout, {"unit": "m"})
    assert all(part in repr(x) for part in ("'a'", "(4, 3)", "float64", layout, str(fast_path)))


def test_iteration_and_truth(x):
    assert_bits(np.array(list(x)), DATA)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x)
    scalar = arraystore.save(x.path, 2.5, name="scalar")
    assert scalar and scalar[()] == 2.5
    for function in (len, iter):
        with pytest.raises(TypeError):
            function(scalar)


def test_reads_are_fresh(x):
    x[...][:] = x[1][:] = np.asarray(x)[:] = -1
    assert_bits(x[...], DATA)


def test_a_stored_mask_or_index(x):
    mask = arraystore.save(x.path, DATA > 7, name="mask")
    rows = arraystore.save(x.path, [3, 0], name="rows")
    assert_bits(x[mask], DATA[DATA > 7])
    assert_bits(x[rows], DATA[[3, 0]])
    x[mask] = 0
    assert_bits(x[...], np.where(DATA > 7, 0, DATA))


def test_no_accidental_load(path):
    arraystore.configure(memory="1MiB")
    x = arraystore.create(path, (1000, 1000))
    for load in (np.asarray, np.array, np.fft.fft):
        with pytest.raises(arraystore.BudgetError, match=r"x\[\.\.\.\]"):
            load(x)
    assert x[...].shape == (1000, 1000)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor", "lt", "eq", "ne"]
)
def test_other_operators_are_lazy(path, name):
    data, function = np.arange(1, 7).reshape(2, 3), getattr(operator, name)
    x = arraystore.save(path, data)
    for operands, plain in (
        ((x, 2), (data, 2)),
        ((2, x), (2, data)),
        ((data, x), (data, data)),
        ((x, x), (data, data)),
    ):
        assert_bits(function(*operands).compute(), function(*plain))


def test_transposed_products(x):
    assert_bits(x.T @ np.ones(4), DATA.T @ np.ones(4))
    assert_bits(DATA @ x.T, DATA @ DATA.T)
    assert_bits(x @ x.T, DATA @ DATA.T)
    assert_bits(np.asarray(x.T), DATA.T)
    assert (x.T.shape, x.T.dtype) == ((3, 4), float)


def test_pickles_keep_their_version_and_mode(x):
    saved, reader = pickle.dumps(x), pickle.dumps(arraystore.open(x.path))
    x[0] = -1
    other = pickle.loads(saved)
    assert_bits(other[...], DATA)
    other[1] = -2
    assert other[:2, 0].tolist() == [-1, -2]
    assert_bits(copy.deepcopy(x)[...], x[...])
    with pytest.raises(arraystore.ReadOnlyError):
        pickle.loads(reader)[0] = 1
    x.vacuum(keep=1)
    with pytest.raises(arraystore.VersionExpiredError):
        pickle.loads(saved)[0]
    with x.transaction(), pytest.raises(arraystore.InvalidError, match="uncommitted"):
        x[0] = 1
        pickle.dumps(x)


WRITES = [
    lambda x: x.__setitem__((0, 0), 1),
    lambda x: x.oindex.__setitem__([0], 1),
    lambda x: x.append(DATA),
    lambda x: x.resize((1, 1)),
    lambda x: x.attrs.update(a=1),
    lambda x: x.transaction().__enter__(),
    lambda x: x.tag("a"),
    lambda x: x.restore(x.version),
    lambda x: x.compact(),
    lambda x: x.vacuum(keep=1),
]


def test_readers_cannot_write(x):
    for reader in (arraystore.open(x.path), arraystore.open(x.path, "r+", version=x.version)):
        for write in WRITES:
            with pytest.raises(arraystore.ReadOnlyError):
                write(reader)


def test_a_closed_handle_says_so(x):
    with x:
        x[0, 0]
    x.close()
    assert "closed" in repr(x)
    for use in (*WRITES, len, lambda x: x[0, 0], lambda x: x.stats(), lambda x: x.history()):
        with pytest.raises(arraystore.InvalidError, match="closed"):
            use(x)


@pytest.mark.parametrize(
    "key", [4, (0, 3), (0, -4), (0, 0, 0), [0, 9], 1.0, "a", [True], (2**70, 0)], ids=str
)
def test_bad_keys_are_index_errors(x, key):
    x[0, 0]
    with pytest.raises(IndexError):
        x[key]
    with x.transaction():
        x[0, 0] = 0
        with pytest.raises(IndexError):
            x[key] = 1
    assert_bits(x[...], DATA)


def test_a_refused_statement_changes_nothing(path, layout):
    x = arraystore.save(path, np.zeros((2, 2), "uint8"), layout=layout)
    version = x.version
    for error, write in [
        (ValueError, lambda: x.__setitem__(0, [1, 2, 3])),
        (OverflowError, lambda: x.__setitem__((0, 0), 300)),
        (arraystore.InvalidError, lambda: x.append([1, 2, 3])),
        (arraystore.InvalidError, lambda: x.append([[1, 2], [3, 300]])),
        (arraystore.InvalidError, lambda: x.append([0.5, 1])),
        (arraystore.ConflictError, lambda: x.append([1, 2], at=1)),
        (arraystore.InvalidError, lambda: x.resize(4)),
        (arraystore.InvalidError, lambda: x.resize((-1, 2))),
    ]:
        with pytest.raises(error):
            write()
        with x.transaction(), pytest.raises(error):
            write()
        assert x.version == version


@pytest.mark.parametrize(
    "options",
    [
        *({"tile": (2,)}, {"tile": (0, 1)}, {"tile": (2**20, 2**20)}, {"tile": (1.5, 1)}, {"order": "F"}),
        *({"layout": "heap"}, {"encoding": "zip"}, {"codec": "pickle"}, {"fill_value": "a"}, {"keep": 0}),
        *({"name": ""}, {"name": "a\nb"}, {"chunks": 3}, {"attrs": {"a": object()}}, {"dtype": "bool"}),
        *({"overwrite": "no"}, {"progress": True}, {"attrs": 5}),
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_options_leave_no_array(path, options):
    with pytest.raises(arraystore.Error):
        arraystore.save(path, DATA, **options)
    assert not path.exists() or not list(arraystore.Store(path))


@pytest.mark.heavy("btree")
@pytest.mark.slow
def test_saving_streams_within_the_budget(path, tmp_path, layout):
    arraystore.configure(memory="2MiB")
    data = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "int32", (3000, 500))
    data[:] = np.arange(500)
    calls = []
    x = arraystore.save(path, data, layout=layout, progress=lambda *call: calls.append(call))
    assert len(calls) > 10 and calls == sorted(calls) and calls[-1] == (data.nbytes, data.nbytes)
    y = arraystore.save(path, x, name="y", layout=layout, dtype="float32", tile=(100, 100))
    y.append(x)
    assert_bits(y[...], np.tile(np.arange(500, dtype="float32"), (6000, 1)))


def saved(path, values, dtype):
    return arraystore.save(path, values, dtype=dtype)[...]


def appended(path, values, dtype):
    x = arraystore.create(path, (0,), dtype)
    x.append(values)
    return x[...]


def streamed(path, values, dtype):
    return arraystore.save(path, [([0, 1], values)], shape=2, dtype=dtype)[...].toarray()


@pytest.mark.parametrize("write", [saved, appended, streamed])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([2**53 + 1, 1.0], "i8"),
        ((-(2**53) - 1, 1 + 0j), "i8"),
        ([np.int64(2**53 + 1), np.uint64(1)], "i8"),
        (deque([2**53 + 1, np.float32(1)]), "i8"),
        ([2**64 - 1, 0], "u8"),
        (range(2**63 - 1, 2**63 + 1), "u8"),
    ],
)
def test_large_integers_in_a_sequence_are_not_rounded(fast_path, write, values, dtype):
    assert write(fast_path, values, dtype).tolist() == [int(value.real) for value in values]


@pytest.mark.parametrize("write", [saved, appended, streamed])
@pytest.mark.parametrize("values", [[2**53 + 1, 0.5], [2**53 + 1, np.nan], [2**53 + 1, 1j], [2**63, 1.0]])
def test_a_sequence_with_large_integers_is_refused_if_a_value_would_change(fast_path, write, values):
    with pytest.raises(arraystore.InvalidError):
        write(fast_path, values, "i8")


def test_rows_of_different_dtypes_are_not_rounded(fast_path):
    rows = [np.array([2**53 + 1]), np.array([2.0])]
    assert saved(fast_path, rows, "i8").tolist() == [[2**53 + 1], [2]]
