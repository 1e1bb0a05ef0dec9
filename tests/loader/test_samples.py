"""Windows and patches, a transform's generator, and resuming among another number of ranks."""

import json
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import arraystore
from arraystore import InvalidError, Loader, UnsupportedError


def windows_of(values, window, stride):
    axes = tuple(range(len(window)))
    view = sliding_window_view(values, window, axes)[tuple(slice(None, None, step) for step in stride)]
    view = np.moveaxis(view, range(-len(window), 0), range(len(window), 2 * len(window)))
    return view.reshape(-1, *view.shape[len(window) :])


@pytest.mark.parametrize("kind", ["stored", "patched", "column order", "tree", "expression", "memory"])
@pytest.mark.parametrize(
    ("shape", "window", "stride"),
    [((50_000,), (700,), (333,)), ((3000, 5), (16,), (16,)), ((40, 50, 6), (9, 20), (4, 15))],
    ids=str,
)
def test_windows_are_numpys(fast_path, kind, shape, window, stride):
    values = np.random.default_rng(0).integers(1 << 15, size=shape, dtype="u2")
    options = {"column order": {"order": "column"}, "tree": {"layout": "labtree"}}.get(kind, {})
    x = arraystore.save(fast_path, values, tile=[-(-n // 3) for n in shape], **options)
    if kind == "patched":
        x[::7] = values[::7] = 1
        x[5] = values[5] = 2
    arraystore.clear_cache()
    given, expected = (
        {"expression": x.lazy() + 0, "memory": values}.get(kind, x),
        windows_of(values, window, stride),
    )
    own = (
        {"window": window, "stride": stride}
        if len(window) > 1
        else {"window": window[0], "stride": stride[0]}
    )
    for shuffle in False, True, "block":
        sampling = {"batch_size": 13, "shuffle": shuffle, "seed": 1} | (
            {"block_rows": 4} if shuffle == "block" else {}
        )
        found = np.concatenate(list(Loader(given, **own, **sampling)))
        assert_array_equal(found, np.concatenate(list(Loader(expected, **sampling))))


@pytest.mark.parametrize("window", [512, 300_000])
def test_windows_of_a_stream_larger_than_the_budget(fast_path, window):
    tokens = np.random.default_rng(0).integers(1 << 32, size=3_000_000, dtype="u4")
    x = arraystore.save(fast_path, tokens, codec=None)
    arraystore.configure(memory="4MB")
    expected = tokens[: len(tokens) // window * window].reshape(-1, window)
    options = {"batch_size": 64 if window == 512 else 1, "shuffle": True, "seed": 0}
    order = np.concatenate(list(Loader(np.arange(len(expected)), **options)))
    assert_array_equal(np.concatenate(list(Loader(x, window=window, **options))), expected[order])


def test_windows_resume_and_refuse(fast_path):
    x = arraystore.save(fast_path, np.arange(1000))
    make = partial(Loader, x, x.lazy() + 1, batch_size=7, shuffle=True, seed=0, window=10)
    first, later = make(), make()
    batches = iter(first)
    next(batches)
    later.load_state_dict(state := json.loads(json.dumps(first.state_dict())))
    assert_array_equal(np.hstack(list(later)), np.hstack(list(batches)))
    with pytest.raises(InvalidError, match="stride"):
        make(stride=9).load_state_dict(state)
    for options, message in [
        ({"window": 1001}, "does not fit"),
        ({"window": (2, 2)}, "has 2 lengths"),
        ({"window": 0}, "at least 1"),
        ({"window": None, "stride": 2}, "needs window"),
        ({"stride": (1, 1)}, "same axes"),
    ]:
        with pytest.raises(InvalidError, match=message):
            make(**options)
    with pytest.raises(UnsupportedError, match="dense"):
        Loader(arraystore.save(fast_path, np.eye(9), name="s", sparse=True), batch_size=1, window=2)


@pytest.mark.parametrize("shuffle", [False, True, "block"])
def test_sequences_are_padded_and_grouped(fast_path, shuffle):
    rng = np.random.default_rng(0)
    sequences = [rng.integers(1, 99, (n, 2)) for n in rng.integers(0, 200, 1003)]
    x, numbers = arraystore.save(fast_path, sequences, ragged=True), np.arange(1003)
    make = partial(Loader, x, numbers, batch_size=8, shuffle=shuffle, seed=0, pad=-1, uneven="exact")
    cells = {}
    for grouped in False, True:
        batches = list(make(group_by_length=grouped, dtype="f4"))
        for (padded, lengths), rows in batches:
            assert padded.dtype == "f4" and padded.shape == (len(rows), lengths.max(), 2)
            for own, length, row in zip(padded, lengths, rows, strict=True):
                assert np.array_equal(own[:length], sequences[row]) and (own[length:] == -1).all()
        assert sorted(np.concatenate([rows for _, rows in batches])) == numbers.tolist()
        cells[grouped] = sum(padded.size for (padded, _), _ in batches)
    assert cells[True] < 1.1 * sum(each.size for each in sequences) < 0.7 * cells[False]

    seen = []
    for rank in range(2):
        batches = iter(loader := make(group_by_length=True, rank=rank, world_size=2))
        seen += [row for _ in range(11) for row in next(batches)[1]]
    (later := make(group_by_length=True)).load_state_dict(state := loader.state_dict())
    assert sorted(seen + [row for _, rows in later for row in rows]) == numbers.tolist()
    with pytest.raises(InvalidError, match="group_by_length"):
        make().load_state_dict(state)
    with pytest.raises(InvalidError, match=r"0\.5"):
        make(pad=0.5)
    with pytest.raises(InvalidError, match="ragged"):
        Loader(numbers, batch_size=1, pad=0)


def test_a_transform_gets_the_same_generator_in_every_run():
    def draws(state=None, taken=None, **options):
        loader = Loader(
            np.zeros(200), batch_size=5, seed=3, transform=lambda b, *, rng: rng.random(), **options
        )
        if state:
            loader.load_state_dict(state)
        if taken:
            batches = iter(loader)
            return [next(batches) for _ in range(taken)], loader.state_dict()
        return [*loader, *loader]

    whole = draws()
    assert len(set(whole)) == 80 and draws(prefetch=0) == whole
    start, state = draws(taken=11)
    assert start + draws(state) == whole
    assert not set(draws(rank=0, world_size=2)) & set(draws(rank=1, world_size=2))
    assert len(set(draws(echo=2))) == 160


def test_a_parameter_that_is_filled_already_gets_no_generator():
    def shifted(batch, rng):
        return batch + (rng if not isinstance(rng, np.random.Generator) else 100)

    ones = np.ones(2)
    assert next(iter(Loader(ones, batch_size=1, transform=shifted))) == 101
    assert next(iter(Loader(ones, ones, batch_size=1, transform=shifted))) == 2
    assert next(iter(Loader(ones, batch_size=1, transform=partial(shifted, rng=5)))) == 6


def test_a_series_is_taken_by_position():
    (batch,) = Loader(pd.Series([5, 6, 7], index=[2, 0, 1]), batch_size=3)
    assert batch.tolist() == [5, 6, 7]


def leg(options, state, ranks, size, taken):
    """Each rank's rows, and the last one's state."""
    rows = []
    for rank in range(ranks):
        loader = Loader(np.arange(1003), batch_size=size, seed=5, rank=rank, world_size=ranks, **options)
        loader.load_state_dict(state) if state else loader.set_epoch(2)
        loader.set_epoch(2)
        batches = iter(loader)
        rows += [row for _, batch in zip(range(taken), batches, strict=False) for row in batch.tolist()]
    return rows, json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("uneven", ["exact", "pad", "drop"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"shuffle": "block", "block_rows": 1},
        {"shuffle": "block"},
        {"shuffle": True, "echo": 2},
    ],
    ids=str,
)
def test_other_ranks_cover_what_an_epoch_has_left(options, uneven):
    options = options | {"uneven": uneven}
    first, state = leg(options, None, 4, 4, 21)
    second, state = leg(options, state, 3, 5, 9)
    more, state = leg(options, state, 3, 5, 4)
    last, _ = leg(options, state, 2, 7, 1000)
    second += more
    assert not set(first) & set(second + last)
    counts, spare = Counter(first + second + last), {"exact": 0, "pad": 3, "drop": 1}[uneven]
    assert len(counts) >= 1003 - (spare if uneven == "drop" else 0)
    if "echo" not in options:
        assert counts.total() - len(counts) <= (spare if uneven == "pad" else 0)


def test_the_next_epoch_after_another_world_size_is_whole():
    options = {"shuffle": True, "uneven": "exact"}
    for taken in 10, 63:  # the second has left nothing
        loader = Loader(np.arange(1003), batch_size=9, seed=5, **options)
        loader.load_state_dict(leg(options, None, 4, 4, taken)[1])
        lengths = [sum(map(len, loader)) for _ in range(loader.epoch, 4)]
        assert lengths == [1003 - 160, 1003][taken == 63 :]
        loader.set_epoch(2)
        assert sum(map(len, loader)) == 1003
