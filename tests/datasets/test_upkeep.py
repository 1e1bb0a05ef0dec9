"""Owned arrays under other writers, compaction, copies, diffs and reports."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

import arraystore
from tests.cli.command import main
from tests.datasets.test_items import WORDS, same, sequences, words
from tests.format import reader


@pytest.mark.parametrize("count", [1, 3000])
def test_transactions_that_only_append_do_not_conflict(path, count):
    a = arraystore.Store(path, "a")
    a.save("t", ["old"], labels={0: ["first"]}), a.save("r", [[1]], ragged=True)
    b = arraystore.Store(path, "r+")

    def add(store, word):
        texts = [*(f"{word} {i}" for i in range(count)), "old", ""]
        store["t"].append(texts, labels=[each.upper() for each in texts])
        store["r"].append([[len(word)] * 3, [], [7]])
        return texts

    with a.transaction():
        ours, theirs = add(a, "we"), add(b, "they")
    assert a["t"][...].tolist() == ["old", *theirs, *ours]
    assert a["t"].labels[0].tolist() == ["first", *map(str.upper, theirs + ours)]
    assert [row.tolist() for row in a["r"]] == [[1], [4] * 3, [], [7], [2] * 3, [], [7]]


def test_no_concurrent_write_is_lost_or_mixed_up(path):
    arraystore.save(path, [""] * 3)

    def work(me):
        x = arraystore.open(path, "r+")
        placed = {x.append(text := f"{me} {i}"): text for i in range(8)}
        x.refresh()
        x[me] = f"cell {me}"
        if not me:
            x.compact()
        return placed | {me: f"cell {me}"}

    with ThreadPoolExecutor(3) as pool:
        wanted = {at: text for placed in pool.map(work, range(3)) for at, text in placed.items()}
    assert dict(enumerate(arraystore.open(path))) == wanted


@pytest.mark.parametrize(
    "theirs",
    [lambda x: arraystore.save(x.path, ["b", "a"], overwrite=True), lambda x: setattr(x, "labels", [[1, 2]])],
)
@pytest.mark.parametrize("ours", [lambda x: x.append("a"), lambda x: x.__setitem__(1, "a")])
def test_a_write_conflicts_if_its_codes_or_labels_would_be_wrong(path, ours, theirs):
    x = arraystore.save(path, ["a", "b"])
    with pytest.raises(arraystore.ConflictError), x.transaction():
        ours(x)
        theirs(arraystore.open(path, "r+"))


def test_compact_and_vacuum_erase_texts_and_keep_the_rest(path):
    secret = np.random.default_rng(0).bytes(16).hex()
    x = arraystore.save(path, [secret, "a", "b"], codec=None, attrs={"k": 1}, labels={0: ["p", "q", secret]})
    x[0] = "b"
    x.resize(2)
    state = arraystore.Loader(x, batch_size=1, seed=0).state_dict()

    def is_on_disk():
        return any(secret.encode() in file.read_bytes() for file in path.rglob("*") if file.is_file())

    assert is_on_disk()
    before = x.version
    x.compact()
    assert not x.diff(before)
    assert x.compact().bytes_written == 0
    x.vacuum(keep=1)
    assert not is_on_disk()
    assert (x[...].tolist(), x.labels[0].tolist(), dict(x.attrs)) == (["b", "a"], ["p", "q"], {"k": 1})
    arraystore.Loader(x, batch_size=1).load_state_dict(state)


def test_a_repeated_text_is_stored_once(path):
    texts = [np.random.default_rng(seed).bytes(500).hex() for seed in range(20)]
    x = arraystore.save(path, texts * 50, codec=None)
    x.append(texts)
    x[:20] = texts[::-1]
    assert 20_000 < x.stats().stored_bytes < 26_000


def test_a_diff_compares_items_and_a_copy_keeps_them(path, tmp_path):
    store, a, rows = arraystore.Store(path, "a"), words((9, 2)), sequences(9)
    t, r = store.save("t", a), store.save("r", rows, ragged=True)
    first = store.version
    t[3, 1] = a[3, 1] = "changed"
    r[2], r[4] = rows[2], [5] * 20
    t.labels[0] = range(9)
    for _ in range(2):
        found = [(d.name, d.cells_changed, d.regions, d.settings) for d in store.diff(first).arrays]
        assert found == [("r", 1, [np.s_[4:5,]], ()), ("t", 1, [np.s_[3:4, 1:2]], ("labels",))]
        store.compact()
    store.copy_to(tmp_path / "copy")
    same(arraystore.open(tmp_path / "copy", name="t")[...], a)
    folder = reader.Folder(path)
    assert reader.read_items(folder, folder.newest(), "t") == a.ravel().tolist()
    same(reader.read_items(folder, folder.newest(), "r"), r[:])


def test_texts_and_labels_stay_text_in_terminals_and_notebooks(path):
    store, nasty = arraystore.Store(path, "a"), "<script>\x1b[2J"
    x = store.save("t", [nasty, *WORDS], dims=[nasty], labels=[[*WORDS, nasty]])
    store.save("r", sequences(3), ragged=True)
    runs = [["info"], ["ls"], ["stats"], ["show", "--name", "t"], ["show", "--name", "r"]]
    results = [CliRunner().invoke(main, [first, str(path), *rest]) for first, *rest in runs]
    assert [each.exit_code for each in results] == [0] * 5
    assert not any("\x1b" in each or "offsets" in each for each in [str(x), *(r.output for r in results)])
    assert "日本語" in results[3].output
    assert not any("<script" in each or "\x1b" in each for each in (x._repr_html_(), store._repr_html_()))
    shown = json.loads(CliRunner().invoke(main, ["show", str(path), "--name", "t", "--json"]).output)
    assert (shown["values"], shown["labels"]) == ([nasty, *WORDS], [[*WORDS, nasty]])
