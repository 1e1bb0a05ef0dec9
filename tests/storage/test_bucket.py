"""What only a bucket can show: settings, faults of the network, and the number of requests."""

import errno
import os
import pickle
import sys
import traceback
from dataclasses import replace

import numpy as np
import pytest

import arraystore
from arraystore import S3
from arraystore.runtime import budget
from arraystore.runtime.errors import (
    CorruptionError,
    ExistsError,
    InvalidError,
    StorageError,
    StoreNotFoundError,
)
from arraystore.storage.disk.files import SyncGuard, write_synced
from arraystore.storage.disk.local import files_at
from arraystore.storage.history.access import create_repository, open_repository
from arraystore.storage.refs import REF
from arraystore.storage.s3 import runtime
from tests.s3 import KEY, SECRET
from tests.storage.stores import assert_sound, bases, commit, current, filled, numbers, put_value, write


@pytest.mark.parametrize(
    ("url", "settings"),
    [
        ("s3://", {}),
        ("/tmp/x", {}),
        ("s3://key:hunter2@bucket/x", {}),
        ("s3://bucket/x?secret=hunter2", {}),
        ("s3://bucket/a//b", {}),
        ("s3://bucket/../b", {}),
        ("s3://bucket/x", {"endpoint": "127.0.0.1:9000"}),
        ("s3://bucket/x", {"endpoint": "http://key:hunter2@127.0.0.1"}),
        ("s3://bucket/x", {"secret_access_key": "hunter2"}),
        ("s3://bucket/x", {"access_key_id": "a", "secret_access_key": "hunter2\n"}),
        ("s3://bucket/x", {"access_key_id": "a", "secret_access_key": "hunter2", "anonymous": True}),
    ],
)
def test_bad_locations_are_refused_without_quoting_secrets(url, settings):
    with pytest.raises(InvalidError) as caught:
        S3(url, **settings)
    assert "hunter2" not in str(caught.value)


def test_a_url_mangled_by_pathlib_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidError, match="pathlib"):
        arraystore.save(type(tmp_path)("s3://bucket/x"), [1])


def test_a_missing_extra_says_what_to_install(s3_path, monkeypatch):
    monkeypatch.setattr(runtime, "_process", runtime._Process())
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[s3\]"):
        arraystore.open(s3_path)


def test_secrets_stay_out_of_reprs_errors_and_the_store(s3_path, proxy):
    location = proxy.to(s3_path)
    x = arraystore.save(location, [1, 2])
    files = files_at(s3_path)
    texts = [repr(x), x.path, repr(location), str(location), repr(files), str(files.read("versions/1"))]
    proxy.rule("", (403, f"<Error><Code>InvalidAccessKeyId</Code>{KEY} {SECRET}</Error>".encode()))
    with pytest.raises(StorageError, match="403 InvalidAccessKeyId") as caught:
        arraystore.open(location)
    assert caught.value.errno == errno.EACCES and caught.value.__context__ is None
    texts += traceback.format_exception(caught.value)
    assert not [text for text in texts if KEY in text or SECRET in text]


def test_settings_come_from_the_environment_unless_given(s3_path, s3_url, proxy, monkeypatch):
    x = arraystore.save(s3_url + "/", [1, 2])
    assert x.path == s3_url and SECRET.encode() not in pickle.dumps(x)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3_path.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-another")
    assert arraystore.open(proxy.to(s3_path)).shape == (2,)
    assert proxy.headers
    assert all(KEY in sent["authorization"] and "x-amz-security-token" not in sent for sent in proxy.headers)


def test_anonymous_requests_are_not_signed(s3_path, proxy):
    proxy.rule("", 403)
    with pytest.raises(StorageError):
        arraystore.open(S3(s3_path.url, endpoint=proxy.to(s3_path).endpoint, anonymous=True))
    assert [sent["authorization"] for sent in proxy.headers] == [None]


def test_places_that_are_not_stores(s3_path):
    for version in (None, 1, "tag"):
        with pytest.raises(StoreNotFoundError):
            arraystore.open(s3_path, version=version)
    with pytest.raises(StorageError, match="no such bucket"):
        arraystore.open(replace(s3_path, url="s3://absent/x"))
    files_at(s3_path).note("photo.jpg", b"x")
    with pytest.raises(ExistsError, match="not a store"):
        arraystore.save(s3_path, [1])


def test_odd_prefixes(s3_path):
    location = replace(s3_path, url=s3_path.url + "/d\u00e9j\u00e0 vu/50%+#1")
    repo = filled(location, 1)
    assert (numbers(repo), bases(repo), current(open_repository(location))) == ([0, 1], [0], b"value 1")


def test_opening_takes_three_requests_and_reading_writes_nothing(s3_path, proxy):
    x = arraystore.save(s3_path, np.arange(6))
    x.tag("t")
    arraystore.clear_cache()
    for version, requests in ((None, 3), (1, 1), ("t", 1)):
        proxy.reset()
        y = arraystore.open(proxy.to(s3_path), version=version)
        assert (y.shape, len(proxy.log)) == ((6,), requests)
    assert (y[:].tolist(), y.tags, len(y.history()), y.verify().tags) == (list(range(6)), {"t": 1}, 1, 1)
    y.vacuum(keep=1, dry_run=True)
    assert {line.split()[0] for line in proxy.log} <= {"GET", "HEAD"}


def test_head_is_only_a_hint_but_shows_a_lost_version(s3_path, proxy):
    files = filled(s3_path, 4).files
    for hint in (b"0", b"nonsense", b"3"):
        files.note("versions/HEAD", hint)
        proxy.reset()
        assert open_repository(proxy.to(s3_path)).newest().version.number == 4
    assert len(proxy.log) == 4
    files.note("versions/HEAD", b"4")
    files.remove("versions/4")
    with pytest.raises(CorruptionError, match="versions/4"):
        open_repository(s3_path).newest()


def test_keys_that_only_read(s3_path, proxy):
    arraystore.save(s3_path, [1, 2])
    x = arraystore.open(proxy.to(s3_path), "r+")
    proxy.rule("^(PUT|POST|DELETE)", 403, times=100)
    with pytest.raises(StorageError, match="check the keys"):
        x[0] = 5
    assert (x[:].tolist(), x.version) == ([1, 2], 1)


@pytest.mark.parametrize("status", [200, 501])
def test_a_server_without_conditional_puts_is_read_but_not_written(s3_path, proxy, status):
    arraystore.save(s3_path, [1, 2])
    proxy.rule("^PUT", status, times=100)
    x = arraystore.open(proxy.to(s3_path), "r+")
    with pytest.raises(arraystore.UnsupportedError, match="conditional puts"):
        x[0] = 5
    assert x[:].tolist() == [1, 2]
    assert {line.rpartition("/")[2] for line in proxy.log if line.startswith("PUT")} == {".probe"}


@pytest.mark.parametrize(("fault", "times"), [("lose", 1), ("lose", 99), ("drop", 1), (503, 2), (409, 1)])
def test_a_commit_is_made_once_whatever_happens_to_its_put(s3_path, proxy, fault, times):
    repo = create_repository(proxy.to(s3_path))
    proxy.rule("PUT .*/versions/1$", fault, times)
    assert write(repo, b"once").version.number == 1
    assert (numbers(repo), current(repo)) == ([0, 1], b"once")


def test_a_commit_of_unknown_outcome_keeps_its_segments(s3_path, proxy):
    repo = create_repository(proxy.to(s3_path))
    proxy.rule("PUT .*/versions/1$", lambda: proxy.rule("GET .*/versions/1$", 500, 99) or "lose", 99)
    with pytest.raises(StorageError, match="may or may not"):
        write(repo, b"made")
    assert current(open_repository(s3_path)) == b"made"


def test_losing_the_race_with_a_lost_reply(s3_path, proxy):
    repo = create_repository(proxy.to(s3_path))
    base = repo.newest()
    sink = repo.sink(base)
    write(open_repository(s3_path), b"winner")
    proxy.rule("PUT .*/versions/1$", "lose", 99)
    assert commit(repo, base, sink, {"x": put_value(sink, b"loser")}) is None
    sink.abort()
    assert (bases(repo), current(repo)) == ([0], b"winner")


def test_requests_are_retried_and_a_failed_upload_commits_nothing(s3_path, proxy):
    repo = create_repository(proxy.to(s3_path))
    proxy.rule("PUT .*/segments/", 500, 99)
    with pytest.raises(StorageError, match="500"):
        write(repo, b"lost")
    proxy.reset()
    proxy.rule("PUT .*/segments/", 503, 2)
    write(repo, b"kept")
    for fault in (503, 429, "drop", "cut"):
        arraystore.clear_cache()
        proxy.rule("GET .*/segments/", fault)
        assert current(repo) == b"kept"
    assert (numbers(repo), bases(repo)) == ([0, 1], [0])
    proxy.rule("", "drop", 99)
    with pytest.raises(StorageError, match="no answer"):
        repo.newest()
    assert_sound(open_repository(s3_path))


def test_listings_have_pages(s3_path, proxy):
    files = files_at(s3_path)
    names = {str(i) for i in range(60)}
    for name in names:
        files.note(f"many/{name}", b"x")
    assert set(files_at(proxy.to(s3_path)).names("many")) == names
    if "ARRAYSTORE_TEST_WEED" not in os.environ:  # the fixture gives moto small pages
        assert len(proxy.log) == 2


def test_neighbours_share_a_request_and_hints_are_used_once(s3_path, proxy):
    files, data = files_at(proxy.to(s3_path)), np.random.default_rng(0).bytes(1 << 20)
    write_synced(files, "segments/s", data, SyncGuard(""))
    refs = np.zeros(5, REF)
    refs["offset"], refs["length"] = [900_000, 0, 10, 5000, 900_010], 10
    for hinted in (False, True):
        proxy.reset()
        buffer, reserved = np.zeros(50, np.uint8), budget.state.reserved
        if hinted:
            files.advise("segments/s", refs)
        for part in (slice(2), slice(2, 5)) if hinted else (slice(5),):
            files.read_ranges("segments/s", refs[part], buffer, np.arange(5)[part] * 10)
        assert buffer.tobytes() == b"".join(data[at : at + 10] for at in refs["offset"].tolist())
        assert sorted(sent["range"] for sent in proxy.headers) == ["bytes=0-5009", "bytes=900000-900019"]
        assert budget.state.reserved <= reserved


def test_a_block_too_large_for_memory_goes_up_from_a_file(s3_path):
    arraystore.configure(memory="16MB")
    files, data = files_at(s3_path), np.random.default_rng(0).bytes(9 << 20)
    refs, buffer = np.zeros(1, REF), np.zeros(8, np.uint8)
    refs["offset"], refs["length"] = 5, 8
    writer = files.create("segments/s")
    writer.write(data[:9])
    writer.write(data[9:])
    files.read_ranges("segments/s", refs, buffer, np.zeros(1, np.int64))
    assert buffer.tobytes() == data[5:13]
    writer.sync()
    assert files_at(s3_path).read("segments/s") == data
    with pytest.raises(StorageError, match="once synced"):
        writer.write(b"more")


def test_a_commit_whose_retry_is_denied_keeps_its_segments(s3_path, proxy):
    repo = create_repository(proxy.to(s3_path))
    proxy.rule("PUT .*/versions/1$", "lose")
    proxy.rule("PUT .*/versions/[12]$", 403, 99)  # as when a token expires between two tries
    assert write(repo, b"made").version.number == 1
    with pytest.raises(StorageError, match="check the keys") as caught:
        write(repo, b"denied")
    assert caught.value.errno == errno.EACCES
    assert (bases(repo), current(open_repository(s3_path))) == ([0], b"made")


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION"])
def test_a_variable_with_a_line_ending_is_named_but_not_quoted(s3_url, monkeypatch, name):
    monkeypatch.setenv(name, "hunter2\r")
    with pytest.raises(InvalidError, match=name) as caught:
        arraystore.open(s3_url)
    assert "hunter2" not in str(caught.value)


def test_a_fork_under_an_unknown_obstore_says_what_to_do(s3_path, monkeypatch):
    files_at(s3_path)
    monkeypatch.setattr(runtime, "_process", runtime._Process(runtime._process))
    monkeypatch.delattr("obstore._obstore")
    with pytest.raises(arraystore.UnsupportedError, match="spawn"):
        arraystore.open(s3_path)


def test_a_creator_overtaken_by_a_copy_opens_the_copy(s3_path, proxy, path):
    x = arraystore.save(path, [1, 2])
    proxy.rule(r"PUT .*/\.probe$", lambda: x.copy_to(s3_path) and None)  # it has seen an empty prefix
    assert numbers(create_repository(proxy.to(s3_path))) == [1]
    assert arraystore.open(s3_path)[:].tolist() == [1, 2]


def test_a_copy_gives_way_to_a_creator_whose_put_is_on_its_way(s3_path, proxy, path):
    x, refusals = arraystore.save(path, [1, 2]), []

    def copy():
        with pytest.raises(ExistsError) as caught:
            x.copy_to(s3_path)
        refusals.append(caught.value)

    proxy.rule("PUT .*/versions/0$", copy)
    repo = create_repository(proxy.to(s3_path))
    assert (len(refusals), numbers(repo), bases(repo)) == (1, [0], [])


def test_a_failed_copy_or_creation_leaves_the_prefix_to_the_next_creator(s3_path, proxy, path):
    proxy.rule("PUT .*/(segments/|versions/0$)", 403, 99)
    with pytest.raises(StorageError):
        arraystore.save(path, [1, 2]).copy_to(proxy.to(s3_path))
    with pytest.raises(StorageError):
        create_repository(proxy.to(s3_path))
    assert numbers(create_repository(s3_path)) == [0]
