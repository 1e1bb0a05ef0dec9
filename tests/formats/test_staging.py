"""What imports and exports leave behind when they are killed, and who can read what they write."""

import errno
import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import arraystore
from arraystore import ExistsError, export_file, import_file
from tests import internals
from tests.cli.command import succeed
from tests.formats.peers import contents
from tests.paths import ROOT

DATA = np.arange(12.0).reshape(4, 3)
DIE = "lambda *_: os.kill(os.getpid(), 9)"
KILLED = {
    "import": f"arraystore.import_file('in.npy', 'dead.arr', progress={DIE})",
    "export": f"arraystore.export_file(arraystore.open('x.arr'), 'dead.npy', progress={DIE})",
}
BETWEEN_RENAMES = """
import pytest
from tests import internals
rename = internals.find("rename")
die = lambda files, a, b: os.kill(os.getpid(), 9) if a.endswith('new') else rename(files, a, b)
internals.replace(pytest.MonkeyPatch(), rename=die, exchange_paths=lambda *_: False)
arraystore.export_file(arraystore.open('x.arr'), 'out.lmdb', overwrite=True)
"""


@pytest.fixture
def x(fast_folder, monkeypatch):
    monkeypatch.chdir(fast_folder)
    before = os.umask(0o022)
    np.save("in.npy", DATA)
    yield arraystore.save("x.arr", DATA)
    os.umask(before)


def kill_during(code):
    done = subprocess.run(
        [sys.executable, "-c", f"import os, arraystore\n{code}"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    assert done.returncode == -signal.SIGKILL


def staging():
    return sorted(Path().glob("*porting-*"))


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.slow
@pytest.mark.parametrize("killed", KILLED)
def test_the_next_transfer_removes_what_a_killed_one_left(x, killed):
    kill_during(KILLED[killed])
    assert len(staging()) == 1
    if killed == "import":
        export_file(x, "other.npy")
    else:
        import_file("in.npy", "x.arr", name="other")
    assert not staging()


def test_a_live_transfer_keeps_its_folder_and_keeps_it_private(x):
    seen = []

    def meanwhile(done, total):
        import_file("in.npy", "inner.arr", overwrite=True)
        export_file(x, "inner.npy", overwrite=True)
        seen.append([mode(folder) for folder in staging()])

    export_file(x, "out.npy", progress=meanwhile)
    back = import_file("out.npy", "out.arr", progress=meanwhile)
    assert np.array_equal(back["data"][...], DATA)
    assert seen and all(modes == [0o700] for modes in seen) and not staging()


@pytest.mark.slow
def test_a_target_that_a_killed_export_had_moved_aside_comes_back(x):
    export_file(arraystore.save("old.arr", DATA[:1]), "out.lmdb")
    before = contents(Path("out.lmdb"))
    kill_during(BETWEEN_RENAMES)
    assert not os.path.exists("out.lmdb")
    with pytest.raises(ExistsError):
        export_file(x, "out.lmdb")
    assert contents(Path("out.lmdb")) == before and not staging()


@pytest.mark.parametrize("doubt", ["no locks", "another host"])
def test_where_a_free_lock_proves_nothing_a_folder_must_be_idle_for_long(x, monkeypatch, doubt):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "no locks")

    kill_during(KILLED["export"])
    if doubt == "no locks":
        monkeypatch.setattr("fcntl.flock", no_locks)
    else:
        monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "elsewhere", "", "", "")))
        internals.replace(monkeypatch, is_local_folder=lambda _: False)
    export_file(x, "a.npy")
    (folder,) = staging()
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (0, time.time() - 8 * 24 * 3600))
    export_file(x, "b.npy")
    assert not staging()


def test_a_folder_that_only_has_such_a_name_stays(x):
    Path("notes.exporting-0123abcd").mkdir()
    Path("notes.exporting-0123abcd/thesis.txt").write_text("mine")
    Path("link.importing-0123abcd").symlink_to("x.arr")
    export_file(x, "out.npy")
    assert Path("notes.exporting-0123abcd/thesis.txt").read_text() == "mine"
    assert np.array_equal(arraystore.open("link.importing-0123abcd")[...], DATA)


@pytest.mark.parametrize(("folder", "file"), [(0o755, 0o644), (0o750, 0o640), (0o700, 0o600)])
def test_a_result_is_as_private_as_its_source(x, folder, file):
    os.chmod("x.arr", folder)
    export_file(x, "out.npy")
    export_file(x, "out.lmdb")
    import_file("out.npy", "back.arr")
    succeed("convert", "x.arr", "converted.arr")
    assert list(map(mode, ["out.npy", "out.lmdb", "back.arr", "converted.arr"])) == [file, *[folder] * 3]


def test_replacing_a_private_file_leaves_it_private(x):
    os.chmod("in.npy", 0o600)
    export_file(x, "in.npy", overwrite=True)
    assert mode("in.npy") == 0o600
