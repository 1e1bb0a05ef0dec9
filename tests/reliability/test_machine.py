"""Any sequence of calls leaves a stored array with the bits of a NumPy array given the same calls.

ARRAYSTORE_TEST_EXAMPLES=5000 makes a long run.
"""

import os
import shutil
import tempfile
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import arraystore
from tests import internals
from tests.choices import choices
from tests.layouts import MATRIX_LAYOUTS, TREES
from tests.model import assert_bits, pick, random_indices, random_key, random_slice, random_values

DTYPES = ["bool", "uint8", "int16", "int64", "float16", "float32", "float64", "complex128", "M8[s]"]
CODECS = ["auto", "auto", None, "entropy", "zstd", "shuffle+lz4"]
ORDERS = ["row", "column", "z"]

rngs = st.integers(0, 2**32).map(np.random.default_rng)
in_transaction = precondition(lambda self: self.open)
outside_transaction = precondition(lambda self: not self.open)


@dataclass
class State:
    values: np.ndarray
    attrs: dict = field(default_factory=dict)


class AbortError(Exception):
    pass


class FailingSource:
    """Values that give out after the first part has been fetched."""

    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def __getitem__(self, key):
        if key[0].indices(len(self.values))[1] == len(self.values):
            raise AbortError
        return self.values[key]


def random_layout(rng, name, rank, order):
    if name == "fragments":
        return arraystore.Fragments(tile_order=pick(rng, None, *ORDERS), capacity=pick(rng, 1, 3, 16, 16384))
    if name == "atmatrix":
        return arraystore.ATMatrix(
            block=pick(rng, None, 1, 2, 2),
            threshold=pick(rng, 0, 0.25, 0.6, 1, 1),
            capacity=pick(rng, 1, 6, 30, 65536),
            fanout=pick(rng, 4, 5, 64),
        )
    options = {"split": pick(rng, *choices("split")), "capacity": pick(rng, 1, 2, 5, 16, None)}
    options |= {"fanout": pick(rng, 3, 4, 128), "reserve": pick(rng, 0, 0, 20)}
    options |= pick(
        rng,
        {},
        {},
        {"linearization": "interleaved", "bits": rng.integers(0, max(rank, 1), 4).tolist()},
        {"linearization": "blocked", "block_order": pick(rng, "row", "column")} if order != "z" else {},
    )
    return TREES[name](**options)


class Machine(RuleBasedStateMachine):
    def __init__(self, folder, layout):
        super().__init__()
        self.path, self.layout = tempfile.mkdtemp(dir=folder) + "/x.arr", layout
        self.open = []  # each transaction, outermost first, with the state at its start
        self.versions, self.tags = {}, {}
        self.x = None

    @initialize(rng=rngs)
    def create(self, rng):
        rank, dtype = pick(rng, 0, 1, 1, 2, 2, 2, 3, 3), pick(rng, *DTYPES)
        rank = 2 if self.layout == "atmatrix" else rank
        self.longest = [0, 60, 14, 7][rank]
        shape = tuple(rng.integers(0, self.longest + 1, rank).tolist())
        self.fill = pick(rng, np.zeros((), dtype), random_values(rng, (), dtype))
        order = "row" if self.layout == "atmatrix" else pick(rng, *ORDERS)
        options = {
            "layout": random_layout(rng, self.layout, rank, order),
            "tile": pick(rng, None, *[tuple(rng.integers(2, 8, rank).tolist())] * 4),
            "order": order,
            "codec": pick(rng, *CODECS),
            "encoding": pick(
                rng, "auto", *internals.find("encoding_goals"), *internals.find("dense_encodings")
            ),
            "fill_value": self.fill[()],
        }
        if rng.integers(2):
            self.state = State(random_values(rng, shape, dtype))
            self.x = arraystore.save(self.path, self.state.values, **options)
        else:
            self.state = State(np.full(shape, self.fill))
            self.x = arraystore.create(self.path, shape, dtype, **options)

    def teardown(self):
        while self.open:
            self.abort()
        if self.x is not None:
            self.x.verify()
            self.x.close()
        shutil.rmtree(os.path.dirname(self.path))

    @property
    def model(self):
        return self.state.values

    @invariant()
    def matches(self):
        assert self.x.shape == self.model.shape
        assert dict(self.x.attrs) == self.state.attrs
        if not self.open:
            assert_bits(self.x[...], self.model)
            self.versions.setdefault(self.x.version, deepcopy(self.state))

    # Reads. Inside a transaction only these look, since a read tidies the buffer and could hide a fault.

    @rule(rng=rngs)
    def read(self, rng):
        for _ in range(rng.integers(1, 5)):
            key = random_key(rng, self.model.shape)
            assert_bits(self.x[key], self.model[key])

    @precondition(lambda self: self.model.ndim and self.model.dtype.kind != "M")
    @rule(rng=rngs, left=st.booleans())
    def multiply(self, rng, left):
        with np.errstate(all="ignore"):
            model = self.model.astype(np.result_type(self.model.dtype, np.float64))
            length = model.shape[max(model.ndim - 1 - left, 0)]
            other = rng.normal(size=pick(rng, (length,), (3, length) if left else (length, 3)))
            got = other @ self.x if left else self.x @ other
            expected = other @ model if left else model @ other
            scale = abs(other) @ abs(model) if left else abs(model) @ abs(other)
            assert got.shape == expected.shape
            assert np.all((abs(got - expected) <= 1e-12 * scale + 1e-300) | ~(scale < 1e300))
            assert not np.isfinite(got)[np.isnan(scale)].any()

    # Writes

    @rule(rng=rngs, count=st.sampled_from([1, 1, 3, 12]))
    def write(self, rng, count):
        for _ in range(count * (5 if self.open and count > 3 else 1)):
            key = random_key(rng, self.model.shape)
            shape = np.shape(self.model[key])
            value = random_values(rng, pick(rng, shape, shape, shape[1:], ()), self.model.dtype)[()]
            self.x[key] = value
            self.model[key] = value

    @precondition(lambda self: self.model.ndim)
    @rule(rng=rngs)
    def outer(self, rng):
        shape = self.model.shape
        key = tuple(pick(rng, random_slice(rng, n), random_indices(rng, n, rng.integers(5))) for n in shape)
        mesh = np.ix_(*(np.arange(n)[part] for n, part in zip(shape, key, strict=True)))
        assert_bits(self.x.oindex[key], self.model[mesh])
        self.x.oindex[key] = self.model[mesh] = random_values(rng, self.model[mesh].shape, self.model.dtype)

    @precondition(lambda self: self.model.ndim)
    @rule()
    def copy_from_itself(self):
        self.x[::-1] = self.x
        self.state.values = self.model[::-1].copy()

    @precondition(lambda self: self.model.ndim and len(self.model) < 3 * self.longest)
    @rule(rng=rngs, count=st.integers(1, 4))
    def append(self, rng, count):
        for _ in range(count):
            rows = random_values(rng, (rng.integers(5), *self.model.shape[1:]), self.model.dtype)
            at = pick(rng, None, len(self.model))
            assert self.x.append(rows[0] if len(rows) == 1 else rows, at=at) == len(self.model)
            self.state.values = np.concatenate([self.model, rows])

    @rule(rng=rngs)
    def resize(self, rng):
        shape = [pick(rng, n, int(rng.integers(self.longest + 1))) for n in self.model.shape]
        self.x.resize(shape)
        resized, kept = np.full(shape, self.fill), tuple(map(slice, map(min, shape, self.model.shape)))
        resized[kept] = self.model[kept]
        self.state.values = resized

    @rule(key=st.sampled_from("ab"), value=st.integers(0, 3))
    def change_attrs(self, key, value):
        if not value and key in self.state.attrs:
            del self.x.attrs[key], self.state.attrs[key]
        else:
            self.x.attrs[key] = self.state.attrs[key] = value

    @precondition(lambda self: self.model.ndim and self.model.size)
    @rule(rng=rngs)
    def fail(self, rng):
        source = FailingSource(random_values(rng, self.model.shape, self.model.dtype))
        with pytest.raises(AbortError):
            pick(rng, self.x.append, lambda values: self.x.__setitem__(Ellipsis, values))(source)
        with pytest.raises(IndexError):
            self.x[[0, len(self.model)]] = self.fill

    # Transactions

    @precondition(lambda self: len(self.open) < 3)
    @rule(buffer=st.sampled_from([None, 1, "64KB"]))
    def begin(self, buffer):
        stack = ExitStack()
        stack.enter_context(self.x.transaction(buffer=None if self.open else buffer))
        self.open.append((stack, deepcopy(self.state)))

    @in_transaction
    @rule()
    def commit(self):
        self.open.pop()[0].close()

    @in_transaction
    @rule()
    def abort(self):
        stack, self.state = self.open.pop()
        with pytest.raises(AbortError), stack:
            raise AbortError

    @in_transaction
    @rule()
    def others_see_nothing(self):
        with arraystore.open(self.path) as other:
            assert_bits(other[...], self.open[0][1].values)

    # History and upkeep

    @rule(rng=rngs)
    def restore(self, rng):
        known = self.versions | self.tags
        version = pick(rng, *known)
        self.x.restore(version)
        self.state = deepcopy(known[version])

    @rule(rng=rngs)
    def read_old_version(self, rng):
        known = self.versions | self.tags
        version = pick(rng, *known)
        with arraystore.open(self.path, version=version) as old:
            assert_bits(old[...], known[version].values)
            assert dict(old.attrs) == known[version].attrs

    @outside_transaction
    @rule(name=st.sampled_from(["one", "two"]))
    def toggle_tag(self, name):
        if self.tags.pop(name, None):
            self.x.untag(name)
        else:
            self.x.tag(name)
            self.tags[name] = deepcopy(self.state)
        assert self.x.tags.keys() == self.tags.keys()

    @outside_transaction
    @rule()
    def compact(self):
        self.x.compact()
        assert self.x.compact().bytes_written == 0
        assert self.x.stats().raw_bytes == self.model.nbytes

    @outside_transaction
    @rule(keep=st.integers(1, 4))
    def vacuum(self, keep):
        assert self.x.vacuum(keep=keep).held_version is None
        assert sum(not each.tags for each in self.x.history()) <= keep
        self.versions = {n: state for n, state in self.versions.items() if n > self.x.version - keep}
        arraystore.clear_cache()

    @outside_transaction
    @rule()
    def reopen(self):
        self.x.close()
        arraystore.clear_cache()
        self.x = arraystore.open(self.path, "r+")


@pytest.mark.slow
@pytest.mark.parametrize("layout", MATRIX_LAYOUTS)
def test_against_numpy(fast_folder, layout, thorough):
    examples = (12 if layout == "atmatrix" else 30) // (1 if thorough else 2)
    run_state_machine_as_test(
        lambda: Machine(fast_folder, layout),
        settings=settings(
            max_examples=int(os.environ.get("ARRAYSTORE_TEST_EXAMPLES", examples)),
            stateful_step_count=40,
            derandomize=True,
            deadline=None,
            database=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
