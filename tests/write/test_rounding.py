"""Lossy arrays in a store: every way in rounds once, and nothing else does."""

import json

import numpy as np
import pytest
import scipy.sparse
from click.testing import CliRunner

import arraystore
from arraystore import ConflictError, InvalidError, Lossy, UnsupportedError
from tests import internals
from tests.cli.command import main
from tests.tiles.test_lossy import assert_within

DATA = (np.random.default_rng(0).normal(size=(1500, 70)) * np.linspace(0.5, 3, 70)).astype("f4")
STOCHASTIC = Lossy("int8", per="column", rounding="stochastic", seed=3, range=(-20, 20))
BITS = {
    "float16": 16,
    "float8_e5m2": 8,
    "int8": 8,
    Lossy("int4", per="column"): 4,
    Lossy("mantissa", bits=7): 16,
    Lossy("shared-exponent", bits=8, block=48): 8,
}


def bits_per_cell(x):
    return 8 * x.stats().encoded_bytes / x.size


@pytest.mark.sampled
@pytest.mark.parametrize("encoding", BITS, ids=str)
def test_updates_and_compaction_keep_the_values_and_the_size(fast_path, matrix_layout, encoding):
    layout = matrix_layout if isinstance(matrix_layout, str) else "atmatrix"
    data = DATA.copy()
    data[::50, 3], data[7, 7], data[8, 8] = np.nan, np.inf, -np.inf
    x = arraystore.save(fast_path, data, encoding=encoding, layout=layout)
    x[5, 5] = data[5, 5] = data[6, 5]
    x[100:103] = data[100:103] = data[200:203]
    x.append(data[:99])
    data = np.vstack([data, data[:99]])
    before = x[...]
    assert before.dtype == "f4"
    assert_within(before, data, x.error_bound, 48)
    x.compact()
    assert x[...].tobytes() == before.tobytes()
    if layout != "btree":  # its leaves list their keys, and have no dense form
        assert bits_per_cell(x) < BITS[encoding] + 1.2
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(x @ DATA[0], before.astype("f8") @ DATA[0], atol=1e-3)
        np.testing.assert_allclose(data[:, 0] @ x, data[:, 0].astype("f8") @ before, atol=1e-2)
    assert np.array_equal(x.max(axis=0), before.max(axis=0), equal_nan=True)


def test_every_way_in_rounds_alike(fast_path, layout):
    data = DATA[:200]
    with arraystore.Store(fast_path, "a") as store:
        expected = store.save("saved", data, encoding=STOCHASTIC, tile=(32, 16))[...]
        assert 0 < abs(expected - data).max() <= store["saved"].error_bound.absolute
        plain = store.save("plain", data)
        for name, source in [("copy", plain), ("expression", plain + 0), ("wider", data.astype("f8"))]:
            assert (
                store.save(name, source, encoding=STOCHASTIC, layout=layout, dtype="f4")[...] == expected
            ).all()
        x = store.create("x", (150, 70), "f4", encoding=STOCHASTIC, layout=layout)
        x[:50] = data[:50]
        with store.transaction():
            x[50:60] = data[50:60]
            x[[62, 60, 61]] = data[[62, 60, 61]]
            for j in range(70):
                x[63, j] = float(data[63, j])
            assert x[63, 69] == expected[63, 69]
            x[64:150:2], x[65:150:2] = plain[64:150:2], plain.lazy()[65:150:2]
            x.append(data[150:])
            assert (x[...] == expected).all()
        assert (x[...] == expected).all()


@pytest.mark.parametrize("encoding", [*BITS, Lossy(threshold=0.5), STOCHASTIC], ids=str)
def test_the_encoding_round_trips(fast_path, fast_folder, encoding):
    x = arraystore.save(fast_path, DATA[:100], encoding=encoding)
    again = arraystore.open(fast_path)
    assert (again.encoding, again.error_bound) == (x.encoding, x.error_bound)
    for name, source in [("copy", again), ("original", DATA[:100])]:
        y = arraystore.save(fast_folder / name, source, encoding=again.encoding)
        assert y.encoding == x.encoding
        assert y[...].tobytes() == x[...].tobytes()


@pytest.mark.parametrize(
    ("encoding", "options"),
    [
        (Lossy("int8", per="column"), {"order": "column"}),
        (Lossy("int8", per="column"), {"tile": (500, 7, 4)}),
        (Lossy("int8"), {"order": "z"}),
        (Lossy("shared-exponent", bits=8, block=16), {"tile": (500, 7, 33)}),
    ],
    ids=str,
)
def test_tiles_of_any_shape_hold_codes(fast_path, encoding, options):
    data = DATA.reshape(300, 7, 50)
    x = arraystore.save(fast_path, data, encoding=encoding, **options)
    assert_within(x[...], data, x.error_bound, 16)
    assert bits_per_cell(x) < 10


@pytest.mark.parametrize("data", [np.float32(0.1), DATA[:, 0], np.full((3, 3), np.nan)], ids=np.shape)
@pytest.mark.parametrize("encoding", ["int4", "shared-exponent"])
def test_small_shapes(fast_path, encoding, data):
    x = arraystore.save(fast_path, data, encoding=encoding)
    assert_within(np.atleast_1d(x[...]), np.atleast_1d(data), x.error_bound, 64)


def test_a_leaf_may_straddle_long_rows(fast_path):
    x = arraystore.create(fast_path, (2, 1 << 40), "f4", encoding="shared-exponent", layout="labtree")
    values = DATA.ravel()[:2000]
    with x.transaction():
        x[0, -2000:] = x[1, :2000] = values
        before = x[0, -2000:], x[1, :2000]
    assert np.array_equal((x[0, -2000:], x[1, :2000]), before)
    assert x.stats().encoded_bytes < 4000 * 2.2


def test_a_small_budget_gives_the_same_values(fast_path, fast_folder):
    data = np.tile(DATA, (8, 1))
    encoding = Lossy("shared-exponent", rounding="stochastic")
    expected = arraystore.save(fast_folder / "y", data, encoding=encoding)[...]
    arraystore.configure(memory="16MB", threads=1)
    assert (arraystore.save(fast_path, data, encoding=encoding)[...] == expected).all()


def test_the_range_leaves_out_what_is_kept(fast_path):
    data = np.array([[1, np.nan, 7], [3, np.nan, -9999], [np.inf, np.nan, 8]])
    x = arraystore.save(fast_path, data, encoding=Lossy("int4", per="column"), fill_value=-9999)
    assert x.encoding.range == ((1, 0, 7), (3, 0, 8))
    assert x[...].tobytes() == data.tobytes()
    with pytest.raises(InvalidError, match="range for each of its 3 columns"):
        x.resize((3, 4))


def test_the_range_of_a_huge_thin_array_costs_its_cells(fast_path, fast_folder):
    thin = arraystore.create(fast_folder / "thin", (10**9, 3))
    thin[[5, 10**8], [0, 2]] = [-4, 6]
    x = arraystore.save(fast_path, thin, encoding=Lossy("int8", per="column"))
    assert x.encoding.range == ((-4, 0, 0), (0, 0, 6))
    assert x[10**8].tolist() == [0, 0, 6]


def test_much_of_one_kept_value_costs_a_bit(fast_path):
    data = np.where(DATA > 1, np.nan, DATA)
    assert bits_per_cell(arraystore.save(fast_path, data, encoding="int4")) < 5.1


@pytest.mark.parametrize("encoding", ["float8_e4m3fn", Lossy("int8", range=(-20, 20))], ids=str)
def test_values_out_of_range_are_refused(fast_path, layout, encoding):
    x = arraystore.save(fast_path, DATA[:100], encoding=encoding, layout=layout)
    before, bad = x[...], DATA[:100].copy()
    bad[90, 4] = 500
    with pytest.raises(InvalidError, match=r"500.0 for cell \[190, 4\].*clip"):
        x.append(bad)
    with x.transaction():
        x[0, 0] = before[0, 0] = 0
        for key, value in [(..., bad), ((90, 4), 500), (([1, 90], [1, 4]), [1, 500])]:
            with pytest.raises(InvalidError, match=r"cell \[90, 4\]"):
                x[key] = value
    assert np.array_equal(x[...], before)


def test_rebased_appends_are_not_rounded_again(fast_path):
    x = arraystore.save(fast_path, DATA[:10], encoding=STOCHASTIC)
    with x.transaction():
        x.append(DATA[:500])
        seen = internals.unrecorded(x)[10:]  # through the handle, it would be a read of the length
        arraystore.open(fast_path, "r+").append(DATA[:3])
    assert (x[13:] == seen).all()
    with pytest.raises(ConflictError, match="rounds its values"), x.transaction():
        x.append(DATA[:5])
        arraystore.save(fast_path, DATA[:10], overwrite=True)


@pytest.mark.parametrize("encoding", ["float8_e4m3fn", Lossy(threshold=0.7)], ids=str)
def test_sparse_arrays_round_their_entries(fast_path, fast_folder, matrix_layout, encoding):
    data = np.where(abs(DATA[:60]) < 1, DATA[:60], 0)
    expected = arraystore.save(fast_folder / "dense", data, encoding=encoding)[...]
    x = arraystore.save(fast_path, scipy.sparse.csr_array(data[:40]), encoding=encoding, layout=matrix_layout)
    x.append(scipy.sparse.csr_array(data[40:59]))
    x.append(data[59])
    with x.transaction():
        x[:3] = scipy.sparse.csr_array(data[:3])
    x[4] = data[4]
    assert (x[...].toarray() == expected).all()
    assert x.nnz == np.count_nonzero(expected) < np.count_nonzero(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "int8"}, "range="),
        ({"encoding": "float17"}, "round the values, float16"),
        ({"encoding": "float16", "dtype": "i4"}, "float32 and float64"),
        ({"encoding": Lossy("mantissa", bits=23), "dtype": "f4"}, "drops none"),
        ({"encoding": Lossy("int8", range=([0, 0], [1, 1]))}, "2 columns"),
        ({"encoding": Lossy("int8", range=(0, 1e300)), "dtype": "f4"}, "within"),
        ({"encoding": STOCHASTIC, "sparse": True}, "for dense arrays"),
        ({"encoding": STOCHASTIC, "order": "z"}, "order='row'"),
        ({"encoding": "shared-exponent", "order": "column"}, "order='row'"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, options, message):
    with pytest.raises((InvalidError, UnsupportedError), match=message):
        arraystore.create(tmp_path / "x", (4, 4), **options)
    assert not (tmp_path / "x").exists()


def test_the_command_takes_the_names_and_shows_the_bound(fast_path, fast_folder):
    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    np.save(fast_folder / "x.npy", DATA)
    np.savez_compressed(fast_folder / "x.npz", data=DATA)
    for source, target in [("x.npy", fast_path), ("x.npz", fast_folder / "z")]:
        run("import", fast_folder / source, target, "--encoding", "int8")
    x = arraystore.open(fast_path)
    assert_within(x[...], DATA, x.error_bound)
    assert (arraystore.open(fast_folder / "z")[...] == x[...]).all()
    assert f"{np.ptp(DATA) / 510:.4g}"[:5] in run("info", fast_path).split("error bound")[1].splitlines()[0]
    shown = json.loads(run("info", fast_path, "--json"))["arrays"][0]
    assert shown["error_bound"]["absolute"] == x.error_bound.absolute
    assert Lossy(**shown["encoding"]) == x.encoding
    assert x.stats().encodings == {"quantized": 1}
    run("convert", fast_path, "--layout", "labtree")
    assert (arraystore.open(fast_path)[...] == x[...]).all()
