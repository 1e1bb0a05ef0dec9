"""Races staged one step at a time: `rival` commits just before `mine` publishes its version."""

from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import arraystore
from arraystore import ConflictError, Store
from tests import internals
from tests.layouts import LAYOUTS
from tools.prove.simulator import Simulator

START = np.arange(60 * 40).reshape(60, 40)
SCATTERED = np.random.default_rng(0).permutation(30 * 40)[:900]


@pytest.fixture(params=[*LAYOUTS, "logged"])
def layout(request):
    return request.param


@pytest.fixture
def disk(layout, monkeypatch):
    """Array "x" in several fragments, and "y".

    On a mount where writers take no turns, any of them can lose its link. On a local disk, small commits are
    logged, and one can only be overtaken before its turn.
    """
    if not (is_local := layout == "logged"):
        internals.replace(monkeypatch, writers_turn=lambda self: nullcontext())
    disk = Simulator(local=is_local)
    layout = "fragments" if is_local else layout
    with Store(disk, "a") as store:
        store.save("y", np.arange(60), layout=layout)
        x = store.save("x", START - 1, tile=(16, 16), layout=layout)
        store.tag("old")
        x[:50] = START[:50]
        x[50:] = START[50:]
    return disk


def race(disk, mine, *rivals):
    """Make `mine` lose once to each rival."""

    def lose_to(rival, *later):
        rival(Store(disk, "r+"))
        if later:
            disk.before("link", r"versions/\d+", lambda: lose_to(*later))

    if disk.local:
        disk.before("lock", "versions", lambda: [rival(Store(disk, "r+")) for rival in rivals])
    else:
        disk.before("link", r"versions/\d+", lambda: lose_to(*rivals))
    result = mine(Store(disk, "r+"))
    assert not disk.hooks_left
    return result


def contents(disk):
    arraystore.clear_cache()
    store = Store(disk)
    store.verify()
    arrays = {name: (store[name][...].tolist(), dict(store[name].attrs)) for name in store}
    return arrays, dict(store.attrs)


def in_turn(disk, *actions):
    """The contents after running the actions one after another, on a copy."""
    other = disk.after_kill()
    for action in actions:
        action(Store(other, "r+"))
    return contents(other)


def together(*actions, buffer=None):
    def action(store):
        with store.transaction(buffer=buffer):
            for each in actions:
                each(store)

    return action


def put(key, value, name="x"):
    return lambda store: store[name].__setitem__(key, value)


def append(count, value, **options):
    return lambda store: store["x"].append(np.full((count, store["x"].shape[1]), value), **options)


def attr(key, value, name="x"):
    return lambda store: (store[name] if name else store).attrs.update({key: value})


def writes(v):
    return {
        "cell": put((3, 4), v),
        "cells": put(np.divmod(SCATTERED, 40), v),
        "box": put(np.s_[2:45, 3:38], v),
        "append": append(20, v),
        "attr": attr("k", v),
        "store attr": attr("k", v, None),
        "shrink": lambda store: store["x"].resize((50 + v, 40)),
        "grow": lambda store: store["x"].resize((70 - v, 40)),
        "restore": lambda store: store["x"].restore("old"),
        "restore store": lambda store: store.restore("old"),
        "overwrite": lambda store: store.save("x", np.full((55, 40), v), overwrite=True),
        "create": lambda store: store.save(f"new{v}", np.full(3, v)),
        "compact": lambda store: store.compact(),
    }


KINDS = list(writes(0))


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.heavy("btree")
def test_a_statement_that_loses_a_race_acts_as_if_it_came_second(disk, kind):
    for other, rival in writes(-2).items():
        mine, copy = writes(-1)[kind], disk.after_kill()
        race(copy, mine, rival)
        assert contents(copy) == in_turn(disk, rival, mine), other


@pytest.mark.sampled
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.heavy("btree")
def test_a_statement_can_lose_again_and_again(disk, kind):
    mine = writes(-1)[kind]
    rivals = [append(3, -2), put((3, 4), -3), together(put((3, 4), -4), put(np.s_[:, 5], -5)), attr("k", 6)]
    expected = in_turn(disk, *rivals, mine)
    race(disk, mine, *rivals)
    assert contents(disk) == expected


def conflicts(kind, other):
    """The promise, for a transaction of one `kind` of write that loses to `other`."""
    whole = {"restore", "restore store", "overwrite"}
    sizes = {"shrink", "grow"}
    cells = {"cell", "cells", "box"}
    if kind in ("append", "create") or other in ("compact", "create"):
        return False
    if "store attr" in (kind, other):
        return kind == other
    if kind in whole or other in whole | sizes:
        return True
    if kind in sizes:
        return other != "attr"
    return kind == other or {kind, other} <= cells


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS[:-1])
@pytest.mark.heavy("btree")
def test_which_transactions_conflict(disk, kind):
    assert 3 * 40 + 4 in SCATTERED
    for other, rival in writes(-2).items():
        mine, copy = together(writes(-1)[kind]), disk.after_kill()
        if conflicts(kind, other):
            with pytest.raises(ConflictError, match="nothing was committed"):
                race(copy, mine, rival)
            assert contents(copy) == in_turn(disk, rival), other
        else:
            race(copy, mine, rival)
            assert contents(copy) in (in_turn(disk, rival, mine), in_turn(disk, mine, rival)), other


def spellings(rows, cols):
    """Ways to write the cells, which are recorded in different forms."""
    pairs = list(zip(rows.tolist(), cols.tolist(), strict=True))
    mask = np.zeros(START.shape, bool)
    mask[rows, cols] = True
    return {
        "buffered": together(put((rows, cols), -1)),
        "unbuffered": together(put((rows, cols), -1), buffer=1),
        "singles": together(*(put(pair, -1) for pair in pairs), buffer=100_000),
        "mask": together(put(mask, -1)),
    }


@pytest.mark.sampled(2)
@pytest.mark.parametrize("mine", ["buffered", "unbuffered", "singles", "mask"])
@pytest.mark.parametrize("rival", ["buffered", "unbuffered"])
@pytest.mark.parametrize("count", [5, 400])
def test_one_shared_cell_is_a_conflict_and_none_is_not(disk, mine, rival, count):
    ours = spellings(*np.divmod(SCATTERED[:count], 40))[mine]
    for shared in (0, count - 1):
        theirs = np.insert(SCATTERED[400:], shared, SCATTERED[shared])
        with pytest.raises(ConflictError, match="same cells"):
            race(disk.after_kill(), ours, spellings(*np.divmod(theirs, 40))[rival])
    race(disk, ours, spellings(*np.divmod(SCATTERED[400:], 40))[rival])
    expected = START.copy()
    expected.flat[SCATTERED[:count]] = expected.flat[SCATTERED[400:]] = -1
    assert_array_equal(Store(disk)["x"][...], expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (np.s_[:30], np.s_[30:]),
        (np.s_[:, :7], np.s_[:, 7:]),
        (np.s_[::2], np.s_[1::2]),
        (np.s_[:, ::2], np.s_[:, 1::2]),
        (np.s_[[1, 9, 5]], np.s_[[4, 6, 8]]),
        (np.s_[5, 5], np.s_[6:, 5]),
    ],
)
def test_neighbours_do_not_conflict(disk, ours, theirs):
    race(
        disk,
        together(put(ours, -1), buffer=1),
        put(theirs, -2),
        lambda store: (store.compact(), put(0, 1, "y")(store)),
    )
    expected = START.copy()
    expected[ours], expected[theirs] = -1, -2
    assert_array_equal(Store(disk)["x"][...], expected)


def test_a_conflict_is_found_on_the_second_loss_and_behind_later_commits(disk):
    mine = together(put(np.s_[::2], -1))
    with pytest.raises(ConflictError):
        race(disk.after_kill(), mine, put(1, -2), put((58, 0), -3))
    with pytest.raises(ConflictError):
        race(disk, mine, lambda store: (put((58, 0), -3)(store), store.compact(), put(1, -2)(store)))


def test_a_rebased_commit_records_where_its_rows_ended_up(disk):
    store = Store(disk, "r+")
    with pytest.raises(ConflictError), store.transaction():
        store["x"][0, 0] = 1
        race(disk, put((0, 0), 2), append(2, -2))
    with store.transaction():
        store["x"][61] = -7
        assert race(disk, append(3, -1), append(2, -3)) == 64
    assert store["x"][60:, 0].tolist() == [-2, -7, -3, -3, -1, -1, -1]


def test_append_at_fails_only_if_the_length_changed(disk):
    for mine in (append(2, -1, at=60), together(append(2, -1, at=60))):
        with pytest.raises(ConflictError):
            race(copy := disk.after_kill(), mine, append(1, -2))
        assert contents(copy) == in_turn(disk, append(1, -2))
        race(copy := disk.after_kill(), mine, put(0, -2))
        assert contents(copy) == in_turn(disk, put(0, -2), mine)


def test_appends_to_two_arrays_stay_in_step(disk):
    def both(count, value):
        return together(append(count, value), lambda store: store["y"].append([value] * count), append(0, 0))

    race(disk, both(17, -1), both(4, -2), both(33, -3))
    store = Store(disk)
    assert store["x"][60:, 39].tolist() == store["y"][60:].tolist() == [-2] * 4 + [-3] * 33 + [-1] * 17


def test_an_append_among_other_writes_does_not_move(disk):
    mine = together(append(2, -1), put(60, -5))
    with pytest.raises(ConflictError):
        race(disk.after_kill(), mine, append(1, -2))
    expected = in_turn(disk, put(59, -2), mine)
    race(disk, mine, put(59, -2))
    assert contents(disk) == expected


def test_a_conflict_in_one_array_commits_neither(disk):
    expected = in_turn(disk, put(5, -2, "y"))
    with pytest.raises(ConflictError, match="'y'"):
        race(disk, together(put(0, -1), put(5, -1, "y")), put(5, -2, "y"))
    assert contents(disk) == expected


def test_a_restored_store_keeps_no_half_of_a_transaction(disk):
    rival = together(put(0, -2), writes(-2)["create"], attr("k", 1, None))
    race(disk, lambda store: store.restore("old"), rival)
    assert list(Store(disk)) == ["y", "x"]
    assert not Store(disk).attrs


def test_writes_to_an_array_that_is_deleted_meanwhile(disk):
    def delete(store):
        del store["x"]

    for mine in (put(0, 1), append(1, 1), attr("k", 1), delete):
        with pytest.raises(arraystore.NotFoundError):
            race(copy := disk.after_kill(), mine, delete)
        with pytest.raises(ConflictError):
            race(disk.after_kill(), together(mine), delete)
        assert list(Store(copy)) == ["y"]
    race(disk, lambda store: store.compact(), delete)
    assert list(Store(disk)) == ["y"]


def test_one_of_two_creators_wins(disk):
    with pytest.raises(arraystore.ExistsError):
        race(disk, lambda store: store.save("z", [1]), lambda store: store.save("z", [2]))
    assert Store(disk)["z"][0] == 2


def test_an_overwrite_that_loses_reads_its_source_once(disk):
    class Stream:
        shape, dtype, sequential, position = (600_000,), np.dtype(int), True, 0

        def __getitem__(self, key):
            start, self.position = self.position, key[0].stop
            assert key[0].start == start
            return np.arange(start, self.position)

    race(
        disk,
        lambda store: store.save("x", Stream(), overwrite=True),
        lambda store: store.save("x", [2], overwrite=True),
    )
    assert_array_equal(Store(disk)["x"][...], np.arange(600_000))


def test_vacuum_during_a_race_keeps_what_the_loser_needs(disk):
    def rival(store):
        store.untag("old")
        store["x"][:30] = -2
        store.compact()
        store.vacuum(keep=1)

    for kind in ("box", "append", "restore", "compact"):
        race(copy := disk.after_kill(), writes(-1)[kind], rival)
        Store(copy, "r+").vacuum(keep=1)
        assert contents(copy) == in_turn(disk, put(np.s_[:30], -2), writes(-1)[kind])


def test_a_failed_savepoint_leaves_nothing_to_conflict(disk):
    def mine(store):
        with store.transaction():
            store["x"][0] = -1
            with pytest.raises(ZeroDivisionError):
                together(put(np.s_[1:], -1), attr("k", 1), append(1, 1), lambda _: 1 / 0)(store)

    rival = together(put(5, -2), attr("k", 2), append(1, -2))
    expected = in_turn(disk, rival, put(0, -1))
    race(disk, mine, rival)
    assert contents(disk) == expected


@pytest.mark.parametrize("write", [put(..., 1), together(put(..., 1))])
def test_the_history_warning_points_at_the_users_line(path, monkeypatch, write):
    internals.replace(monkeypatch, history_check_bytes=1000)
    store = Store(path, "a")
    store.save("x", START, codec=None)
    with pytest.warns(arraystore.HistoryWarning) as caught:
        for _ in range(100):
            write(store)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("name", ["x", None])
def test_attributes_that_are_too_large_only_together_are_refused(disk, name):
    mine, rival = attr("mine", "m" * 600_000, name), attr("theirs", "t" * 600_000, name)
    expected = in_turn(disk, rival)
    with pytest.raises(arraystore.InvalidError, match="1 MiB"):
        race(disk, mine, rival)
    assert contents(disk) == expected
