import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import ml_dtypes
import numpy as np
import pytest

from arraystore.cli.options import parse_age, parse_tile
from arraystore.cli.output import print_json, print_text
from arraystore.cli.text import printable, to_json


@dataclass(frozen=True)
class Inner:
    name: str
    new_bytes: int
    new_ratio: float


@dataclass(frozen=True)
class Outer:
    count: int
    parts: list


def test_any_dataclass_is_shown_from_its_fields(capsys):
    result = Outer(12345, [Inner("[red]a[/red] :smile:", 100, 2.5)])
    print_text(result)
    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        ["count", "12,345"],
        [],
        ["name", "[red]a[/red]", ":smile:"],
        ["new", "bytes", "100", "B"],
        ["new", "ratio", "2.50x"],
    ]
    print_json(result)
    parts = [{"name": "[red]a[/red] :smile:", "new_bytes": 100, "new_ratio": 2.5}]
    assert json.loads(capsys.readouterr().out) == {"count": 12345, "parts": parts}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32("nan"), "nan"),
        (float("-inf"), "-inf"),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.True_, True),
        (np.complex64(1j), "1j"),
        (ml_dtypes.bfloat16(1.5), 1.5),
        (np.datetime64("NaT", "s"), "NaT"),
        (np.dtype("f2"), "float16"),
        (datetime(2020, 1, 2, tzinfo=UTC), "2020-01-02T00:00:00+00:00"),
    ],
)
def test_values_become_strict_json(value, expected):
    assert json.dumps(to_json(value), allow_nan=False) == json.dumps(expected)


def test_control_characters_are_spelled_out():
    assert printable("é数\x1b[2J\x9b\r\n\u202e\udcff") == r"é数\x1b[2J\x9b\r\n\u202e\udcff"


def test_ages_and_tiles():
    assert [parse_age(text) for text in ("7d", "1.5h", "0s", "2w", "30m")] == [
        timedelta(days=7),
        timedelta(minutes=90),
        timedelta(0),
        timedelta(days=14),
        timedelta(minutes=30),
    ]
    assert parse_tile("4096, 256") == parse_tile("4096x256") == (4096, 256)
    for text in ("7", "d", "-1d", "1y", "9" * 30 + "w"):
        with pytest.raises(ValueError, match="not an age"):
            parse_age(text)
