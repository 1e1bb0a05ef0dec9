import _arraystore_kernels as kernels
import google_crc32c
import numpy as np
import pytest

from arraystore.storage.refs import REF


@pytest.fixture(autouse=True, params=range(kernels.best_isa() + 1))
def isa(request):
    kernels.use_isa(request.param)
    yield
    kernels.use_isa(kernels.best_isa())


DATA = np.frombuffer(np.random.default_rng(0).bytes(100_000), np.uint8)


def test_crc32c():
    for length in [*range(40), *range(3064, 3082), 6143, 6144, 6145, 7167, 7168, 7169, 14_336, 99_990]:
        for start in (0, 3):
            data = DATA[start : start + length]
            assert kernels.crc32c(data) == google_crc32c.value(data.tobytes())


def test_native_references_match_the_dtype():
    bounds, refs = np.array([5, 5, 100, 9000]), np.ones(3, REF)
    kernels.describe_blocks(DATA, bounds, refs)
    assert refs.tolist() == [
        (0, 0, a - 5, b - a, b - a, google_crc32c.value(DATA[a:b].tobytes()), 0, 0)
        for a, b in [(5, 5), (5, 100), (100, 9000)]
    ]
    assert kernels.survey_refs(refs) == (True, True, 8995, -1)
    assert kernels.first_damaged(refs, DATA, bounds[:-1]) == -1
    assert kernels.first_damaged(refs, DATA, np.array([5, 5, 101])) == 2
    for field, expected in [("children", (1, 1)), ("base", (0, 1)), ("nonce", (0, 1)), ("codec", (1, 0))]:
        changed = refs.copy()
        changed[field][2] = 1
        assert kernels.survey_refs(changed)[:2] == expected


@pytest.mark.parametrize("bounds", [[-1, 4], [4, 2], [0, 100_001], [0, 1, 2]])
def test_bounds_are_checked(bounds):
    with pytest.raises(kernels.Malformed):
        kernels.describe_blocks(DATA, np.array(bounds), np.zeros(1, REF))


@pytest.mark.parametrize("offsets", [[-1], [8], [0, 0]])
def test_offsets_are_checked(offsets):
    refs, buffer = np.ones(1, REF), np.zeros(8, np.uint8)
    with pytest.raises(kernels.Malformed):
        kernels.first_damaged(refs, buffer, np.array(offsets))
    with pytest.raises(kernels.Malformed):
        kernels.read_ranges(b"", refs, buffer, np.array(offsets))


@pytest.mark.parametrize("length", [0, 1, 7, 64, 4099])
def test_filters(length):
    data = DATA[:length]
    for width in (1, 2, 3, 4, 8, 16):
        whole = length - length % width
        shuffled, back = np.empty_like(data), np.empty_like(data)
        kernels.shuffle_bytes(data, shuffled, width, False)
        kernels.shuffle_bytes(shuffled, back, width, True)
        assert shuffled.tobytes() == data[:whole].reshape(-1, width).T.tobytes() + data[whole:].tobytes()
        assert back.tobytes() == data.tobytes()
    for width in (1, 2, 4, 8):
        whole = length - length % width
        items, changed = data[:whole].view(f"u{width}"), data.copy()
        kernels.delta_bytes(changed, width, False)
        assert changed.tobytes() == items[:1].tobytes() + np.diff(items).tobytes() + data[whole:].tobytes()
        kernels.delta_bytes(changed, width, True)
        assert changed.tobytes() == data.tobytes()
