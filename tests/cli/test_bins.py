"""The counts behind `arraystore plot`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import arraystore
from arraystore.cli.bins import Bins, fill_bins
from arraystore.model.selection import Region
from tests.cli.test_plot import MODEL


def test_the_map_counts_each_entry_in_its_bin(path, matrix_layout):
    model = np.where(MODEL, MODEL, np.nan)
    x = arraystore.save(path, model, layout=matrix_layout, tile=(32, 32), fill_value=np.nan)
    x[70:75, 3] = model[70:75, 3] = np.nan
    x[199, 149] = model[199, 149] = 0
    found = fill_bins(Bins(Region.whole(x.shape), (0, 1), 30), x._snapshot())
    assert found.step == (7, 5)
    expected, *_ = np.histogram2d(*np.nonzero(model == model), [range(0, 204, 7), range(0, 151, 5)])
    assert_array_equal(found.filled, expected)
    assert found.sizes[-1, -1] == 4 * 5


@pytest.mark.parametrize("share", [0.01, 1])
def test_a_bin_has_the_mean_of_its_finite_values(path, layout, share):
    rng = np.random.default_rng(0)
    model = np.full((12, 40, 30), 3.0)
    x = arraystore.create(path, model.shape, layout=layout, fill_value=3)
    key = np.nonzero(rng.random(model.shape) < share)
    x[key] = model[key] = rng.choice([np.nan, -1, 0, 8.5], len(key[0]))
    found = fill_bins(Bins(Region((2, 5, 0), (12, 33, 30)), (2, 0), 5), x._snapshot())
    expected = np.nanmean(model[2:, 5:33].reshape(5, 2, 28, 5, 6), axis=(1, 2, 4)).T
    np.testing.assert_allclose(found.means(x.fill_value), expected)
