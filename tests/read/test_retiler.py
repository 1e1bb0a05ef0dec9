"""Reading a source whose chunks are cut differently from the target's tiles."""

import numpy as np
import pytest

import arraystore
from arraystore.read.retiler import Chunked, cut


@pytest.mark.parametrize("seed", range(12))
def test_chunks_are_decoded_a_bounded_number_of_times(fast_path, seed, layout):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(20, 50, 3).tolist())
    chunks, tile = (tuple(rng.integers(3, 60, 3).tolist()) for _ in range(2))
    tile = (2, *shape[1:]) if seed % 3 == 0 else tile
    data, touched = rng.random(shape), []

    def read(region):
        touched.extend(tuple(np.array(part.lo) // chunks) for part in cut(region, chunks))
        return data[region.slices((0, 0, 0))]

    x = arraystore.save(fast_path, Chunked(shape, data.dtype, chunks, read), tile=tile, layout=layout)
    assert np.array_equal(x[...], data)
    assert len(touched) <= 2.5 * len(set(touched))
