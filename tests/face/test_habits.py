"""What the ecosystem expects: `pathlib` paths, a notebook's HTML, and the typing marker."""

from html.parser import HTMLParser
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

import arraystore


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_pathlib_paths_work_everywhere(fast_folder, monkeypatch, suffix):
    monkeypatch.chdir(fast_folder)
    data, file = np.arange(6.0).reshape(3, 2), Path("ü x" + suffix)
    x = arraystore.save(Path("a b"), data)
    arraystore.create(Path("empty"), (2,))
    arraystore.export_file(x, file)
    arraystore.import_file(file, Path("imported"))
    x.copy_to(Path("deep") / "copy")
    for path in (Path("a b"), Path("imported"), Path("deep/copy")):
        assert Path(arraystore.Store(path).path) == path.resolve()
        np.testing.assert_array_equal(arraystore.open(path)[...], data)
    assert arraystore.open(Path("empty")).shape == (2,)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text.append(data)


def test_html_shows_stored_text_as_text(fast_folder):
    name, note = "<script>&amp;", "</td><img src=x>"
    store = arraystore.Store(fast_folder / "<i>.arr", mode="a")
    x = store.save(name, np.ones((2000, 3), "int16"), attrs={note: note})
    store.attrs[note] = note
    for handle in (x, store):
        page = Page(handle._repr_html_())
        assert page.tags - {"pre"} == {"div", "p", "b", "table", "tr", "td", "th"}
        assert {note, f'"{note}"', "2,000 x 3", "int16"} <= set(page.text)
        assert name in "".join(page.text) and "<i>.arr" in "".join(page.text)
    store.close()
    assert x._repr_html_() is store._repr_html_() is None


def test_html_is_bounded(fast_path):
    with arraystore.Store(fast_path, mode="a") as store:
        with store.transaction():
            for i in range(50):
                store.create(f"x{i}", (10**9, 10**9), sparse=True)
            store.attrs.update({f"{i}" * 300: "v" * 5000 for i in range(100)})
        html = store._repr_html_()
    assert len(html) < 20_000 and {"and 30 more", "and 80 more"} <= set(Page(html).text)


@pytest.mark.parametrize("package", ["arraystore", "indexes"])
def test_the_packages_are_marked_as_typed(package):
    assert (files(package) / "py.typed").is_file()
