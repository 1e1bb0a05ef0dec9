import ml_dtypes
import numpy as np
import pytest

import arraystore
from arraystore import InvalidError, UnsupportedError
from tests import internals
from tests.read.memory_array import Sliceable

ML_FLOATS = [getattr(ml_dtypes, name) for name in dir(ml_dtypes) if name.startswith(("float", "bfloat"))]


@pytest.mark.parametrize("dtype", [*"?bBhHiIqQefdFD", "M8[ns]", "m8[5s]", *ML_FLOATS])
def test_names_round_trip(fast_path, dtype):
    store = arraystore.Store(fast_path, "a")
    store.create("zeros", 1, np.dtype(dtype).newbyteorder(">"))
    store.create("ones", 1, dtype, fill_value=1)
    zeros, ones = (arraystore.open(fast_path, name=name) for name in ("zeros", "ones"))
    assert zeros.dtype == ones.dtype == np.dtype(dtype)
    assert zeros[:].tobytes() == bytes(np.dtype(dtype).itemsize)
    assert ones[:].tobytes() == np.array(1).astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", ["O", "S1", "V2", "g", "G", "M8", "m8", "i4,i4", "2f4", "no", "int4"])
def test_other_dtypes_are_refused(fast_path, dtype):
    with pytest.raises(UnsupportedError, match="float32"):
        arraystore.create(fast_path, 1, dtype)
    with pytest.raises(UnsupportedError, match="float32"):
        internals.find("parse_stored_dtype")(dtype)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *[(value, "u1") for value in (1.5, 300, -1, np.nan, np.inf, 1j, "1", 2**70, np.timedelta64(1, "s"))],
        *[(value, "f4") for value in (1e300, 1 + 1j, 10**400, "x")],
        *[(value, "i8") for value in (2.0**63, 2**63)],
        *[(value, "M8[s]") for value in (np.datetime64(1, "ms"), "2020-01-01T00:00:00.5", "soon", 1.5)],
        (np.datetime64("9999-01-01"), "M8[ns]"),
        (2, "?"),
        (70_000, "f2"),
        (1e300j, "c8"),
        (np.inf, ml_dtypes.float8_e4m3fn),
        (100, ml_dtypes.float4_e2m1fn),
        (np.nan, ml_dtypes.float4_e2m1fn),
    ],
)
def test_changed_values_are_refused(fast_path, value, dtype):
    with pytest.raises(InvalidError):
        arraystore.save(fast_path, [value], dtype=dtype)
    with pytest.raises(InvalidError, match="fill_value"):
        arraystore.create(fast_path, 1, dtype, fill_value=value)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0.0, 255.0], "u1"),
        ([2**53 + 1, 1.0], "i8"),
        ([2**64 - 1, 0], "u8"),
        ([0.1, -0.0, 1e-300, np.inf, np.nan, 2**70], "f4"),
        ([0.1, np.inf, np.nan], ml_dtypes.bfloat16),
        ([0, 1], "?"),
        (["2020-01-01", "NaT"], "M8[s]"),
        (np.array([2000, "NaT"], "m8[ms]"), "m8[s]"),
    ],
)
def test_kept_values_are_numpys(fast_path, values, dtype):
    expected = np.array(values, dtype)
    x = arraystore.create(fast_path, 0, dtype)
    x.append(values)
    assert x[:].tobytes() == expected.tobytes()
    filled = arraystore.create(fast_path, 1, dtype, name="filled", fill_value=values[0])
    assert filled[:].tobytes() == expected[:1].tobytes()


def test_large_values_are_checked_by_parts(fast_path):
    values = np.arange(10_000) % 256 + 0j
    assert arraystore.save(fast_path, Sliceable(values), dtype="u1")[254:256].tolist() == [254, 255]
    values[-1] = 256
    with pytest.raises(InvalidError, match="256"):
        arraystore.save(fast_path, Sliceable(values), name="more", dtype="u1")
