"""Every function of the dispatch table against NumPy, on arrays stored in several ways and never loaded."""

import importlib
import pkgutil
import re
import warnings
import zlib

import numpy as np
import pytest
import scipy.sparse

import arraystore
from tests import internals
from tests.functions import calls
from tools import function_list

FAMILIES = {
    module.name: importlib.import_module(f"{calls.__name__}.{module.name}").CALLS.strip().splitlines()
    for module in pkgutil.iter_modules(calls.__path__)
}
FORMS = ["tiles", "patched", "tree", "wide", "expression", "filtered", "sparse"]
ALWAYS, OTHERS = {"tiles", "sparse"}, 1  # without --thorough, each call gets these forms and so many others


def _values():
    rng = np.random.default_rng(0)

    def floats(*shape):
        return rng.normal(size=shape).round(2) * (rng.random(shape) < 0.6) + 0.0

    values = {name: floats(60, 7) for name in "xynA"}
    values["n"][1:, 1:][rng.random((59, 6)) < 0.2] = np.nan
    values |= {"f": floats(60, 7).astype("f4"), "b": rng.random((60, 7)) < 0.4, "k": rng.integers(0, 7, 60)}
    values["i"] = (rng.integers(-4, 9, (60, 7)) * (rng.random((60, 7)) < 0.6)).astype("i4")
    return values | {"u": floats(60), "v": floats(7), "t": floats(10, 6, 4)}


VALUES = _values()


def _stored(store, name, values, form):
    tile = (16, 4, 3)[: values.ndim] if values.ndim < 3 else (4, 4, 3)
    if form == "sparse":
        return (
            store.save(name, scipy.sparse.coo_array(values)) if values.ndim > 1 else store.save(name, values)
        )
    if form == "patched":
        x = store.save(name, np.roll(values, 1, 0), tile=(25, *values.shape[1:]), encoding="scaled")
        x[3:] = values[3:]
        x[[0, 2, 1, 5]] = values[[0, 2, 1, 5]]
        return x
    if form == "expression":
        return store.save(name, values[::-1].T, tile=tile[::-1]).T[::-1]
    if form == "filtered":
        kept = store.save(f"{name} kept", np.arange(2 * len(values)) % 2)
        return store.save(name, values.repeat(2, 0), tile=tile).lazy()[kept == 1]
    options = {"tiles": {}, "tree": {"layout": "labtree"}, "wide": {"order": "column"}}[form]
    return store.save(name, values, tile=tile, **options)


@pytest.fixture(scope="module")
def operands(tmp_path_factory):
    made = {}

    def of(form):
        if form not in made:
            store = arraystore.Store(tmp_path_factory.mktemp("functions") / "x.arr", "a")
            made[form] = {
                name: _stored(store, name, each, form) for name, each in VALUES.items() if name != "A"
            }
        return made[form]

    return of


def pytest_generate_tests(metafunc):
    def forms(call):
        others = [form for form in FORMS if form not in ALWAYS]
        start = zlib.crc32(call.encode())
        chosen = ALWAYS | {others[(start + 2 * step) % len(others)] for step in range(OTHERS)}
        wanted = [form for form in FORMS if form in chosen or metafunc.config.getoption("thorough")]
        return [form for form in wanted if not (form == "sparse" and call.endswith("# dense"))]

    if "call" in metafunc.fixturenames:
        cases = [(call, forms(call)) for lines in FAMILIES.values() for call in lines]
        ids = [f"{family}: {call}" for family, lines in FAMILIES.items() for call in lines]
        metafunc.parametrize(("call", "forms"), cases, ids=ids)


def _refuse(self, *arguments, **options):
    raise AssertionError("an operand was loaded")


def _compare(got, expected):
    if isinstance(expected, tuple | list):
        for own, other in zip(got, expected, strict=True):
            _compare(own, other)
        return
    if isinstance(got, arraystore.Array | arraystore.Expression):
        assert (got.shape, got.dtype) == (np.shape(expected), expected.dtype)
        got = got.lazy().compute()
    got, expected = np.asarray(got.toarray() if scipy.sparse.issparse(got) else got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if got.dtype.kind not in "fc":
        return np.testing.assert_array_equal(got, expected)
    slack = 1e-10 if np.finfo(got.dtype).bits == 64 else 1e-4
    np.testing.assert_allclose(got, expected, slack, slack)


def test_a_call_follows_numpy(call, forms, operands, monkeypatch):
    with warnings.catch_warnings(action="ignore"):
        expected = eval(call, {"np": np, **VALUES})
    internals.replace(monkeypatch, block_bytes=1024, band_bytes=1, piece_bytes=2048, piece_entries=100)
    internals.replace(monkeypatch, running_segment_bytes=1)
    arraystore.configure(memory="8MB")
    for form in forms:
        own = operands(form)
        with monkeypatch.context() as patch:
            for kind in (arraystore.Array, arraystore.Expression):
                patch.setattr(kind, "__array__", _refuse)
            if form == "wide":
                internals.replace(patch, wide_band_bytes=1, wide_block_bytes=1024)
            try:
                _compare(eval(call, {"np": np, **VALUES, **own}), expected)
            except Exception as error:
                error.add_note(f"in the form {form!r}")
                raise


def test_every_function_of_the_table_is_called():
    names = {name for lines in FAMILIES.values() for name in re.findall(r"np\.[\w.]+(?=\()", " ".join(lines))}
    assert not set(internals.find("numpy_functions")) - {eval(name) for name in names}


def test_the_manual_lists_the_table():
    assert function_list.updated(page := function_list.PAGE.read_text()) == page
