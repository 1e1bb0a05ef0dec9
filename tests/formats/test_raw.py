from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from arraystore.formats.binary import raw


def in_memory(model, fortran_order, reads):
    content = b"header" + model.tobytes("F" if fortran_order else "C")

    def read_into(offset, buffer):
        reads.append((offset, len(buffer)))
        buffer[:] = content[offset : offset + len(buffer)]

    return raw.RawArray(read_into, len(b"header"), model.shape, model.dtype, fortran_order, False)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    shape=array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=7),
    dtype=st.sampled_from(["u1", "<i4", ">i2", ">f8", ">c8", ">M8[s]"]),
    fortran_order=st.booleans(),
    gap=st.sampled_from([0, 16, 10_000]),
    span=st.sampled_from([1, 64, 10_000]),
    data=st.data(),
)
def test_boxes_match_numpy_and_are_read_in_file_order(shape, dtype, fortran_order, gap, span, data):
    model = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
    box = tuple(slice(*sorted(data.draw(st.integers(0, n)) for _ in "ab")) for n in shape)
    reads = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(raw, "_GAP_BYTES", gap)
        patch.setattr(raw, "_SPAN_BYTES", span)
        result = in_memory(model, fortran_order, reads)[box]
    np.testing.assert_array_equal(result, model[box])
    assert result.dtype.isnative and result.shape == model[box].shape
    assert all(start + length <= after for (start, length), (after, _) in pairwise(reads))


def test_whole_rows_take_one_read():
    reads = []
    in_memory(np.zeros((100, 5, 6)), False, reads)[10:90]
    assert reads == [(6 + 10 * 240, 80 * 240)]


def test_finely_interleaved_cells_take_few_bounded_reads():
    model, reads = np.arange(900_000).reshape(3, -1), []
    np.testing.assert_array_equal(in_memory(model, True, reads)[1:2], model[1:2])
    assert len(reads) < 40 and max(length for _, length in reads) <= 256 << 10


def test_steps_are_refused():
    with pytest.raises(IndexError, match="without steps"):
        in_memory(np.zeros(4), False, [])[::2]
