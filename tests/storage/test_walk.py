"""Walking and relocating, on random graphs of blocks with a dict as the model."""

import random
from collections import Counter

import numpy as np
import pytest

from arraystore import CorruptionError
from arraystore.storage import sink as sink_module
from arraystore.storage import walk as walk_module
from arraystore.storage.cleanup.vacuum import vacuum
from arraystore.storage.codecs import Codec
from arraystore.storage.history.access import create_repository
from arraystore.storage.refs import REF, as_refs, child_count
from arraystore.storage.relocation import Census, copier
from arraystore.storage.segments import list_segments, read_block, segment_of, segment_sizes
from arraystore.storage.walk import MAX_DEPTH, live_bytes, walk
from tests.storage.stores import assert_sound, commit
from tools.prove.simulator import Simulator


@pytest.fixture
def repo():
    return create_repository(Simulator())


@pytest.fixture(params=range(8))
def graph(request, repo, monkeypatch):
    """A root, and the children of each block."""
    monkeypatch.setattr(sink_module, "SEGMENT_BYTES", 600)
    monkeypatch.setattr(walk_module, "BATCH_BYTES", 300)
    rng, sink, model = random.Random(request.param), repo.sink(repo.newest()), {}
    for step in range(60):
        children = rng.choices(list(model), k=20 if step == 59 else rng.choice([0, 0, 1, 4])) if model else []
        payload = rng.randbytes(1) * rng.choice([0, 1, 90])
        root = sink.put(payload, as_refs(*children), rng.choice([None, Codec("zstd")]))
        model[root] = children
    return root, model


def reachable(model, ref):
    return {ref}.union(*(reachable(model, child) for child in model[ref]))


def walked(repo, *roots):
    return [ref.tobytes() for refs in walk(repo.files, roots) for ref in refs]


def unfolded(repo, ref):
    block = read_block(repo.files, ref)
    children = np.frombuffer(block, REF, child_count(ref))
    return block[children.nbytes :], [unfolded(repo, child.tobytes()) for child in children]


def test_each_reachable_block_once(repo, graph):
    root, model = graph
    expected, sizes = reachable(model, root), Counter()
    assert sorted(walked(repo, root, root)) == sorted(expected)
    for refs in map(as_refs, expected):
        sizes[segment_of(refs)] += int(refs["length"][0])
    assert live_bytes(repo.files, [root]) == dict(sizes)
    assert walked(repo) == []


def relocated(repo, root, sink):
    """The root once its blocks have left the segments with dead bytes, and those segments."""
    census = Census(repo.files, [root])
    spoiled = census.spoiled(segment_sizes(repo.files))
    with copier(repo.files, census, sink, census.live.keys() - spoiled, lambda done: None) as blocks:
        return blocks.root(root), spoiled


def test_relocation_keeps_contents_and_leaves_no_dead_byte(repo, graph):
    root, _ = graph
    sink = repo.sink(repo.newest())
    moved, spoiled = relocated(repo, root, sink)
    assert spoiled and unfolded(repo, moved) == unfolded(repo, root)
    assert live_bytes(repo.files, [moved]).items() <= segment_sizes(repo.files).items()
    assert relocated(repo, moved, sink) == (moved, set())


def test_a_segment_moves_if_it_holds_a_dead_byte_or_points_into_one_that_does(repo):
    def stored(payload, *children, dead=b""):
        sink = repo.sink(repo.newest())
        sink.put(dead)
        ref = sink.put(payload, as_refs(*children))
        commit(repo, repo.newest(), sink, {"x": ref})
        return ref

    clean, beside = stored(b"clean"), stored(b"beside", dead=b"!")
    above = stored(b"above", beside)
    root = stored(b"root", clean, above)
    sink = repo.sink(repo.newest())
    moved, spoiled = relocated(repo, root, sink)
    assert spoiled == {segment_of(as_refs(ref)) for ref in (beside, above, root)}
    commit(repo, repo.newest(), sink, {"x": moved})
    vacuum(repo, keep=1)
    assert set(list_segments(repo.files)) == {segment_of(as_refs(clean)), *sink.sizes}
    assert_sound(repo)


def test_nonsense_is_refused(repo):
    sink = repo.sink(repo.newest())
    ref = sink.put(b"leaf")
    lying = as_refs(ref).copy()
    lying["children"] = 1
    with pytest.raises(CorruptionError, match="too short"):
        walked(repo, lying.tobytes())
    for _ in range(MAX_DEPTH + 1):
        ref = sink.put(b"", as_refs(ref))
    with pytest.raises(CorruptionError, match="nested"):
        walked(repo, ref)
