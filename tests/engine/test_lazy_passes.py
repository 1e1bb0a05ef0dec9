"""What expressions read and hold, and writing them."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import arraystore
from arraystore.read.snapshot import Snapshot
from tests import internals

predict = internals.find("predict")
SMALL = np.arange(60.0).reshape(20, 3)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Two arrays of 19 MB whose tiles share no boundary."""
    a, b = np.random.default_rng(1).normal(size=(2, 120_000, 20))
    store = arraystore.Store(tmp_path_factory.mktemp("lazy") / "x.arr", "a")
    options = {"encoding": "plain", "codec": None}
    return store.save("x", a, tile=(5000, 20), **options), store.save("y", b, tile=(7001, 8), **options), a, b


def measured(*expressions):
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    return arraystore.compute(*expressions), arraystore.io_stats()["bytes_read"] - before


@pytest.mark.slow
def test_three_aggregates_read_and_decode_each_array_once(large, monkeypatch):
    x, y, a, b = large
    arraystore.configure(memory="24MiB", threads=3)
    cells, select = [], Snapshot.select
    monkeypatch.setattr(
        Snapshot, "select", lambda s, part, *rest: cells.append(part.size) or select(s, part, *rest)
    )
    got, nbytes = measured((x**2).sum(), (x * y).sum(0), y.lazy()[x.lazy()[:, 0] > 0].mean())
    for value, wanted in zip(got, [(a**2).sum(), (a * b).sum(0), b[a[:, 0] > 0].mean()], strict=True):
        assert_allclose(value, wanted)
    assert 1 <= sum(cells) / (a.size + b.size) < 1.2  # a thread that the system starves may lose its band
    assert 0.99 < nbytes / (x.stats().stored_bytes + y.stats().stored_bytes) < 1.2


@pytest.mark.slow
def test_predictions_match_measurements(large, capsys):
    x, y = (each.lazy() for each in large[:2])
    arraystore.configure(memory="16MiB", threads=2)
    for expression, passes in [
        (x.T @ (x @ np.ones(20) - y[:, 0]), 1),
        ((x[30_000:70_000] * y[:40_000]).sum(), 1),
        (x[np.arange(0, 120_000, 3000)].sum(), 1),
        (abs(x - y.mean(0)).max(), 2),
    ]:
        prediction = predict([expression._node])
        tracemalloc.start()
        _, nbytes = measured(expression)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert prediction.passes == passes
        assert nbytes == pytest.approx(prediction.bytes_read, rel=0.1, abs=1 << 20)
        assert peak <= prediction.memory <= 16 << 20
    expression.explain()
    assert "in 2 passes" in capsys.readouterr().out


@pytest.mark.slow
def test_results_do_not_depend_on_threads_or_budget(large):
    x, y = (each.lazy() for each in large[:2])
    results = set()
    for memory, threads in [("8MiB", 1), ("24MiB", 4), ("1GiB", 2)]:
        arraystore.configure(memory=memory, threads=threads)
        results.add(
            b"".join(r.tobytes() for r in arraystore.compute((x * y).var(0), x.T @ y, x[y > 0].sum()))
        )
    assert len(results) == 1


def test_progress_covers_all_passes_and_can_interrupt(large):
    x, calls = large[0].lazy(), []
    expression = ((x - x.mean(0)) ** 2).sum()
    expression.compute(progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and len(calls) > 4 and calls[-1] == (2 * x.nbytes, 2 * x.nbytes)

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        (x * large[1]).sum().compute(progress=interrupt)
    assert arraystore.runtime.budget.state.reserved == 0


@pytest.mark.slow
def test_a_large_save_stays_within_the_budget(large, path):
    x, y, a, b = large
    arraystore.configure(memory="16MiB")
    tracemalloc.start()
    saved = arraystore.save(path, (x - y)[x.lazy()[:, 0] > -1], tile=(4096, 20), encoding="plain", codec=None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 << 20
    assert_array_equal(saved[...], (a - b)[a[:, 0] > -1])


def test_deleting_rows(path, layout):
    x = arraystore.save(path, SMALL, attrs={"unit": "m"}, layout=layout)
    kept = x.lazy()[x.lazy()[:, 0] % 2 == 0]
    arraystore.save(path, [1], name="other")
    x = arraystore.save(path, kept, overwrite=True, layout=layout)
    assert_array_equal(x[...], SMALL[::2])
    assert x.attrs == {"unit": "m"}


def test_an_expression_stays_on_its_version(path):
    x = arraystore.save(path, SMALL)
    expression = x + 1
    x[...] = 0
    x.vacuum(keep=1)
    assert_array_equal(expression.compute(), SMALL + 1)


@pytest.mark.parametrize("during", [False, True])
@pytest.mark.parametrize("write", [lambda x: x.append([7, 8, 9]), lambda x: x.__setitem__((-1, 0), 7)])
def test_saving_over_a_source_loses_no_commit(path, during, write):
    x = arraystore.save(path, SMALL)
    expression, waiting = x.lazy()[1:], [write]

    def other_writer(*_):
        while waiting:
            waiting.pop()(arraystore.open(path, "r+"))

    if not during:
        other_writer()
    with pytest.raises(arraystore.ConflictError):
        arraystore.save(path, expression, overwrite=True, progress=other_writer)
    assert arraystore.open(path)[-1, 0] == 7


def test_compaction_and_chosen_versions_do_not_conflict(path):
    x = arraystore.save(path, SMALL)
    first = x.version
    x[0, 0] = 5
    expression = x * 2
    x.compact()
    assert arraystore.save(path, expression, overwrite=True)[0, 0] == 10
    old = arraystore.open(path, version=first)
    assert_array_equal(arraystore.save(path, old + 1, overwrite=True)[...], SMALL + 1)


def test_assigning_and_appending(path):
    x, model = arraystore.save(path, SMALL), SMALL.copy()
    for target, lazy in ((x, x.lazy), (model, model.copy)):
        target[...] = lazy()[::-1] - lazy().mean(0)
        target[[3, 1], 1:] = lazy()[:2, :2] * 2
        target[target < -20] = 0
        target[lazy()[:, 0] > 20] = 1
        target[lazy()[:, 1] > 10] = lazy()[lazy()[:, 1] > 10] / 2
    with x.transaction():
        x[0, 0] = model[0, 0] = 99
        x.append(x.lazy()[:2] + 1)
    assert_array_equal(x[...], np.concatenate([model, model[:2] + 1]))
    with pytest.raises(IndexError):
        x[x.lazy()[1:] > 0] = 0


def test_very_long_rows_fit_a_small_budget(path):
    data = np.random.default_rng(2).random((4, 300_000))
    x = arraystore.save(path, data, encoding="plain", codec=None).lazy()
    arraystore.configure(memory="32MiB")
    centred = arraystore.save(
        path, x - x.mean(1, keepdims=True), name="centred", encoding="plain", codec=None
    )
    assert_allclose(centred[...], data - data.mean(1, keepdims=True), atol=1e-12)


def test_a_view_is_predicted_to_read_only_its_planes(fast_path):
    values = np.random.default_rng(0).random((20_000, 54), np.float32)
    total = (arraystore.save(fast_path, values, encoding="bitplanes").at_precision(4) ** 2).sum()
    predicted = predict([total._node]).bytes_read
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    total.compute()
    assert predicted == pytest.approx(arraystore.io_stats()["bytes_read"] - before, rel=0.15)


def test_large_reductions_of_one_pass_share_a_small_budget(fast_path):
    values = np.random.default_rng(0).normal(size=(4, 400_000)).astype("f4")
    x = arraystore.save(fast_path, values, tile=(2, 50_000)).lazy()
    arraystore.configure(memory="24MB")
    found = arraystore.compute(x.sum(0), x.var(0), x.std(0), (x / 3).mean(0))
    wanted = values.sum(0), values.var(0), values.std(0), values.mean(0) / 3
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_reduction_keeps_its_bits_in_the_passes_that_outlast_its_company(fast_path, monkeypatch):
    x = arraystore.save(fast_path, np.random.default_rng(0).normal(size=(70_000, 32))).lazy()
    asked, in_windows = (x.sum(0), (x / 3).sum(0), x.astype("D").sum()), internals.find("reduction_windows")
    wanted = arraystore.compute(*asked)
    internals.replace(monkeypatch, reduction_windows=lambda fold, _: in_windows(fold, 400))
    np.testing.assert_equal(arraystore.compute(*asked), wanted)


def test_lazy_reductions_warn_as_numpys_do(fast_path):
    x = arraystore.save(fast_path, np.ones((3, 2))).lazy()
    with pytest.warns(RuntimeWarning, match="Mean of empty slice"):
        x[x[:, 0] > 1].mean(0).compute()
    with pytest.warns(RuntimeWarning, match="Degrees of freedom"):
        x.var(0, ddof=3).compute()
