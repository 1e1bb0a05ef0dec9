import numpy as np
import pytest

from indexes.quadtree import DensityMap, Rules, Square, partition


def merged_bottom_up(mask, square, rules):
    """The published rule, block by block: (class, entries, square) for each tile."""
    part = mask[tuple(map(slice, square.lo, square.hi))]
    if not part.any():
        return []
    if square.level == rules.level:
        return [(part.sum() >= rules.threshold * part.size, part.sum(), square)]
    quarters = [merged_bottom_up(mask, quarter, rules) for quarter in square.quarters()]
    tiles = [tile for quarter in quarters for tile in quarter]
    if len(tiles) > 1 and max(map(len, quarters)) == 1:
        if not any(dense for dense, *_ in tiles) and part.sum() <= rules.capacity:
            return [(False, part.sum(), square)]
        full = sum(dense * each.area(mask.shape) for dense, _, each in tiles) == part.size
        if full and part.size <= rules.dense_cells:
            return [(True, part.sum(), square)]
    return tiles


@pytest.mark.parametrize("seed", range(40))
def test_the_partition_is_what_merging_siblings_leaves(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 65, 2).tolist())
    mask = rng.random(shape) < rng.choice([0.01, 0.1, 0.3])
    mask[rng.integers(shape[0]) :, : rng.integers(1, 65)] = True
    level, threshold, dense_cells, capacity = (
        rng.choice(each).item() for each in ([0, 1, 2], [0, 0.25, 1], [16, 300], [1, 20, 1000])
    )
    rules, blocks = (
        Rules(shape, level, threshold, dense_cells, capacity),
        DensityMap.of_mask(mask, (0, 0), level),
    )
    found = [(leaf.dense, leaf.stop - leaf.start, leaf.square) for leaf in partition(blocks, rules)]
    assert found == merged_bottom_up(mask, Square(0, 0, 6), rules)


def test_a_map_lists_only_the_blocks_with_entries():
    last = (1 << 62) - 1
    blocks = DensityMap.of_cells(np.array([[0, 3, 1, last], [0, 2, last, last]]), 2)
    assert blocks.corners.T.tolist() == [[0, 0], [0, last - 3], [last - 3, last - 3]]
    assert blocks.counts.tolist() == [2, 1, 1]
    (leaf,) = partition(blocks, Rules((last + 1, last + 1), 2, 0.25, 16, 4))
    assert leaf == (Square(0, 0, 62), False, 0, 4)
