"""Flushing policies change the I/O of a transaction, and never its result."""

import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import arraystore
from tests import internals
from tests.choices import choices

SHAPE = (400, 300)


def write_at_random(rng, *targets):
    kind, (i, j) = rng.integers(10), rng.integers(SHAPE).tolist()
    if kind < 3:
        writes = [(tuple(rng.integers([60, 300]).tolist()), int(rng.integers(100))) for _ in range(60)]
    elif kind < 6:
        writes = [(tuple(rng.integers(SHAPE, size=(500, 2)).T), rng.integers(100, size=500))]
    else:
        side = int(rng.choice([3, 30, 70, 140]))
        writes = [(np.s_[i : i + side, j : j + side], int(rng.integers(100)))]
    for key, value in writes:
        for target in targets:
            target[key] = value


@pytest.mark.sampled(2)
@pytest.mark.slow
@pytest.mark.parametrize("buffer", ["60KB", "300KB"])
@pytest.mark.parametrize("policy", choices("flush"))
def test_every_policy_gives_numpys_result(fast_path, layout, policy, buffer):
    rng = np.random.default_rng(1)
    before = rng.integers(100, size=SHAPE).astype("int16")
    x, model = arraystore.save(fast_path, before, layout=layout, tile=(32, 64)), before.copy()
    with x.transaction(flush=policy, buffer=buffer):
        for step in range(21):
            write_at_random(rng, x, model)
            if step == 12:
                with suppress(ZeroDivisionError), x.transaction():
                    for _ in range(6):
                        write_at_random(rng, x)
                    raise ZeroDivisionError
                with pytest.raises(IndexError):
                    x[[1, 999], [1, 1]] = 5
            cell = tuple(rng.integers([60, 300]).tolist())
            assert x[cell] == model[cell]
            if step % 10 == 0:
                np.testing.assert_array_equal(x[...], model)
        np.testing.assert_array_equal(arraystore.open(fast_path)[...], before)
    np.testing.assert_array_equal(arraystore.open(fast_path)[...], model)


@pytest.mark.slow
def test_many_overlapping_boxes_keep_their_order(fast_path, layout):
    rng = np.random.default_rng(2)
    x, model = arraystore.create(fast_path, SHAPE, "u1", layout=layout, tile=(64, 64)), np.zeros(SHAPE, "u1")
    with x.transaction(flush="lru"):
        for value in range(1, 70):
            i, j = rng.integers(230, size=2)
            x[i : i + 70, j : j + 70] = model[i : i + 70, j : j + 70] = value
    np.testing.assert_array_equal(x[...], model)


@pytest.mark.sampled
@pytest.mark.parametrize("policy", choices("flush"))
def test_spilled_and_kept_updates_both_rebase_and_conflict(fast_path, layout, policy):
    rng = np.random.default_rng(3)
    model = np.ones(SHAPE)
    x = arraystore.save(fast_path, model, layout=layout, tile=(32, 64))
    other = arraystore.open(fast_path, mode="r+")
    batches = np.array(divmod(rng.choice(50 * 300, (10, 100), replace=False), 300)).swapaxes(0, 1)

    def transact(value, theirs):
        with x.transaction(flush=policy, buffer="30KB"):
            for rows, columns in batches:
                x[rows, columns] = value
            other[theirs] = model[theirs] = -value

    transact(2, (399, 0))
    model[batches[:, 0], batches[:, 1]] = 2
    for batch in (0, -1):
        with pytest.raises(arraystore.ConflictError):
            transact(3, tuple(batches[batch, :, 0]))
    np.testing.assert_array_equal(arraystore.open(fast_path)[...], model)


def test_a_spill_that_fails_loses_nothing(fast_path, layout, monkeypatch):
    x = arraystore.save(fast_path, np.zeros(SHAPE), layout=layout, tile=(32, 64))
    model = np.zeros(SHAPE)

    def full(*_, **__):
        raise OSError("no space")

    with x.transaction(flush="largest_page", buffer="60KB"):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
            internals.replace(patch, append_to_segment=full)
            for i in range(400):
                x[i, ::3] = i + 1
                model[i, ::3] = i + 1
        x[0, 1] = model[0, 1] = 7
    assert model.any(axis=1).sum() > 3
    np.testing.assert_array_equal(x[...], model)


def test_bad_policies_are_refused(path):
    x = arraystore.create(path, (3,), "f8")
    for policy in ("biggest", ["lru"], 1):
        with pytest.raises(arraystore.InvalidError, match="largest_group"), x.transaction(flush=policy):
            pass
    with x.transaction(), pytest.raises(arraystore.InvalidError, match="outer"), x.transaction(flush="lru"):
        pass


PROGRAM = """
import re, sys
import numpy as np
import arraystore

def peak():
    with open("/proc/self/status") as status:
        return int(re.search(r"VmHWM:\\s*(\\d+)", status.read())[1]) * 1024

def fill(name, batches, buffer):
    rng = np.random.default_rng(0)
    x = arraystore.create(f"{sys.argv[1]}/{name}", (1 << 20, 1 << 20), "f8", layout=sys.argv[2])
    with x.transaction(flush="lru", buffer=buffer):  # the policy that holds the most for each cell
        for batch in range(batches):
            # A moving band of rows, so that a spill rewrites dozens of leaves and not all of them.
            rows = rng.integers(batch << 12, (batch + 20) << 12, 5000)
            cells, values = (rows, rng.integers(1 << 20, size=5000)), rng.random(5000)
            x[cells] = values
    after = peak()
    assert (x[cells] == values).all()
    return after

arraystore.configure(memory=16 << 20, threads=2)
fill("tiny", 4, 750_000)  # loads the code and libraries
start = peak()
print(fill("large", 10 * 2_400_000 // (5000 * 24), 2_400_000) - start)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.heavy("btree")
def test_a_transaction_ten_times_its_buffer_stays_within_the_budget(tmp_path, layout):
    command = [sys.executable, "-c", PROGRAM, tmp_path, layout]
    assert int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) <= 16 << 20
