"""A first write that fails leaves no store, unless somebody else has a use for it."""

import numpy as np
import pytest

import arraystore
from arraystore import Store
from tests import internals
from tools.prove.simulator import Simulator


def fail(path, meanwhile=lambda: None, source=None):
    def interrupt(done, total):
        meanwhile()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        if source is None:
            arraystore.save(path, np.arange(1000), progress=interrupt)
        else:
            arraystore.import_file(source, path, progress=interrupt)


def test_a_failed_save_leaves_nothing(tmp_path):
    fail(tmp_path / "x.arr")
    assert list(tmp_path.iterdir()) == []


def test_a_bad_value_late_in_the_data_leaves_nothing(tmp_path):
    batches = iter([(np.array([[0, 0]]), np.ones(1)), (np.array([[9, 0]]), np.ones(1))])
    with pytest.raises(arraystore.Error):
        arraystore.save(tmp_path / "x.arr", batches, shape=(3, 3))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("imported", [False, True])
def test_an_empty_folder_stays_empty(tmp_path, imported):
    np.save(tmp_path / "m.npy", np.arange(1000))
    (tmp_path / "x.arr").mkdir()
    fail(tmp_path / "x.arr", source=tmp_path / "m.npy" if imported else None)
    assert list((tmp_path / "x.arr").iterdir()) == []


def test_an_empty_store_that_was_there_stays(path):
    Store(path, "a").close()
    fail(path)
    assert Store(path).version == 0


def test_a_store_that_another_has_open_stays(path):
    others = []
    fail(path, lambda: others.append(Store(path, "r+")))
    assert others[0].save("theirs", np.ones(3))[...].tolist() == [1, 1, 1]


def test_a_store_that_another_wrote_to_stays(path):
    fail(path, lambda: arraystore.create(path, 3, name="theirs").close())
    assert list(Store(path)) == ["theirs"]


def test_without_locks_the_store_stays():
    disk = Simulator(locks=False)
    fail(disk)
    assert list(Store(disk)) == []


@pytest.mark.parametrize(
    ("call", "pattern"), [("remove", r"\.create-\w+"), ("remove", "segments"), ("remove", "")]
)
def test_another_may_create_the_store_while_it_is_taken_back(call, pattern):
    disk = Simulator()
    disk.before(call, pattern, lambda: arraystore.save(disk, np.ones(3), name="theirs").close())
    fail(disk)
    assert not disk.hooks_left
    assert Store(disk.after_power_loss())["theirs"][...].tolist() == [1, 1, 1]


def test_a_store_taken_back_just_as_another_opens_it_is_made_again(path, monkeypatch):
    def create_beside_a_failure(location):
        monkeypatch.undo()
        found = []
        fail(path, lambda: found.append(internals.find("create_repository")(location)))
        assert not path.exists()
        return found[0]

    internals.replace(monkeypatch, create_repository=create_beside_a_failure)
    assert arraystore.save(path, np.ones(3))[...].tolist() == [1, 1, 1]
