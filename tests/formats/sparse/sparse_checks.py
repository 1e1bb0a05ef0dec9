"""What the tests of the sparse formats share."""

import numpy as np
import pytest
from scipy import sparse

import arraystore
from tests.formats.peers import contents


def scattered(shape, count, dtype="f8"):
    rng = np.random.default_rng(0)
    values = rng.integers(1, 100, count) if np.dtype(dtype).kind in "biu" else rng.normal(size=count)
    values = values * (1 + 0.5j) if np.dtype(dtype).kind == "c" else values
    found = sparse.coo_array((values.astype(dtype), [rng.integers(0, n, count) for n in shape]), shape)
    found.sum_duplicates()
    return found


def listed(matrix):
    """The shape and the sorted entries, without making anything dense."""
    found = sparse.coo_array(matrix)
    found.sum_duplicates()
    cells = zip(*(axis.tolist() for axis in found.coords), found.data.tolist(), strict=True)
    return found.shape, sorted(cell for cell in cells if cell[-1])


def imported(source, **options):
    """Each array's values and attributes."""
    with arraystore.import_file(source, source.parent / "in.arr", overwrite=True, **options) as store:
        return {name: (store[name][...], store[name].attrs.asdict()) for name in store}


def values_of(source, name="data", **options):
    return imported(source, **options)[name][0]


def assert_refused(source, match, error=arraystore.InvalidError, **options):
    before = contents(source.parent)
    with pytest.raises(error, match=match):
        arraystore.import_file(source, source.parent / "refused.arr", **options)
    assert contents(source.parent) == before
