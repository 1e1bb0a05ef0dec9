import pytest

from arraystore import CorruptionError, io_stats
from arraystore.storage.cleanup.vacuum import vacuum
from arraystore.storage.history.access import open_repository
from arraystore.storage.verify import find_damage
from tests.storage.stores import assert_sound, current, file_of, filled, restore, value_of


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1 << position % 8
    file.write_bytes(data)


def summary(repo):
    return sorted({(damage.file, damage.versions, damage.tags) for damage in find_damage(repo).damage})


def test_shared_blocks_are_read_once(tmp_path):
    repo = filled(tmp_path, 2)
    restore(repo, repo.pin(1))
    repo.tag("t", repo.pin(2))
    before, calls = io_stats()["blocks_read"], []
    found = find_damage(repo, lambda *call: calls.append(call))
    assert (found.versions, found.tags, found.blocks, found.bytes, found.damage) == (4, 1, 6, 188, [])
    assert io_stats()["blocks_read"] - before == 6
    assert calls == sorted(calls) and calls[-1] == (188, 188)


@pytest.mark.parametrize("harm", ["delete", "truncate", "flip", "swap"])
def test_a_damaged_segment(tmp_path, harm):
    repo = filled(tmp_path, 2)
    repo.tag("t", restore(repo, repo.pin(1)))
    name = file_of(repo.newest().version.roots["x"])
    file = tmp_path / name
    data = file.read_bytes()
    if harm == "delete":
        file.unlink()
    elif harm == "flip":
        flip(file, 3)
    else:
        file.write_bytes(data[:-1] if harm == "truncate" else data[7:14] + data[:7] + data[14:])
    with pytest.raises(CorruptionError, match=name):
        current(repo)
    assert summary(repo) == [(name, (1, 3), ("t",))]
    assert len(find_damage(repo).damage) == (2 if harm == "swap" else 1)
    assert value_of(repo, repo.pin(2).version) == b"value 2"


@pytest.mark.slow
def test_every_byte_is_under_a_checksum(tmp_path):
    repo = filled(tmp_path, 1)
    repo.tag("t", repo.newest())
    for name in ("versions/1", "tags/t", file_of(repo.newest().version.roots["x"])):
        for position in range(repo.files.size(name)):
            flip(tmp_path / name, position)
            assert [damage.file for damage in find_damage(repo).damage] == [name]
            flip(tmp_path / name, position)
    assert_sound(repo)


def test_all_damage_is_listed(tmp_path):
    repo = filled(tmp_path, 7)
    repo.tag("t", repo.pin(1))
    vacuum(repo, keep=6)
    segment = file_of(repo.pin("t").version.roots["x"])
    flip(tmp_path / segment, 0)
    flip(tmp_path / "versions/2", 20)
    for name in ("4", "4.ok", "7"):
        (tmp_path / "versions" / name).unlink()
    assert summary(open_repository(tmp_path)) == [
        (segment, (), ("t",)),
        *((f"versions/{number}", (number,), ()) for number in (2, 4, 7)),
    ]


def test_swapped_and_foreign_files(tmp_path):
    path, other = tmp_path / "x", tmp_path / "other"
    repo = filled(path, 3)
    filled(other, 3)
    repo.tag("a", repo.pin(1))
    (path / "tags/a").rename(path / "tags/b")
    (path / "versions/1").write_bytes((path / "versions/2").read_bytes())
    (path / "versions/3").write_bytes((other / "versions/3").read_bytes())
    for name in (1, "b"):
        with pytest.raises(CorruptionError, match="it holds"):
            repo.pin(name)
    assert {"tags/b", "versions/1", "versions/3"} <= {file for file, _, _ in summary(repo)}
