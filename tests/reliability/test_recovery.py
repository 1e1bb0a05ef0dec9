"""Each error about damage says what to run, and running just that mends the store."""

import datetime
import shlex
import threading

import numpy as np
import pytest
from click.testing import CliRunner

import arraystore
from arraystore import ConflictError, CorruptionError, Store
from tests import internals
from tests.cli.command import main
from tools.prove.simulator import Simulator, crashes

NOW = datetime.timedelta(0)

last_error = []  # a prompt keeps it, and all that its frames hold


everywhere = pytest.mark.parametrize("place", ["disk", "no locks", "bucket"], indirect=True)


@pytest.fixture(params=["disk", "no locks"])
def place(request, fast_folder):
    if request.param == "bucket":
        return request.getfixturevalue("s3_url")
    if request.param == "no locks":
        internals.replace(request.getfixturevalue("monkeypatch"), is_local_disk=lambda *_: False)
    return str(fast_folder / "it's a store.arr")


@pytest.fixture
def disk(fast_folder):
    return str(fast_folder / "it's a store.arr")


def filled(place, versions=4):
    """Version n holds n in every cell. They are too many for a log."""
    with arraystore.save(place, np.full(2000, 1)) as x:
        for number in range(2, versions + 1):
            x[:] = number
    return internals.files_at(place)


def value(place, version=None):
    arraystore.clear_cache()
    (found,) = set(arraystore.open(place, version=version)[:].tolist())
    return found


def harm(files, path, how="flip"):
    data = files.read(path)
    if how != "flip":
        files.remove(path)
    if how != "delete":
        files.note(path, data[:20] if how == "truncate" else bytes([data[0] ^ 1]) + data[1:])


def segment(files, version):
    (name,) = (name for name in files.names("segments") if name.startswith(f"{version - 1}-"))
    return f"segments/{name}"


def message(call, *arguments):
    arraystore.clear_cache()
    try:
        call(*arguments)
    except CorruptionError as error:
        last_error[:] = [error]
        return str(error)
    pytest.fail("no damage was reported")


def command(*words):
    return CliRunner().invoke(main, words, catch_exceptions=False)


def verify_message(place):
    last_error.clear()  # this error would take its place
    result = command("verify", place)
    assert result.exit_code == 1
    return result.output


def follow(text, shell=False):
    start = "  arraystore " if shell else "  arraystore."
    steps = [line.strip() for line in text.splitlines() if line.startswith(start)]
    assert steps, text
    for step in steps:
        if shell:
            assert command(*shlex.split(step)[1:]).exit_code == 0
        else:
            exec(step, {"arraystore": arraystore, "datetime": datetime})
    last_error.clear()


def numbers(place):
    return [each.version for each in Store(place).history() if each.operation != "vacuum"]


def assert_as_new(place):
    """It verifies, takes writes, and a vacuum leaves only what the last write needs."""
    with arraystore.open(place, "r+") as x:
        x.verify()
        x[:] = 99
        x.vacuum(keep=1, older_than=NOW)
        x.verify()
    assert value(place) == 99
    assert len(internals.files_at(place).names("segments")) == 1


@pytest.mark.parametrize(("how", "shell"), [("flip", False), ("delete", True)])
@everywhere
def test_a_damaged_newest_version(place, how, shell):
    files = filled(place)
    harm(files, "versions/4", how)
    before = {f"{folder}/{name}" for folder in ("versions", "segments") for name in files.names(folder)}
    before = {path: files.read(path) for path in before - {"versions/HEAD"}}
    text = command("ls", place).output if shell else message(arraystore.open, place)
    assert "versions/4" in text and "version 3" in text
    follow(text, shell)
    assert {path: files.read(path) for path in before} == before
    assert (value(place), value(place, 2), numbers(place)) == (3, 2, [0, 1, 2, 3, 5])
    assert_as_new(place)


def test_a_kept_error_pins_nothing(disk):
    pytest.importorskip("dask.array")  # which changes how exceptions are copied
    harm(filled(disk), "versions/4", "delete")
    with pytest.raises(CorruptionError) as caught:
        arraystore.open(disk)
    follow(str(caught.value))
    assert_as_new(disk)


def test_several_damaged_versions_at_the_end(disk):
    files = filled(disk, 5)
    for number, how in ((3, "truncate"), (4, "delete"), (5, "delete")):
        harm(files, f"versions/{number}", how)
    follow(verify_message(disk), shell=True)
    assert (value(disk), numbers(disk)) == (2, [0, 1, 2, 6])
    assert_as_new(disk)


def test_the_data_of_an_abandoned_version_stays_as_long_as_it_does(place):
    files = filled(place)
    sound = files.read("versions/4")
    harm(files, "versions/4")
    follow(message(Store, place))
    result = Store(place, "r+").vacuum(keep=2, older_than=NOW)
    assert (result.versions_removed, result.segments_removed) == (4, 0) and result.bytes_waiting
    files.note("versions/4", sound)
    assert (value(place, 4), value(place)) == (4, 3)
    assert_as_new(place)


@pytest.mark.parametrize("how", ["flip", "delete"])
def test_only_a_tag_is_left(disk, how):
    files = filled(disk, 2)
    with arraystore.open(disk, "r+") as x:
        x.tag("good")
        x[:] = 3
        x.vacuum(keep=1)
    harm(files, "versions/3", how)
    follow(message(Store, disk))
    assert (value(disk), numbers(disk)) == (2, [2, 4])
    Store(disk, "r+").untag("good")
    assert_as_new(disk)


def test_nothing_is_left(disk):
    files = filled(disk)
    Store(disk, "r+").vacuum(keep=1)
    harm(files, "versions/4")
    assert "backup" in message(Store, disk) and "backup" in verify_message(disk)


@pytest.mark.slow
@pytest.mark.parametrize("hint", [b"7", b"9000000004"])
def test_a_head_in_a_bucket_that_points_too_far(s3_url, hint):
    filled(s3_url).note("versions/HEAD", hint)
    follow(verify_message(s3_url))
    assert value(s3_url) == 4
    assert_as_new(s3_url)


def test_damaged_blocks_of_the_newest_version(place):
    files = filled(place)
    Store(place, "r+").tag("bad")
    harm(files, segment(files, 4))
    assert "run verify" in message(value, place)
    follow(verify_message(place), shell=True)
    assert value(place) == 3
    assert_as_new(place)


def test_a_damaged_record_of_writes_loses_no_values(disk):
    x = arraystore.save(disk, np.zeros(30_000, int))
    x[np.arange(0, 30_000, 10)] = 1
    offset = internals.write_record_offset(x)
    x.close()
    files = internals.files_at(disk)
    data = bytearray(files.read(segment(files, 2)))
    data[offset] ^= 1
    files.note(segment(files, 2), data)
    follow(verify_message(disk))
    assert arraystore.open(disk)[:].sum() == 3000
    assert_as_new(disk)


@pytest.mark.parametrize("how", ["flip", "delete"])
@everywhere
def test_a_damaged_old_version_goes_with_no_later_one(place, how):
    files = filled(place)
    harm(files, "versions/2", how)
    text = message(lambda: Store(place, "r+").vacuum(keep=4, older_than=NOW))
    assert text == message(value, place, 2) == message(numbers, place)
    follow(text)
    assert numbers(place) == [3, 4]
    assert_as_new(place)


@pytest.mark.parametrize("victim", ["versions/0", "versions/2", "segment"])
def test_verify_says_how_to_drop_damaged_history(disk, victim):
    files = filled(disk)
    harm(files, segment(files, 2) if victim == "segment" else victim, "delete")
    follow(verify_message(disk))
    assert numbers(disk) == ([1, 2, 3, 4] if victim == "versions/0" else [3, 4])
    assert_as_new(disk)


def test_a_lost_oldest_version_is_not_taken_for_an_expired_one(disk):
    files = filled(disk)
    Store(disk, "r+").vacuum(keep=3)
    harm(files, "versions/2", "delete")
    assert "versions/2" in message(value, disk, 2) == message(numbers, disk)


@pytest.mark.parametrize("number", [2, 4])
def test_a_misplaced_tombstone_is_not_taken_for_an_expiry(disk, number):
    files = filled(disk)
    files.remove(f"versions/{number}")
    files.note(f"versions/{number}", b"EXPIRED " + 32 * b"a" + b"\n")
    for text in (message(value, disk, number), message(numbers, disk), verify_message(disk)):
        assert f"versions/{number}" in text
    follow(text)
    assert_as_new(disk)


def test_a_damaged_tag(place):
    files = filled(place, 2)
    Store(place, "r+").tag("t")
    harm(files, "tags/t")
    follow(message(lambda: Store(place, "r+").vacuum(keep=1)), shell=True)
    ((retired, _),) = internals.find("removed_tags")(files)
    try:
        Store(place, "r+").vacuum(keep=1)
    except CorruptionError as error:  # without locks, a removed tag is kept for the grace period
        assert retired in str(error)
        follow(str(error))
    assert not internals.find("removed_tags")(files)
    assert_as_new(place)


@pytest.mark.slow
def test_a_lost_floor_is_worked_out_again(s3_url):
    files = filled(s3_url)
    Store(s3_url, "r+").vacuum(keep=2, older_than=NOW)
    harm(files, "versions/5")
    follow(message(Store, s3_url))
    assert (value(s3_url), numbers(s3_url)) == (4, [3, 4, 6])
    assert_as_new(s3_url)


@pytest.mark.parametrize(("how", "later"), [("flip", False), ("delete", False), ("flip", True)])
def test_a_write_from_before_the_recovery_does_not_commit(place, how, later):
    files = filled(place, 2)
    x = arraystore.open(place, "r+")
    with pytest.raises(ConflictError, match="damaged"), x.transaction():
        x.append([7])
        if later:
            arraystore.open(place, "r+")[:] = 3
        harm(files, f"versions/{2 + later}", how)
        follow(message(Store, place))
    x.append([1 + later])
    assert (value(place), len(x)) == (1 + later, 2001)


def test_racing_recoveries(disk):
    harm(filled(disk), "versions/4", "delete")
    text, start = message(Store, disk), threading.Barrier(4)
    done = []

    def mend(number):
        start.wait()
        follow(text)
        done.append(number)

    threads = [threading.Thread(target=mend, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(done), value(disk), numbers(disk)) == (4, 3, [0, 1, 2, 3, 5, 6, 7, 8])
    assert_as_new(disk)


@pytest.mark.parametrize("how", ["flip", "delete"])
def test_a_crash_at_any_step_of_a_recovery(how):
    def recover(disk):
        Store(disk, "r+", version=1).restore(1)

    start = Simulator()
    harm(filled(start, 2), "versions/2", "delete")
    if how == "flip":
        writer = start.create("versions/2")
        writer.write(b"garbage")
        writer.sync()
    start.sync_folder("versions")
    outcomes = set()
    for disk, finished in crashes(start, recover, seeds=2):
        try:
            outcomes.add(value(disk))
        except CorruptionError as error:
            assert not finished and "version=1).restore(1)" in str(error)
            outcomes.add(None)
            recover(disk)
        assert value(disk) == 1
        Store(disk).verify()
    assert outcomes == {None, 1}


def test_only_a_store_opened_to_write_can_restore_from_a_fixed_version(disk):
    filled(disk)
    with pytest.raises(arraystore.ReadOnlyError):
        Store(disk, version=2).restore(2)
    old = Store(disk, "r+", version=2)
    old.restore(3)
    assert (old.version, value(disk)) == (2, 3)
