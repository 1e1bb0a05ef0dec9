"""`copy_to(update=True)`: what it sends, and what it refuses."""

import shutil
from datetime import timedelta

import numpy as np
import pytest
import scipy.sparse

import arraystore
from arraystore import Store
from tests.cli.command import as_json, fail
from tests.upkeep.test_backup import contents

DATA = np.random.default_rng(0).random((20_000, 20))


@pytest.fixture
def target(fast_folder):
    return fast_folder / "copy.arr"


def read(path, version=None):
    arraystore.clear_cache()
    with arraystore.open(path, version=version) as x:
        x.verify()
        return x[...].toarray() if x.sparse else x[...]


@pytest.mark.parametrize("sparse", [False, True])
def test_an_update_sends_what_changed(fast_path, target, layout, sparse):
    model = DATA * (DATA < 0.5) if sparse else DATA.copy()
    given = scipy.sparse.csr_array(model) if sparse else model
    x = arraystore.save(fast_path, given, layout=layout, tile=(2048, 20))
    whole = x.copy_to(target, update=True).bytes_written
    assert x.copy_to(target, update=True).bytes_written == 0
    x[[5, 9000, 19_000], 3] = model[[5, 9000, 19_000], 3] = 7
    x.append(model[:10])
    x.vacuum(keep=1)
    assert 0 < x.copy_to(target, update=True).bytes_written < whole / 10
    np.testing.assert_array_equal(read(target), np.vstack([model, model[:10]]))
    encoded = x.compact().bytes_written
    x.vacuum(keep=1)
    Store(target, "r+").vacuum(keep=1)
    # Packing a tree cuts all its leaves anew, and so does merging listed cells.
    assert x.copy_to(target, update=True).bytes_written < (
        whole / 10 if (layout, sparse) == ("fragments", False) else 1.1 * encoded
    )
    np.testing.assert_array_equal(read(target), np.vstack([model, model[:10]]))


def test_moved_blocks_are_found_by_their_bytes_in_a_bucket(fast_path, s3_path):
    store, model = Store(fast_path, "a"), np.tile(DATA[:2048, :2], (40, 1))  # so its pages repeat
    with store.transaction():
        store.save("waste", DATA[:100])
        x = store.save("x", model, encoding="plain", tile=(8192, 2))
    whole = store.copy_to(s3_path).bytes_written
    del store["waste"]
    for row in (0, 50_000):
        x[row] = model[row] = -1
        store.compact()
        store.vacuum(keep=1)
        assert store.copy_to(s3_path, update=True).bytes_written < whole / 10
        assert Store(s3_path).version == store.version
        Store(s3_path, "r+").vacuum(keep=1, older_than=timedelta(0))
    np.testing.assert_array_equal(read(s3_path), model)


@pytest.mark.parametrize("first", [True, False])
def test_a_killed_run_is_taken_up_where_it_stopped(fast_path, fast_folder, target, first):
    x, left, data = arraystore.save(fast_path, DATA[:9]), fast_folder / "left.arr", np.vstack([DATA, -DATA])
    if not first:
        x.copy_to(target)
    x = arraystore.save(fast_path, data, tile=(1024, 20), overwrite=True)

    def kill(done, total):
        if done > 0.7 * total and not left.exists():
            shutil.copytree(target, left)

    whole = x.copy_to(target, update=not first, progress=kill).bytes_written
    if first:
        with pytest.raises(arraystore.ExistsError, match="another store"):
            arraystore.save(fast_folder / "other.arr", DATA[:9]).copy_to(left, update=True)
    else:
        np.testing.assert_array_equal(read(left), DATA[:9])
    (left / "receipts" / "torn").write_bytes(next((left / "receipts").iterdir()).read_bytes()[:-9])
    assert x.copy_to(left, update=True).bytes_written < whole / 2
    np.testing.assert_array_equal(read(left), data)


def test_a_failed_copy_leaves_the_blocks_that_another_has_taken_over(fast_path, target):
    x = arraystore.save(fast_path, DATA, tile=(1024, 20))

    def overtake(done, total):
        if done > total / 2 and not (target / "versions").exists():
            assert x.copy_to(target, update=True).bytes_written < 0.8 * total

    with pytest.raises(arraystore.ExistsError):
        x.copy_to(target, progress=overtake)
    np.testing.assert_array_equal(read(target), DATA)


def test_tags_follow_and_the_backups_own_stay(fast_path, target):
    x = arraystore.save(fast_path, np.zeros(3))
    for name in ("kept", "removed", "moved"):
        x.tag(name)
    x.copy_to(target)
    Store(target, "r+").tag("own")
    x.untag("removed"), x.untag("moved")
    x[0] = 1
    x.tag("moved")
    with x.transaction(message="two"):
        x[0] = 2
    assert as_json("copy", fast_path, target, "--update")["tags"] == x.tags
    assert [(each.version, each.message) for each in Store(target).history()] == [
        (1, None),
        (2, None),
        (3, "two"),
    ]
    x.tag("late")
    x.copy_to(target, update=True)
    assert {name: read(target, name)[0] for name in Store(target).tags} == {
        "kept": 0,
        "moved": 1,
        "late": 2,
        "own": 0,
    }
    x.tag("own")
    assert "of its own" in fail("copy", fast_path, target, "--update")
    x.copy_to(target, update=True, tags=False)
    assert len(Store(target).tags) == 4


def test_only_an_untouched_earlier_copy_is_updated(fast_path, fast_folder):
    x, other = (arraystore.save(path, np.zeros(3)) for path in (fast_path, fast_folder / "other"))
    x[0] = 1
    for source, name in ((other, "foreign"), (x, "written"), (x, "later")):
        source.copy_to(fast_folder / name)
    arraystore.open(fast_folder / "written", "r+")[1] = 5
    x[0] = 2
    before = contents(fast_folder)
    for name, reason in {
        "other": "not a copy",
        "foreign": "another store",
        "written": "written to",
        "": "exists",
    }.items():
        with pytest.raises(arraystore.ExistsError, match=reason):
            x.copy_to(fast_folder / name, update=True)
    assert "does not follow" in fail("copy", fast_path, fast_folder / "later", "--update", "--version", 1)
    assert contents(fast_folder) == before

    def write(done, total):
        arraystore.open(fast_folder / "later", "r+")[2] = 9

    with pytest.raises(arraystore.ExistsError, match="written to"):
        x.copy_to(fast_folder / "later", update=True, progress=write)
    np.testing.assert_array_equal(read(fast_folder / "later"), [1, 0, 9])


def test_the_keep_policy_holds_and_receipts_stay_few(fast_path, target):
    x = arraystore.save(fast_path, np.zeros(3), keep=2)
    for step in range(70):
        x[...] = -1
        x[...] = step
        x.copy_to(target, update=True)
    assert len(Store(target).history()) == 2 and len(list((target / "receipts").iterdir())) < 10
    assert read(target, x.version)[0] == 69
