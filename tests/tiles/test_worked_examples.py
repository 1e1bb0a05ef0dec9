"""Small examples whose answers were worked out apart from this code."""

import numpy as np

from arraystore.model.values import Cells
from arraystore.tiles.dense import delta, dictionary, frame, packed
from arraystore.tiles.sparse import matrices
from tests.kernels.tiles import Tile, outer
from tests.tiles.columns.forms import planned
from tests.tiles.sparse.matrices import csr_of


def test_a_product_on_column_groups(isa):
    columns = [
        [7, 3, 7, 7, 3, 7, 3, 3, 7, 3],
        [9, 9, 9, 9, 0, 8.2, 9, 9, 9, 0],
        [6, 4, 6, 5, 4, 5, 4, 4, 6, 4],
        [2.1, 3, 2.1, 3, 2.1, 3, 3, 0, 2.1, 3],
        [0.99, 0.73, 0.05, 0.42, 0.61, 0.89, 0.07, 0.92, 0.54, 0.16],
    ]
    expected = [162.28, 134.46, 160.4, 162.84, 32.52, 154.98, 133.14, 125.84, 161.38, 34.32]
    for copies in (1, 100):
        matrix = np.tile(np.transpose(columns), (copies, 1))
        tile = Tile(planned(matrix), "d", matrix.shape)
        product = tile.multiply(np.array([[7.0, 11, 1, 3, 2]]), left=False)
        np.testing.assert_allclose(product[0], expected * copies, rtol=1e-14)
        assert tile.decoded == 0


def test_dictionary_codes():
    values = [1, 7, 7, 3, 1, 7, 1, 3, 3, 7, 1, 3, 3, 7, 3]
    tile = dictionary.encode(np.array(values)[:, None])
    table = np.frombuffer(tile.shared, np.int64, offset=8)
    assert table.tolist() == [1, 7, 3]  # in order of appearance
    ranks = table.argsort().argsort() + 1
    assert ranks[tile.data].tolist() == [1, 3, 3, 2, 1, 3, 1, 2, 2, 3, 1, 2, 2, 3, 2]


def test_run_lengths():
    tile = planned(np.repeat([1, 7, 3], [400, 500, 600])[:, None])
    assert np.frombuffer(tile.data, "<u2", 3, 4).tolist() == [399, 899, 1499]  # each run's last row


def test_deltas():
    tile = delta.encode(np.array([20, 21, 22, 20, 19, 18, 19, 20, 21, 20])[:, None])
    base, bits = np.frombuffer(tile.shared, np.int64, 1, 8)[0], tile.shared[16]
    codes = np.unpackbits(tile.data[8:], count=20, bitorder="little").reshape(10, bits) @ [1, 2]
    assert tile.data[:8].view(np.int64) == 20
    assert (base + codes[1:]).tolist() == [1, 1, -2, -1, -1, 1, 1, 1, -1]


def test_null_suppression():
    tile = packed.encode(np.array([106] + [0] * 31, np.int32)[:, None])
    assert (tile.shared[16], tile.data[0], len(tile.data)) == (7, 0b1101010, 32 * 7 // 8 + 8)


def test_frames_of_reference():
    for values, codes in [([20, 21, 22, 20], [0, 1, 2, 0]), ([71, 70, 71, 69, 70], [2, 1, 2, 0, 1])]:
        encoded = frame.encode(np.array([values]))
        assert encoded.data.tolist() == codes
        assert Tile(encoded, "q", (1, len(values))).read(outer([0], range(len(values)))).tolist() == [values]


def test_compressed_rows():
    matrix = np.array([(0.7, 0, 0.1), (0.2, 0.4, 0), (0, 0.3, 0)])
    cells, values = Cells(np.array(matrix.nonzero()), matrix[matrix != 0]), [0.7, 0.1, 0.2, 0.4, 0.3]
    for name in matrices.ENCODINGS:
        arrays = csr_of(Tile(matrices.encode(cells, name), "d"), (3, 3), range(3))
        assert [array.tolist() for array in arrays] == [[0, 2, 4, 5], [0, 2, 0, 1, 1], values]
    header, ends = [5, 0, 3, 0, 1, 0, 0, 0], [2, 0, 4, 0, 5, 0]
    rows, first_columns, gaps = [0, 1, 2], [0, 0, 1], [2, 1]
    indices = bytes(header + ends + rows + first_columns + gaps)
    assert matrices.encode(cells, "csr").data.tobytes() == indices + np.array(values).tobytes()
    assert matrices.encode(cells, "csr-vi").data.tobytes() == indices + bytes(range(5))
