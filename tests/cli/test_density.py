"""The counts behind `arraystore plot`."""

import numpy as np
from numpy.testing import assert_array_equal

import arraystore
from arraystore.cli.density import density
from tests.cli.test_plot import MODEL


def test_the_map_counts_each_entry_in_its_bin(path, matrix_layout):
    model = np.where(MODEL, MODEL, np.nan)
    x = arraystore.save(path, model, layout=matrix_layout, tile=(32, 32), fill_value=np.nan)
    x[70:75, 3] = model[70:75, 3] = np.nan
    x[199, 149] = model[199, 149] = 0
    found = density(x._snapshot(), 30)
    assert found.step == (7, 5)
    expected, *_ = np.histogram2d(*np.nonzero(model == model), [range(0, 204, 7), range(0, 151, 5)])
    assert_array_equal(found.counts, expected)
    assert found.shares[-1, -1] == expected[-1, -1] / (4 * 5)
