"""Damage is reported with its file, never read as data, and can be written over."""

import shutil
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import arraystore
from arraystore import CorruptionError
from tests.internals import blocks
from tests.layouts import LAYOUTS

VALUES = np.random.default_rng(0).integers(1, 1 << 62, (512, 64))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.arr"


def flip(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 4
    file.write_bytes(data)


def swap(path, file):
    by_size = {}
    for _, at, size, _ in blocks(path):
        by_size.setdefault(size, []).append(at)
    size = max(size for size in by_size if len(by_size[size]) > 1)
    a, b = (slice(at, at + size) for at in by_size[size][:2])
    data = bytearray(file.read_bytes())
    data[a], data[b] = data[b], data[a]
    file.write_bytes(data)


HARMS = {
    "delete": lambda path, file: file.unlink(),
    "truncate": lambda path, file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "flip": lambda path, file: flip(file, file.stat().st_size // 2),
    "swap": swap,
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("version", [None, 1, "tagged"])
def test_reads_and_verify_name_the_file(path, matrix_layout, harm, version):
    arraystore.save(path, VALUES, tile=(128, 64), codec=None, layout=matrix_layout).tag("tagged")
    (file,) = (path / "segments").iterdir()
    HARMS[harm](path, file)
    arraystore.clear_cache()
    x = arraystore.open(path, version=version)
    for read in (
        lambda: x[...],
        lambda: x[np.arange(512)[::-1]],
        lambda: x @ np.ones(64),
        lambda: list(arraystore.Loader(x, batch_size=100, shuffle=True)),
        lambda: [x[i, 0] for i in range(512)],
        x.verify,
    ):
        with pytest.raises(CorruptionError, match=file.name):
            read()


def test_verify_is_not_fooled_by_the_pool(path, matrix_layout):
    x = arraystore.save(path, VALUES, layout=matrix_layout)
    assert_array_equal(x[...], VALUES)
    (file,) = (path / "segments").iterdir()
    flip(file, 1000)
    with pytest.raises(CorruptionError, match=file.name) as caught:
        x.verify()
    assert caught.value.regions["data"]


def patched(path, layout):
    """An array with boxes, scattered cells and appended rows on top, and its model."""
    model = VALUES.copy()
    x = arraystore.save(path, model, tile=(128, 32), layout=layout)
    scattered = np.divmod(np.random.default_rng(1).choice(200 * 64, 300, replace=False), 64)
    for key in (np.s_[100:400, 10:60], np.s_[300:500, 5:40], scattered, np.s_[450, 3:5]):
        x[key] = model[key] = -model[key]
    x.vacuum(keep=1)
    return model


def mend(path, model):
    """Overwrite what verify names, and check that this is all there was to do."""
    arraystore.clear_cache()
    x = arraystore.open(path, "r+")
    with pytest.raises(CorruptionError) as caught:
        x.verify()
    regions = caught.value.regions.get("data", [])
    del caught
    sound = np.ones(model.shape, bool)
    for key in regions:
        sound[key] = False
    for cell in map(tuple, np.argwhere(sound)[::499]):
        assert x[cell] == model[cell]
    for key in regions:
        x[key] = model[key]
    arraystore.clear_cache()
    assert_array_equal(x[...], model)
    x.attrs["mended"] = True
    x.vacuum(keep=1)
    x.verify()
    return regions


@pytest.mark.slow
def test_each_damaged_block_can_be_written_over(tmp_path, path, matrix_layout):
    model = patched(path, matrix_layout)
    sizes = []
    for number, (file, at, size, _) in enumerate(blocks(path)):
        copy = shutil.copytree(path, tmp_path / str(number))
        flip(copy / file, at + size // 2)
        sizes.append(sum(model[key].size for key in mend(copy, model)))
    assert np.median(sizes) <= model.size / 4


@pytest.mark.slow
def test_several_damaged_blocks_can_be_written_over(tmp_path, path, matrix_layout):
    model = patched(path, matrix_layout)
    found, rng = blocks(path), np.random.default_rng(2)
    for number in range(30 if matrix_layout in LAYOUTS else 8):
        copy = shutil.copytree(path, tmp_path / str(number))
        for i in rng.choice(len(found), 4, replace=False):
            flip(copy / found[i][0], found[i][1])
        mend(copy, model)


@pytest.mark.slow
def test_lost_segments_can_be_written_over(tmp_path, path, matrix_layout):
    model = patched(path, matrix_layout)
    files = sorted({file for file, *_ in blocks(path)})
    for number, lost in enumerate([[file] for file in files] + [files[1:-1], files[:-1]]):
        copy = shutil.copytree(path, tmp_path / str(number))
        for file in lost:
            (copy / file).unlink()
        mend(copy, model)


def test_a_zero_dimensional_array_can_be_written_over(path, layout):
    arraystore.save(path, np.array(5), layout=layout)
    flip(next((path / "segments").iterdir()), 0)
    assert mend(path, np.array(5)) == [()]


def test_damage_that_only_history_or_a_tag_holds(path, layout):
    x = arraystore.save(path, VALUES, layout=layout)
    (file,) = (path / "segments").iterdir()
    x.tag("first")
    x[...] = 1
    flip(file, 1000)
    with pytest.raises(CorruptionError, match="version 1, tag 'first'") as caught:
        x.verify()
    assert not caught.value.regions
    x.vacuum(keep=1)
    with pytest.raises(CorruptionError, match="needed by tag 'first'"):
        x.verify()
    x.untag("first")
    x.vacuum(keep=1)
    assert x.verify().versions == 1


@pytest.mark.parametrize("harm", ["delete", "truncate", "flip"])
def test_a_damaged_newest_version_never_opens_as_the_one_before(path, layout, harm):
    arraystore.save(path, VALUES, layout=layout)[:8] = 0
    file = "versions/1.log" if layout == "fragments" else "versions/2"
    HARMS[harm](path, path / file)
    with pytest.raises(CorruptionError, match=file):
        arraystore.open(path)
    older = arraystore.open(path, version=1)
    assert_array_equal(older[...], VALUES)
    with pytest.raises(CorruptionError, match=file):
        older.verify()


def test_compaction_does_not_launder_damage(path, matrix_layout):
    patched(path, matrix_layout)
    file, at, *_ = max(blocks(path), key=lambda block: block[2])
    flip(path / file, at)
    arraystore.clear_cache()
    x = arraystore.open(path, "r+")
    with suppress(CorruptionError):  # a layout need not read the block
        x.compact()
    x.vacuum(keep=1)
    with pytest.raises(CorruptionError, match=file):
        x.verify()
