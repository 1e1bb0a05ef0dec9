"""What this release does with a store that a later one has written to."""

import json
import struct
from datetime import timedelta

import google_crc32c
import numcodecs
import numpy as np
import pytest

import arraystore
from arraystore import CorruptionError, UnsupportedError
from tests import internals
from tests.cli.command import STORE_COMMANDS, fail

DATA = np.arange(4000.0).reshape(-1, 4)
NEWER = "; upgrade arraystore"


def seal(file, payload, number=2):
    covered = struct.pack("<I", number) + payload
    file.write_bytes(b"ARRSTORE" + struct.pack("<I", google_crc32c.value(covered)) + covered)


def give_higher_number(file):
    seal(file, b"\xff need not be JSON, or anything else that is known today", 3)


def give_unknown_feature(file):
    seal(file, b'{"features": ["novel"], "roots": "any other key may have changed"}')


@pytest.fixture(params=[give_higher_number, give_unknown_feature])
def make_newer(request):
    return request.param


def put(file, keys, value):
    """Set one value in a version file, and keep its checksum good."""
    holder = fields = json.loads(file.read_bytes()[16:])
    for key in keys[:-1]:
        holder = holder[key]
    holder[keys[-1]] = value(fields) if callable(value) else value
    seal(file, json.dumps(fields).encode())


def files_in(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.fixture
def place(fast_folder):
    """Versions 0 to 3 and a tag. A vacuum would have versions and a segment to delete."""
    with arraystore.save(fast_folder / "x.arr", DATA, encoding="float16", codec="zstd") as x:
        x.tag("first")
        x[...] = 1
        x[...] = 2
    return fast_folder / "x.arr"


def later_commit(place):
    (place / "versions/4").write_bytes((place / "versions/3").read_bytes())
    put(place / "versions/4", ["number"], 4)
    return place / "versions/4"


def without_locks(place):
    return internals.find("vacuum_by_floor")(
        internals.find("open_repository")(place), 1, timedelta(0), False, None
    )


@pytest.mark.parametrize("acknowledged", [False, True])
def test_a_newer_format_is_refused_everywhere_and_nothing_changes(place, make_newer, acknowledged):
    x = arraystore.open(place, "r+")
    make_newer(later_commit(place))
    if acknowledged:
        (place / "versions/4.ok").touch()
        (place / "versions/HEAD").write_bytes(b"%020d\n" % 4)
    before = files_in(place)
    for call in (
        lambda: arraystore.open(place),
        lambda: arraystore.open(place, version=4),
        lambda: arraystore.Store(place, mode="a"),
        lambda: arraystore.save(place, DATA, overwrite=True),
        lambda: x.append(DATA),
        lambda: x.attrs.update(a=1),
        lambda: x.restore(1),
        lambda: x.tag("late"),
        lambda: x.vacuum(keep=1),
        lambda: x.vacuum(keep=1, dry_run=True),
        lambda: without_locks(place),
        *(x.refresh, x.history, x.verify, x.compact),
    ):
        with pytest.raises(UnsupportedError, match=NEWER):
            call()
    for command in STORE_COMMANDS:
        assert NEWER in fail(command, place, *["--keep", 1] * (command == "vacuum"))
    for arguments in ("copy", place, place.parent / "copy"), ("export", place, place.parent / "x.npy"):
        assert NEWER in fail(*arguments)
    assert files_in(place.parent) == before
    # Versions that are asked for by name, or are open, still read.
    assert (x[...] == 2).all() and (arraystore.open(place, version=2)[...] == 1).all()


def test_a_newer_format_is_refused_in_a_bucket(s3_path, tmp_path, make_newer):
    x, files = arraystore.save(s3_path, DATA), internals.files_at(s3_path)
    make_newer(tmp_path / "2")
    files.note("versions/2", (tmp_path / "2").read_bytes())
    before = files.sizes("versions"), files.sizes("segments")
    for call in (
        lambda: arraystore.open(s3_path),
        lambda: x.append(DATA),
        lambda: x.vacuum(keep=1, older_than=timedelta(0)),
        *(x.refresh, x.history, x.verify, x.compact),
    ):
        with pytest.raises(UnsupportedError, match=NEWER):
            call()
    assert (files.sizes("versions"), files.sizes("segments")) == before


def test_a_transaction_does_not_commit_over_a_newer_format(place, make_newer):
    x = arraystore.open(place, "r+")
    with pytest.raises(UnsupportedError, match=NEWER), x.transaction():
        x[...] = 3
        make_newer(later_commit(place))
    assert not (place / "versions/5").exists()


def test_a_newer_tag_keeps_every_segment(place, make_newer):
    make_newer(place / "tags/first")
    x, segments = arraystore.open(place, "r+"), files_in(place / "segments")
    for call in (
        lambda: arraystore.open(place, version="first"),
        lambda: x.tags,
        lambda: x.copy_to(place.parent / "copy"),
        *(x.history, x.verify),
        lambda: x.vacuum(keep=1),
        lambda: without_locks(place),
    ):
        with pytest.raises(UnsupportedError, match=NEWER):
            call()
    assert files_in(place / "segments") == segments and not (place.parent / "copy").exists()


@pytest.mark.parametrize("locks", [False, True])
def test_vacuum_does_not_expire_a_newer_version(place, make_newer, locks):
    make_newer(place / "versions/2")
    before = files_in(place / "segments"), (place / "versions/2").read_bytes()
    with pytest.raises(UnsupportedError, match=NEWER):
        arraystore.open(place, "r+").vacuum(keep=1) if locks else without_locks(place)
    assert (files_in(place / "segments"), (place / "versions/2").read_bytes()) == before


def test_recovery_does_not_commit_over_a_newer_format(place, make_newer):
    make_newer(later_commit(place))
    for damaged_on_top in False, True:
        if damaged_on_top:
            (place / "versions/5").write_bytes(b"damaged")
        before = files_in(place)
        with pytest.raises(UnsupportedError, match=NEWER):
            arraystore.Store(place, "r+", version=1).restore(1)
        assert files_in(place) == before


def test_the_refusal_says_what_is_missing(place):
    give_higher_number(later_commit(place))
    with pytest.raises(UnsupportedError, match="has format 3 and this release reads up to format 2"):
        arraystore.open(place)
    give_unknown_feature(place / "versions/4")
    with pytest.raises(UnsupportedError, match="needs the feature 'novel'"):
        arraystore.open(place)


@pytest.mark.parametrize("features", [None, "novel", [1], {"novel": True}])
def test_features_that_are_not_a_list_of_names_are_damage(place, features):
    put(place / "versions/3", ["features"], features)
    with pytest.raises(CorruptionError, match="bad features"):
        arraystore.open(place)


@pytest.mark.parametrize("number", [0, 1, 3])
def test_a_damaged_format_number_is_damage(place, number):
    data = bytearray((place / "versions/3").read_bytes())
    data[12] = number
    (place / "versions/3").write_bytes(data)
    with pytest.raises(CorruptionError):
        arraystore.open(place)


RECORD = ("body", "arrays", "data")
NOVELTIES = [
    (("novel",), 1),
    (("body", "novel"), 1),
    (("body", "changes", "data", "novel"), 1),
    (("roots", "novel/data"), lambda fields: fields["roots"]["array/data"]),
    ((*RECORD, "novel"), 1),
    *(((*RECORD, part, "novel"), 1) for part in ("layout", "lossy", "codec")),
    *(((*RECORD, key), "novel") for key in ("dtype", "order", "encoding", "codec")),
    ((*RECORD, "layout", "name"), "novel"),
    ((*RECORD, "lossy", "format"), "novel"),
    ((*RECORD, "codec", "compressor"), "novel"),
]


@pytest.mark.parametrize(("keys", "value"), NOVELTIES, ids=[".".join(keys) for keys, _ in NOVELTIES])
def test_an_unknown_key_or_name_is_refused_and_not_dropped(place, keys, value):
    x = arraystore.open(place, "r+")
    put(later_commit(place), keys, value)
    before = files_in(place)
    for call in lambda: arraystore.open(place), lambda: x.append(DATA), x.compact, lambda: x.vacuum(keep=1):
        with pytest.raises(UnsupportedError, match=r"novel.*release"):
            call()
    assert files_in(place) == before


def test_notes_and_unknown_files_are_left_alone(place):
    put(place / "versions/3", ["_author"], {"any": "JSON"})
    strangers = [place / folder / ".novel" for folder in ("", "versions", "tags", "segments")]
    strangers += [place / "versions/1.novel", place / "segments/0-0123456789abcdef.novel"]
    for file in strangers:
        file.write_bytes(b"kept")
    with arraystore.open(place, "r+") as x:
        x[0] = 3
        assert x.vacuum(keep=1).segments_removed
        x.verify()
    assert all(file.exists() for file in strangers)
    assert b"_author" not in (place / "versions/4").read_bytes()


def test_settings_of_a_newer_numcodecs_stop_only_writes_to_that_array(place):
    put(place / "versions/3", [*RECORD, "codec", "settings"], {"novel": 1})
    with arraystore.Store(place, mode="r+") as store:
        assert (store["data"][...] == 2).all()
        store.save("other", DATA)
        with pytest.raises(UnsupportedError, match=r"numcodecs .* refuses the zstd settings.*upgrade"):
            store["data"][...] = DATA
        assert (store["data"][...] == 2).all()
    assert b'"settings":{"novel":1}' in (place / "versions/4").read_bytes()


def test_numpy_numbers_in_codec_settings_are_stored_as_json(fast_path):
    arraystore.save(fast_path, DATA, codec=numcodecs.GZip(np.int64(3)))
    assert b'"settings":{"level":3}' in (fast_path / "versions/1").read_bytes()
