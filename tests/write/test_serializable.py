"""Random interleaved transactions. Run one after another on NumPy, in the order of their commits, they must agree."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import arraystore
from arraystore import ConflictError, Store

WIDTH = 5


class ModelArray:
    def __init__(self, values):
        self.values, self.attrs = values, {}

    def __len__(self):
        return len(self.values)

    def __getitem__(self, key):
        return self.values[key].copy()

    def __setitem__(self, key, value):
        self.values[key] = value

    def sum(self):
        return self.values.sum()

    def append(self, rows):
        self.values = np.vstack([self.values, rows])
        return len(self.values) - len(rows)


def random_key(rng, *, to_write):
    """Rows that always exist. A key that is read may also count from the end, or run to it."""
    a, b = sorted(rng.integers(0, 30, 2).tolist())
    c = int(rng.integers(WIDTH))
    keys = [(a, c), (b, c), a, np.s_[a : b + 1 : 3, c], rng.integers(0, 30, 2), ([a, b], [c, 0])]
    keys += [] if to_write else [-1, np.s_[-3:-1], np.s_[28:], np.s_[:, c]]
    return keys[rng.integers(len(keys))]


def random_step(rng):
    """A function of a store and of `seen`, a number that depends on all that its transaction has read."""
    name, attr = "xy"[rng.integers(2)], "ab"[rng.integers(2)]
    read, written, count = random_key(rng, to_write=False), random_key(rng, to_write=True), rng.integers(1, 3)

    def assign(store, seen):
        store[name][written] = seen

    def set_attr(store, seen):
        store[name].attrs[attr] = seen

    def append(store, seen):
        store[name].append(np.full((count, WIDTH), seen))

    steps = [
        *[("read", lambda store, _: np.sum(store[name][read]))] * 6,
        ("read", lambda store, _: store[name].sum()),
        ("read", lambda store, _: len(store[name])),
        ("read", lambda store, _: store[name].attrs.get(attr, 0)),
        ("both", lambda store, seen: store[name].append(np.full((count, WIDTH), seen))),
        *[("write", assign)] * 5,
        ("write", set_attr),
        ("append", append),
    ]
    return steps[rng.integers(len(steps))]


def run_step(step, store, seen):
    found = step(store, seen)
    return seen if found is None else (31 * seen + int(found)) % 1_000_003


class Client:
    def __init__(self, path, rng):
        self.store, self.steps, self.kinds = Store(path, "r+"), [], set()
        self.first = self.seen = int(rng.integers(1_000_000))
        self.open = contextlib.ExitStack()
        self.open.enter_context(self.store.transaction(buffer=int(rng.choice([1, 1_000_000]))))
        self.began = self.store.version


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.heavy("btree")
def test_transactions_are_serializable(fast_path, layout, seed):
    rng = np.random.default_rng(seed)
    model = {name: ModelArray(rng.integers(100, size=(30, WIDTH))) for name in "xy"}
    keeper = Store(fast_path, "a")
    for name, array in model.items():
        keeper.save(name, array.values, tile=(8, 4), layout=layout)
    clients, outcomes = [], {"conflict": 0, "rebased after reading": 0}
    for _ in range(700):
        clients += [Client(fast_path, rng) for _ in range(3 - len(clients))]
        client, choice = clients[rng.integers(3)], rng.random()
        if choice < 0.7:
            kind, step = random_step(rng)
            client.steps.append(step), client.kinds.add(kind)
            client.seen = run_step(step, client.store, client.seen)
            continue
        if choice < 0.73:
            keeper.compact(), keeper.vacuum(keep=1)
            continue
        clients.remove(client)
        try:
            client.open.close()
        except ConflictError:
            assert client.kinds not in ({"read"}, {"append"})
            outcomes["conflict"] += 1
        else:
            if client.kinds - {"read"}:
                seen = client.first
                for step in client.steps:
                    seen = run_step(step, model, seen)
                assert seen == client.seen
                outcomes["rebased after reading"] += (
                    "read" in client.kinds and client.store.version > client.began + 1
                )
        client.store.close()
        keeper.refresh()
        for name, array in model.items():
            assert_array_equal(keeper[name][...], array.values)
            assert keeper[name].attrs == array.attrs
    for client in clients:
        with contextlib.suppress(ConflictError):
            client.open.close()
    assert min(outcomes.values()) >= 5


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_statements_from_older_handles_conflict_exactly_when_an_update_would_be_lost(fast_path, seed):
    rng = np.random.default_rng(seed)
    model = np.zeros((30, WIDTH), int)
    arraystore.save(fast_path, model)
    handles = [arraystore.open(fast_path, "r+") for _ in range(3)]
    missed, conflicts = np.zeros((3, *model.shape), bool), 0
    for _ in range(150):
        who, key = rng.integers(3), random_key(rng, to_write=True)
        try:
            handles[who][key] += 1
        except ConflictError:
            assert missed[who][key].any()
            conflicts += 1
        else:
            model[key] += 1
            for each in missed:
                each[key] = True
        missed[who] = False
    assert_array_equal(arraystore.open(fast_path)[...], model)
    assert 5 < conflicts < 100
