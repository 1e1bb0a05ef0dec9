import json

import numcodecs
import numpy as np
import pytest

from arraystore import CorruptionError, InvalidError, UnsupportedError
from arraystore.storage.codecs import Codec, choose_codec, codec_of, describe_codec, parse_codec

COMPRESSORS = ["lz4", "zstd", "blosc", "gzip"]
RAMP = (np.arange(20_000) * 1_000_003).view(np.uint8)


@pytest.mark.parametrize("compressor", COMPRESSORS)
@pytest.mark.parametrize("filters", ["", "shuffle+", "delta+", "delta+shuffle+"])
def test_the_id_is_enough_to_decode(compressor, filters):
    spec = json.loads(json.dumps(parse_codec(filters + compressor)))
    assert parse_codec(spec) == spec
    assert describe_codec(spec) == filters + compressor
    for width, length in [(1, 1), (2, 255), (3, 256), (4, 4099), (8, 5), (8, 65_792), (16, 70_001)]:
        codec, out = choose_codec(spec, [], width), np.empty(length, np.uint8)
        codec_of(codec.id).decode(codec.encode(RAMP[:length]), out)
        assert out.tobytes() == RAMP[:length].tobytes()


def test_numcodecs_reads_what_we_write():
    steps = [numcodecs.Delta("<i8"), numcodecs.Shuffle(8), numcodecs.Zstd(level=7)]
    codec = choose_codec(parse_codec(steps), [], 4)
    assert (codec.id, dict(codec.settings)["level"]) == (0x0832, 7)
    data = codec.encode(RAMP)
    for step in reversed(steps):
        data = step.decode(data)
    assert data.tobytes() == RAMP.tobytes()


def test_settings_are_used():
    sizes = [len(choose_codec(parse_codec(numcodecs.GZip(n)), [], 1).encode(RAMP)) for n in (0, 9)]
    assert sizes[1] < len(RAMP) < sizes[0]


def test_plain_options():
    assert [parse_codec(option) for option in ("auto", None, "none", " None")] == ["auto", None, None, None]
    assert choose_codec(None, [bytes(1000)], 4) is None


@pytest.mark.parametrize(
    "option",
    [
        "",
        "snappy",
        "shuffle",
        "lz4+zstd",
        "shuffle+delta+lz4",
        [],
        {"compressor": "lz4"},
        numcodecs.Pickle(),
        numcodecs.GZip(99),
        [numcodecs.Delta("i8", astype="i1"), "lz4"],
        [numcodecs.Delta("i8"), numcodecs.Shuffle(4), "lz4"],
    ],
)
def test_bad_options(option):
    with pytest.raises(InvalidError):
        parse_codec(option)


@pytest.mark.parametrize("option", [5, True, numcodecs.Zstd])
def test_options_of_the_wrong_type(option):
    with pytest.raises(UnsupportedError):
        parse_codec(option)


@pytest.mark.parametrize("number", [0, 6, 0x0415, 0x41, 0x0011, 0x0401, 0x0321, 0xFFFF])
def test_unknown_ids(number):
    with pytest.raises(CorruptionError):
        codec_of(number)


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_anything_but_the_exact_size_is_damage(compressor):
    codec = Codec(compressor)
    stored = codec.encode(RAMP[:1000])
    for data, size in [(stored, 999), (stored, 1001), (stored[:-3], 1000), (b"", 1000), (b"junk" * 9, 1000)]:
        with pytest.raises(CorruptionError):
            codec.decode(data, np.empty(size, np.uint8))


def pages(values):
    return np.array_split(values.view(np.uint8), 3)


def test_auto_does_not_try_zstd_on_noise(monkeypatch):
    tried, encode = [], Codec.encode
    monkeypatch.setattr(Codec, "encode", lambda c, data: tried.append(c.compressor) or encode(c, data))
    rng = np.random.default_rng(0)
    for noise in (rng.random(24_000, "f4"), rng.standard_normal(24_000, "f4"), rng.random(24_000)):
        assert choose_codec("auto", pages(noise), noise.itemsize).compressor == "entropy"
    assert set(tried) == {"lz4"}


def test_auto_finds_structure():
    rng = np.random.default_rng(0)
    for values in (
        np.zeros(12_000),
        np.cumsum(rng.integers(0, 100, 12_000)),
        rng.choice(rng.random(300), 12_000),
        rng.integers(0, 4, 48_000, "u1"),
    ):
        codec = choose_codec("auto", pages(values), values.itemsize)
        assert len(codec.encode(values.view(np.uint8))) < values.nbytes / 2
