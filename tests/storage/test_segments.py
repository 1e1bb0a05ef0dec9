import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from arraystore import CorruptionError, InvalidError, StorageError
from arraystore.runtime import counters
from arraystore.storage import sink as sink_module
from arraystore.storage.codecs import Codec
from arraystore.storage.history.access import create_repository, open_repository
from arraystore.storage.refs import MAX_BLOCK_BYTES, MAX_CHILDREN, REF, as_refs, child_count
from arraystore.storage.segments import advise, read_block, read_blocks, seal
from tests.storage.stores import bases, commit, current, file_of, put_value
from tools.prove.simulator import Simulator


@pytest.fixture
def repo(tmp_path):
    return create_repository(tmp_path / "x.arr")


@pytest.fixture
def sink(repo):
    return repo.sink(repo.newest())


def test_blocks_from_many_threads_segments_and_codecs(repo, sink, monkeypatch):
    monkeypatch.setattr(sink_module, "SEGMENT_BYTES", 50_000)

    def append(seed):
        rng = np.random.default_rng(seed)
        blocks = [rng.bytes(n) if n % 2 else bytes([seed]) * n for n in [0, *rng.integers(1, 3000, 9)]]
        data = np.frombuffer(b"pad" + b"".join(blocks), np.uint8)
        codec = [None, Codec("lz4"), Codec("zstd", True, True, 4)][seed % 3]
        return blocks, sink.append(seal(data, np.cumsum([3, *map(len, blocks)]), codec))

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(append, range(30)))
    blocks = [block for some, _ in results for block in some]
    refs = np.concatenate([some for _, some in results])
    assert len(bases(repo)) > 3 and len(set(refs["codec"])) == 3
    assert sink.bytes_written == refs["length"].sum()

    order = np.random.default_rng(0).permutation(len(refs))
    buffer = np.full((len(refs), 3000), 7, np.uint8)
    before = dict(counters.totals)
    advise(repo.files, refs[order])
    read_blocks(repo.files, refs[order], buffer.reshape(-1), np.arange(len(refs)) * 3000)
    assert [row.tobytes() for row in buffer] == [blocks[i].ljust(3000, b"\7") for i in order]
    assert counters.totals["blocks_read"] - before["blocks_read"] == len(refs)
    assert counters.totals["bytes_read"] - before["bytes_read"] == sink.bytes_written


def test_seal_copies_nothing_and_stores_noise_as_it_is():
    data = np.frombuffer(np.random.default_rng(0).bytes(500) + bytes(500), np.uint8)
    bounds = np.array([0, 500, 1000])
    assert np.shares_memory(seal(data, bounds, None).data, data)
    assert seal(data, bounds, Codec("lz4")).refs["codec"].tolist() == [0, 1]


def test_nothing_to_write_makes_no_segment(repo, sink):
    refs = sink.append(seal(np.empty(0, np.uint8), np.array([0]), Codec("lz4")))
    read_blocks(repo.files, refs, np.empty(0, np.uint8), np.empty(0, np.int64))
    sink.sync()
    assert bases(repo) == []


@pytest.mark.parametrize("codec", [None, Codec("zstd")])
def test_the_envelope(repo, sink, codec):
    children = as_refs(*[sink.put(b"")] * 20)
    ref = sink.put(b"payload", children, codec)
    assert child_count(ref) == 20
    assert read_block(repo.files, ref) == children.tobytes() + b"payload"
    assert read_block(repo.files, children[0].tobytes()) == b""


def test_limits(repo, sink):
    with pytest.raises(InvalidError, match="limit"):
        sink.put(bytes(MAX_BLOCK_BYTES + 1))
    with pytest.raises(InvalidError, match="limit"):
        sink.put(b"", np.zeros(MAX_CHILDREN + 1, REF))
    assert bases(repo) == []


@pytest.mark.parametrize(("field", "value"), [("size", 99), ("size", 2**31), ("codec", 9), ("codec", 1)])
def test_a_reference_that_makes_no_sense(repo, sink, field, value):
    refs = as_refs(sink.put(b"0123456789")).copy()
    refs[field] = value
    with pytest.raises(CorruptionError, match=file_of(refs.tobytes())):
        read_block(repo.files, refs.tobytes())


def test_abort_deletes_and_closes(repo, sink):
    sink.put(b"x")
    sink.abort()
    sink.abort()
    assert bases(repo) == []
    with pytest.raises(InvalidError):
        sink.put(b"x")


def test_a_sink_survives_a_short_write():
    disk = Simulator()
    repo = create_repository(disk)
    sink = repo.sink(repo.newest())
    first = sink.put(b"first")
    disk.fail_at(0)
    with pytest.raises(StorageError):
        sink.put(b"half of this is written")
    commit(repo, repo.newest(), sink, {"x": put_value(sink, b"second"), "first": first})
    survivor = open_repository(disk.after_power_loss())
    assert (read_block(survivor.files, first), current(survivor)) == (b"first", b"second")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_the_segments_alone(repo, sink):
    root = put_value(sink, b"parent")
    if (pid := os.fork()) == 0:
        refused = 0
        try:
            for call in (lambda: sink.put(b"child"), sink.sync):
                try:
                    call()
                except InvalidError:
                    refused += 1
            sink.abort()
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 2
    assert repo.files.size(file_of(root)) == sink.bytes_written
    commit(repo, repo.newest(), sink, {"x": root})
    assert current(repo) == b"parent"
